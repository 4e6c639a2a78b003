// A vector of 16 floats on every CPU, held in one, two or four registers.
#pragma once

#include "kernels.h"
#include "vec_isa.h"

#define PARTS (LANES / PART_LANES)
#define EACH_PART UNROLL for (int i = 0; i < PARTS; i++)
#define EACH_VEC UNROLL for (int v = 0; v < vecs; v++)

typedef struct {
    part p[PARTS];
} vec;

// A comparison's result: each lane is all ones or all zeros.
typedef struct {
    upart p[PARTS];
} vmask;

#define LANEWISE(type, expression)               \
    type result;                                 \
    EACH_PART result.p[i] = (expression);        \
    return result

typedef float unaligned_part __attribute__((vector_size(4 * PART_LANES), aligned(1), may_alias));

INLINE vec vec_splat(float x) { LANEWISE(vec, part_splat(x)); }
INLINE vec vec_load(const void *p) { LANEWISE(vec, ((const unaligned_part *)p)[i]); }
INLINE vec vec_load_f16(const uint16_t *p) { LANEWISE(vec, part_load_f16(p + i * PART_LANES)); }
INLINE vec vec_load_i8(const int8_t *p) { LANEWISE(vec, part_load_i8(p + i * PART_LANES)); }
INLINE vec vec_keep(vec a) { LANEWISE(vec, part_keep(a.p[i])); }
INLINE void vec_store(float *p, vec a) { EACH_PART((unaligned_part *)p)[i] = a.p[i]; }

INLINE vec vec_add(vec a, vec b) { LANEWISE(vec, a.p[i] + b.p[i]); }
INLINE vec vec_sub(vec a, vec b) { LANEWISE(vec, a.p[i] - b.p[i]); }
INLINE vec vec_mul(vec a, vec b) { LANEWISE(vec, a.p[i] * b.p[i]); }
INLINE vec vec_div(vec a, vec b) { LANEWISE(vec, a.p[i] / b.p[i]); }
INLINE vec vec_max(vec a, vec b) { LANEWISE(vec, part_max(a.p[i], b.p[i])); }
INLINE vec vec_min(vec a, vec b) { LANEWISE(vec, part_min(a.p[i], b.p[i])); }
INLINE vec vec_fma(vec a, vec b, vec c) { LANEWISE(vec, part_fma(a.p[i], b.p[i], c.p[i])); }
INLINE vec vec_scale(vec a, float b) { return vec_mul(a, vec_splat(b)); }

// Integer operations on each lane's bits.
INLINE vec vec_bits_and(vec a, uint32_t b) { LANEWISE(vec, (part)((upart)a.p[i] & b)); }
INLINE vec vec_bits_or(vec a, uint32_t b) { LANEWISE(vec, (part)((upart)a.p[i] | b)); }
INLINE vec vec_bits_add(vec a, uint32_t b) { LANEWISE(vec, (part)((upart)a.p[i] + b)); }
INLINE vec vec_bits_left(vec a, int n) { LANEWISE(vec, (part)((upart)a.p[i] << n)); }
INLINE vec vec_bits_right(vec a, int n) { LANEWISE(vec, (part)((upart)a.p[i] >> n)); }
INLINE vec vec_from_int(vec a) { LANEWISE(vec, __builtin_convertvector((ipart)a.p[i], part)); }
INLINE vec vec_abs(vec a) { return vec_bits_and(a, 0x7fffffff); }

INLINE vmask vec_lt(vec a, vec b) { LANEWISE(vmask, (upart)(a.p[i] < b.p[i])); }
INLINE vmask vec_ge(vec a, vec b) { LANEWISE(vmask, (upart)(a.p[i] >= b.p[i])); }
INLINE vec vec_select(vmask mask, vec yes, vec no) {
    LANEWISE(vec, part_select(mask.p[i], yes.p[i], no.p[i]));
}

// Bit i is set where lane i is.
INLINE unsigned mask_flags(vmask mask) {
    unsigned flags = 0;
    EACH_PART flags |= part_flags(mask.p[i]) << (i * PART_LANES);
    return flags;
}

// Loads the first `count` lanes (all, if there are more) and touches no memory past them.
INLINE vec vec_load_first(const float *p, int64_t count, float fill) {
    if (__builtin_expect(count >= LANES, 1)) return vec_load(p);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? p[i] : fill;
    return vec_load(lanes);
}

INLINE void vec_store_first(float *p, int64_t count, vec a) {
    if (__builtin_expect(count >= LANES, 1)) {
        vec_store(p, a);
        return;
    }
    float lanes[LANES];
    vec_store(lanes, a);
    memcpy(p, lanes, (size_t)count * sizeof(float));
}

INLINE float vec_first(vec a) { return a.p[0][0]; }

// Lane i of the result is lane `i ^ distance` of `a`.
INLINE part part_swap(part a, int distance) {
    part swapped = a;
    UNROLL for (int i = 0; i < PART_LANES; i++) swapped[i] = a[i ^ distance];
    return swapped;
}

INLINE part part_add(part a, part b) { return a + b; }

// One tree on every CPU: lane i meets lane i + 8, then i + 4, i + 2 and i + 1.
#define REDUCE(a, combine)                                                         \
    if (PARTS == 4) {                                                              \
        a.p[0] = combine(a.p[0], a.p[2 % PARTS]);                                  \
        a.p[1 % PARTS] = combine(a.p[1 % PARTS], a.p[3 % PARTS]);                  \
    }                                                                              \
    part x = PARTS > 1 ? combine(a.p[0], a.p[1 % PARTS]) : a.p[0];                 \
    if (PART_LANES > 8) x = combine(x, part_swap(x, 8 % PART_LANES));              \
    if (PART_LANES > 4) x = combine(x, part_swap(x, 4 % PART_LANES));              \
    x = combine(x, part_swap(x, 2));                                               \
    return combine(x, part_swap(x, 1))[0]

INLINE float vec_sum(vec a) { REDUCE(a, part_add); }
INLINE float vec_largest(vec a) { REDUCE(a, part_max); }
INLINE float vec_smallest(vec a) { REDUCE(a, part_min); }
