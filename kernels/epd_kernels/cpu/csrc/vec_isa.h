// All that differs between instruction sets: the register (a "part" of a vector), and the few
// operations on it that the compiler's vector extension cannot spell. Each gives the same bits
// on every instruction set.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

// For loops whose count is constant after inlining. Given a number, clang unrolls before that,
// and then keeps a tile's sums in memory.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(ISA_AVX512)
#include <immintrin.h>
#define PART_LANES 16
#elif defined(ISA_AVX2)
#include <immintrin.h>
#define PART_LANES 8
#elif defined(ISA_NEON)
#include <arm_neon.h>
#define PART_LANES 4
#else
#define PART_LANES 4
#endif

typedef float part __attribute__((vector_size(4 * PART_LANES)));
typedef uint32_t upart __attribute__((vector_size(4 * PART_LANES)));
typedef int32_t ipart __attribute__((vector_size(4 * PART_LANES)));

INLINE part part_select(upart mask, part yes, part no) {
    return (part)((mask & (upart)yes) | (~mask & (upart)no));
}

// The maximum is `a > b ? a : b` and the minimum `a < b ? a : b`, NaN and signed zeros included.

#if defined(ISA_AVX512)

INLINE part part_splat(float x) { return _mm512_set1_ps(x); }
INLINE part part_fma(part a, part b, part c) { return _mm512_fmadd_ps(a, b, c); }
INLINE part part_max(part a, part b) { return _mm512_max_ps(a, b); }
INLINE part part_min(part a, part b) { return _mm512_min_ps(a, b); }
INLINE unsigned part_flags(upart mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE part part_load_f16(const uint16_t *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)p));
}
INLINE part part_load_i8(const int8_t *p) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)p)));
}

#elif defined(ISA_AVX2)

INLINE part part_splat(float x) { return _mm256_set1_ps(x); }
INLINE part part_fma(part a, part b, part c) { return _mm256_fmadd_ps(a, b, c); }
INLINE part part_max(part a, part b) { return _mm256_max_ps(a, b); }
INLINE part part_min(part a, part b) { return _mm256_min_ps(a, b); }
INLINE unsigned part_flags(upart mask) { return (unsigned)_mm256_movemask_ps((__m256)mask); }
INLINE part part_load_f16(const uint16_t *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p));
}
INLINE part part_load_i8(const int8_t *p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p)));
}

#else

INLINE part part_splat(float x) { return (part){x, x, x, x}; }
INLINE part part_max(part a, part b) { return part_select((upart)(a > b), a, b); }
INLINE part part_min(part a, part b) { return part_select((upart)(a < b), a, b); }
INLINE unsigned part_flags(upart mask) {
    upart flags = mask & (upart){1, 2, 4, 8};
    return flags[0] | flags[1] | flags[2] | flags[3];
}
INLINE part part_load_i8(const int8_t *p) {
    return __builtin_convertvector(((ipart){p[0], p[1], p[2], p[3]}), part);
}

#if defined(ISA_NEON)

INLINE part part_fma(part a, part b, part c) {
    return (part)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE part part_load_f16(const uint16_t *p) {
    return (part)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)));
}

#else

// Not inlined: without an FMA instruction, every lane is a library call.
static __attribute__((noinline, unused)) part part_fma(part a, part b, part c) {
    for (int i = 0; i < PART_LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}
INLINE part part_load_f16(const uint16_t *p) {
    upart half = {p[0], p[1], p[2], p[3]};
    upart magnitude = (half & 0x7fff) << 13;
    upart finite = (upart)((part)magnitude * 0x1p112f);  // moves the exponent's bias
    upart special = (upart)(magnitude >= 0x0f800000) & 0x7f800000;
    return (part)(finite | special | (half & 0x8000) << 16);
}

#endif
#endif

// With a zero bit between its sign and its exponent, an fp8 value is a float16, even if it is
// subnormal. Times 128, a signed byte has its sign twice, and this mask clears one.
#define FP8_DIGITS ((int16_t)0xbf80)

// Converts the first or the second fp8 value of each of `2 * PART_LANES` pairs.
INLINE void part_fp8_to_f16(const void *pairs, int second, void *halves) {
#if defined(ISA_AVX512)
    const __m512i factors = _mm512_set1_epi16((int16_t)(128 << 8 * second));
    const __m512i x = _mm512_maddubs_epi16(factors, _mm512_loadu_si512(pairs));
    _mm512_storeu_si512(halves, x & _mm512_set1_epi16(FP8_DIGITS));
#elif defined(ISA_AVX2)
    const __m256i factors = _mm256_set1_epi16((int16_t)(128 << 8 * second));
    const __m256i x = _mm256_maddubs_epi16(factors, _mm256_loadu_si256(pairs));
    _mm256_storeu_si256(halves, x & _mm256_set1_epi16(FP8_DIGITS));
#else
    typedef int16_t signed_words __attribute__((vector_size(16)));
    uint16_t __attribute__((vector_size(16))) x;
    memcpy(&x, pairs, sizeof x);
    const signed_words y = (signed_words)(second ? x : x << 8) >> 1 & FP8_DIGITS;
    memcpy(halves, &y, sizeof y);
#endif
}

// Makes the compiler compute `a` once and keep it, where it would fold it into each of its uses.
INLINE part part_keep(part a) {
#if defined(ISA_AVX512) || defined(ISA_AVX2)
    __asm__("" : "+v"(a));
#endif
    return a;
}
