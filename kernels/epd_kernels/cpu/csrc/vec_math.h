// Elementary functions from IEEE operations alone, since a C library's differ between systems.
#pragma once

#include "vec.h"

#define LN2_HIGH 0.693359375f  // has few bits, so that its product with an exponent is exact
#define LN2_LOW -2.12194440e-4f
#define ONE_BITS 0x3f800000u

// Coefficients run from the highest power down.
INLINE vec vec_polynomial(vec x, const float *coefficients, int count) {
    vec y = vec_splat(coefficients[0]);
    UNROLL for (int i = 1; i < count; i++) y = vec_fma(y, x, vec_splat(coefficients[i]));
    return y;
}

// How many exponentials the registers can hold at once.
#define EXP_VECS (4 / PARTS)

// For x up to 88. Gives exactly 1 at 0, and 0 below -86, which keeps slow subnormals out of sums.
// Each step waits for the one before, so several vectors take theirs side by side.
INLINE void vec_exp_each(vec *x, int vecs) {
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
    const vec rounder = vec_splat(0x1.8p23f + 127);
    vec rounded[EXP_VECS], n[EXP_VECS], r[EXP_VECS], y[EXP_VECS];
    EACH_VEC rounded[v] = vec_fma(x[v], vec_splat(1.44269504f), rounder);
    EACH_VEC n[v] = vec_sub(rounded[v], rounder);
    EACH_VEC r[v] = vec_fma(n[v], vec_splat(-LN2_HIGH), x[v]);
    EACH_VEC r[v] = vec_fma(n[v], vec_splat(-LN2_LOW), r[v]);
    EACH_VEC y[v] = vec_splat(taylor[0]);
    UNROLL for (int i = 1; i < 7; i++) EACH_VEC y[v] = vec_fma(y[v], r[v], vec_splat(taylor[i]));
    EACH_VEC y[v] = vec_mul(y[v], vec_bits_left(rounded[v], 23));
    EACH_VEC x[v] = vec_select(vec_lt(x[v], vec_splat(-86)), vec_splat(0), y[v]);
}

INLINE vec vec_exp(vec x) {
    vec_exp_each(&x, 1);
    return x;
}

// For positive, normal x. With x = m * 2^n and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
INLINE vec vec_log(vec x) {
    static const float atanh_series[] = {2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2};
    const uint32_t root_half_bits = 0x3f3504f3;
    const vec one = vec_splat(1);
    vec shifted = vec_bits_add(x, ONE_BITS - root_half_bits);
    vec n = vec_sub(vec_from_int(vec_bits_right(shifted, 23)), vec_splat(127));
    vec m = vec_bits_add(vec_bits_and(shifted, 0x007fffff), root_half_bits);
    vec s = vec_div(vec_sub(m, one), vec_add(m, one));
    vec log_m = vec_mul(s, vec_polynomial(vec_mul(s, s), atanh_series, 5));
    return vec_fma(n, vec_splat(LN2_HIGH), vec_fma(n, vec_splat(LN2_LOW), log_m));
}

INLINE float scalar_log(float x) { return vec_first(vec_log(vec_splat(x))); }

// max(x, 0) + log(1 + e) with e = exp(-|x|), and that logarithm is 2 atanh(e / (2 + e)).
INLINE vec vec_softplus(vec x) {
    static const float atanh_series[] = {2.f / 15, 2.f / 13, 2.f / 11, 2.f / 9,
                                         2.f / 7,  2.f / 5,  2.f / 3,  2};
    vec e = vec_exp(vec_scale(vec_abs(x), -1));
    vec s = vec_div(e, vec_add(e, vec_splat(2)));
    return vec_fma(s, vec_polynomial(vec_mul(s, s), atanh_series, 8), vec_max(vec_splat(0), x));
}

// Near 0 the quotient would lose its digits, so the Taylor series serves there.
INLINE vec vec_tanh(vec x) {
    static const float taylor[] = {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1};
    const vec one = vec_splat(1), size = vec_abs(x);
    vec e = vec_exp(vec_scale(size, -2));
    vec far = vec_div(vec_sub(one, e), vec_add(one, e));
    far = vec_select(vec_lt(x, vec_splat(0)), vec_scale(far, -1), far);
    vec near = vec_mul(x, vec_polynomial(vec_mul(x, x), taylor, 5));
    return vec_select(vec_lt(size, vec_splat(0.25f)), near, far);
}

// x / (1 + exp(t))
INLINE vec vec_logistic_gate(vec x, vec t) {
    return vec_div(x, vec_add(vec_splat(1), vec_exp(vec_min(vec_splat(80), t))));
}

INLINE vec vec_sigmoid(vec x) { return vec_logistic_gate(vec_splat(1), vec_scale(x, -1)); }

INLINE vec vec_silu(vec x) { return vec_logistic_gate(x, vec_scale(x, -1)); }

INLINE vec vec_quick_gelu(vec x) { return vec_logistic_gate(x, vec_scale(x, -1.702f)); }

// (1 + tanh u) / 2 is 1 / (1 + exp(-2u)).
INLINE vec vec_gelu_tanh(vec x) {
    const float slope = -2 * 0.7978845608f;
    vec factor = vec_fma(vec_mul(x, x), vec_splat(slope * 0.044715f), vec_splat(slope));
    return vec_logistic_gate(x, vec_mul(x, factor));
}

// erfc is formula 7.1.26 of Abramowitz and Stegun.
INLINE vec vec_gelu(vec x) {
    static const float erfc[] = {1.061405429f, -1.453152027f, 1.421413741f,
                                 -0.284496736f, 0.254829592f, 0};
    const vec one = vec_splat(1);
    vec z = vec_scale(vec_abs(x), 0.70710678f);
    vec t = vec_div(one, vec_fma(z, vec_splat(0.3275911f), one));
    vec gaussian = vec_exp(vec_scale(vec_mul(x, x), -0.5f));
    vec tail = vec_scale(vec_mul(vec_polynomial(t, erfc, 6), gaussian), 0.5f);
    return vec_mul(x, vec_select(vec_lt(x, vec_splat(0)), tail, vec_sub(one, tail)));
}

INLINE vec vec_activate(vec x, int64_t kind) {
    switch (kind) {
        case SILU: return vec_silu(x);
        case GELU: return vec_gelu(x);
        case GELU_TANH: return vec_gelu_tanh(x);
        case QUICK_GELU: return vec_quick_gelu(x);
        case RELU: return vec_max(vec_splat(0), x);
        case SIGMOID: return vec_sigmoid(x);
        case TANH: return vec_tanh(x);
        default: return x;
    }
}
