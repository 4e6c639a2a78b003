// Passes over a row of logits that sampling, logprobs and routing share.
#pragma once

#include "vec_math.h"

// A sum over a vocabulary is float32 within spans of this length, and float64 across them.
#define SUM_SPAN 1024

// Runs a statement for each set bit of `flags`, from the lowest.
#define EACH_FLAG(lane, flags)                                                       \
    for (unsigned rest_ = (flags), lane; rest_ && (lane = __builtin_ctz(rest_), 1); \
         rest_ &= rest_ - 1)

INLINE vec load_logits(const float *logits, int64_t i, int64_t count) {
    return vec_load_first(logits + i, count - i, -INFINITY);
}

// Ignores NaN.
static inline float largest_logit(const float *logits, int64_t count) {
    vec even = vec_splat(-INFINITY), odd = even;
    int64_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) {
        even = vec_max(vec_load(logits + i), even);
        odd = vec_max(vec_load(logits + i + LANES), odd);
    }
    for (; i < count; i += LANES) even = vec_max(load_logits(logits, i, count), even);
    return vec_largest(vec_max(even, odd));
}

// The sum of exp((logit - largest) / temperature), whose terms go to `masses` unless it is null.
INLINE double total_mass(const float *logits, int64_t count, float largest, float temperature,
                         float *masses) {
    double total = 0;
    for (int64_t start = 0; start < count; start += SUM_SPAN) {
        vec sum = vec_splat(0);
        for (int64_t i = start, end = min64(count, start + SUM_SPAN); i < end; i += LANES) {
            vec shifted = vec_sub(load_logits(logits, i, count), vec_splat(largest));
            vec mass = vec_exp(vec_div(shifted, vec_splat(temperature)));
            if (masses) vec_store(masses + i, mass);
            sum = vec_add(sum, mass);
        }
        total += vec_sum(sum);
    }
    return total;
}

// Places a token among the `filled` best so far, after its equals.
static inline void insert(float *best, int32_t *ids, int64_t filled, float logit, int64_t token) {
    int64_t i = filled;
    for (; i > 0 && logit > best[i - 1]; i--) {
        best[i] = best[i - 1];
        ids[i] = ids[i - 1];
    }
    best[i] = logit;
    ids[i] = (int32_t)token;
}

// The `top` largest logits and their ids, descending. NaN counts as minus infinity.
static inline void find_top(const float *logits, int64_t count, int64_t top, float *best,
                            int32_t *ids) {
    for (int64_t i = 0; i < top; i++) {
        insert(best, ids, i, isnan(logits[i]) ? -INFINITY : logits[i], i);
    }
    for (int64_t i = top; i < count; i += LANES) {
        vmask better = vec_lt(vec_splat(best[top - 1]), load_logits(logits, i, count));
        EACH_FLAG(lane, mask_flags(better)) {
            float logit = logits[i + lane];
            if (logit > best[top - 1]) insert(best, ids, top - 1, logit, i + lane);
        }
    }
}
