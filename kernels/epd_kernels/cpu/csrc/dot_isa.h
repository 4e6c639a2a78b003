// The integer operations that differ between instruction sets. None saturates, so all are equal.
#pragma once

#include "vec.h"

// `part_dot` adds to each lane the four products of that lane's bytes in `x` and `w`. A byte of `w`
// is any int8. A byte of `x` is a value from -127 to 127, plus BYTE_OFFSET. Sums wrap around.

#if defined(__AVX512VNNI__) && defined(ISA_AVX512)

#define BYTE_OFFSET 128
#define DOT_ROWS 6
// Given the intrinsic, gcc copies each sum to another register and back, and spills some.
INLINE upart part_dot(upart sum, upart x, upart w) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
    return sum;
}

#elif defined(__AVXVNNI__) && defined(ISA_AVX2)

#define BYTE_OFFSET 128
#define DOT_ROWS 6
INLINE upart part_dot(upart sum, upart x, upart w) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(w));
    return sum;
}

#elif defined(ISA_AVX512)

// `maddubs` saturates at 16 bits, which an offset byte would reach. With the weight's sign moved to
// `x`, two products come to 2 * 128 * 127 at most.
#define BYTE_OFFSET 0
#define DOT_ROWS 4
INLINE upart part_dot(upart sum, upart x, upart w) {
    const __mmask64 negative = _mm512_movepi8_mask((__m512i)w);
    const __m512i turned = _mm512_mask_sub_epi8((__m512i)x, negative, (__m512i){0}, (__m512i)x);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)w), turned);
    return (upart)part_keep((part)(sum + (upart)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))));
}

#elif defined(ISA_AVX2)

#define BYTE_OFFSET 0
#define DOT_ROWS 4
INLINE upart part_dot(upart sum, upart x, upart w) {
    const __m256i turned = _mm256_sign_epi8((__m256i)x, (__m256i)w);  // as for AVX-512
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), turned);
    return (upart)part_keep((part)(sum + (upart)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
}

#elif defined(__ARM_FEATURE_DOTPROD) && defined(ISA_NEON)

#define BYTE_OFFSET 0
#define DOT_ROWS 6
INLINE upart part_dot(upart sum, upart x, upart w) {
    return (upart)vdotq_s32((int32x4_t)sum, (int8x16_t)x, (int8x16_t)w);
}

#else

#define BYTE_OFFSET 0
#define DOT_ROWS 2
typedef int16_t halves __attribute__((vector_size(sizeof(upart))));
typedef uint16_t uhalves __attribute__((vector_size(sizeof(upart))));

INLINE halves low_bytes(upart a) { return (halves)((uhalves)a << 8) >> 8; }
INLINE halves high_bytes(upart a) { return (halves)a >> 8; }

INLINE upart part_dot(upart sum, upart x, upart w) {
    const upart pairs = (upart)(low_bytes(x) * low_bytes(w) + high_bytes(x) * high_bytes(w));
    return sum + (upart)(((ipart)(pairs << 16) >> 16) + ((ipart)pairs >> 16));
}

#endif

INLINE ipart part_max_ints(ipart a, ipart b) {
#if defined(ISA_AVX512)
    return (ipart)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif defined(ISA_AVX2)
    return (ipart)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
    return (ipart)part_select((upart)(a > b), (part)a, (part)b);
#endif
}

// Stores the lowest byte of each lane.
INLINE void part_store_bytes(uint8_t *p, upart a) {
#if defined(ISA_AVX512)
    _mm_storeu_si128((__m128i *)p, _mm512_cvtepi32_epi8((__m512i)a));
#elif defined(ISA_AVX2)
    const __m256i bytes = _mm256_shuffle_epi8((__m256i)a, _mm256_set1_epi32(0x0c080400));
    const __m128i upper = _mm256_extracti128_si256(bytes, 1);
    _mm_storel_epi64((__m128i *)p, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), upper));
#else
    UNROLL for (int i = 0; i < PART_LANES; i++) p[i] = (uint8_t)a[i];
#endif
}
