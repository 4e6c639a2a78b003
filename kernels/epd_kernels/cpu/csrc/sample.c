// Sampling without a sort: top-k and top-p find their thresholds by bisection, and the exact
// noise is computed only for the few tokens that could still win.
#include <float.h>

#include "logits.h"

#define GOLDEN_GAMMA 0x9E3779B97F4A7C15u

// Finite logits, padded with minus infinity to whole vectors.
typedef struct {
    float *logits;
    float *masses;  // null when every logit counts as one
    int64_t count;
} candidates;

// What lies on either side of a pivot.
typedef struct {
    double mass;  // of the logits at or above it
    int64_t count;
    float lowest_above, highest_below;
} division;

static void pad(candidates *c) {
    vec_store(c->logits + c->count, vec_splat(-INFINITY));
    if (c->masses) vec_store(c->masses + c->count, vec_splat(0));
}

// Copies a whole row, with NaN as minus infinity.
static void take_all(candidates *c, const float *logits, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec_store(c->logits + i, vec_max(load_logits(logits, i, count), vec_splat(-INFINITY)));
    }
    c->count = count;
}

// Keeps, in order, the logits from `low` to `high`, which are finite. `logits` may be `c`'s own.
static void take_between(candidates *c, const float *logits, int64_t count, float low, float high) {
    int64_t kept = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_logits(logits, i, count);
        unsigned flags = mask_flags(vec_ge(x, vec_splat(low)));
        EACH_FLAG(lane, flags & mask_flags(vec_ge(vec_splat(high), x))) {
            if (c->masses) c->masses[kept] = c->masses[i + lane];
            c->logits[kept++] = logits[i + lane];
        }
    }
    c->count = kept;
    pad(c);
}

static division divide(const candidates *c, float pivot) {
    const vec zero = vec_splat(0), infinity = vec_splat(INFINITY), none = vec_splat(-INFINITY);
    vec lowest = infinity, highest = none;
    division d = {0};
    for (int64_t start = 0; start < c->count; start += SUM_SPAN) {
        vec mass = zero, count = zero;
        for (int64_t i = start, end = min64(c->count, start + SUM_SPAN); i < end; i += LANES) {
            vec x = vec_load(c->logits + i);
            vmask above = vec_ge(x, vec_splat(pivot));
            count = vec_add(count, vec_select(above, vec_splat(1), zero));
            if (c->masses) mass = vec_add(mass, vec_select(above, vec_load(c->masses + i), zero));
            lowest = vec_min(vec_select(above, x, infinity), lowest);
            highest = vec_max(vec_select(above, none, x), highest);
        }
        d.count += (int64_t)vec_sum(count);
        d.mass += vec_sum(c->masses ? mass : count);
    }
    d.lowest_above = vec_smallest(lowest);
    d.highest_below = vec_largest(highest);
    return d;
}

// The largest logit at which the mass at or above it reaches `target`, which is positive; or
// -FLT_MAX if none does. The answer stays between `low` and `high`, and whenever few candidates
// are left between the two, the rest are dropped.
static float find_threshold(candidates c, float high, double target) {
    float low = -FLT_MAX, reach = 4;
    double dropped_mass = 0, mass_over_high = 0;
    int64_t from_low = c.count, over_high = 0;
    while (low < high) {
        float middle = low / 2 + high / 2, near = high - reach;
        float pivot = middle > near ? middle : near;
        if (pivot <= low || pivot > high) pivot = high;
        reach *= 2;
        division d = divide(&c, pivot);
        if (dropped_mass + d.mass >= target) {
            low = d.lowest_above;
            from_low = d.count;
        } else {
            high = d.highest_below;
            over_high = d.count;
            mass_over_high = dropped_mass + d.mass;
        }
        if (low < high && (from_low - over_high) * 16 < c.count) {
            take_between(&c, c.logits, c.count, low, high);
            dropped_mass = mass_over_high;
            from_low = c.count;
            over_high = 0;
        }
    }
    return low;
}

// The lowest logit that top-k and top-p keep.
static float filter(const sample_args *a, int64_t row, float largest, float *scratch) {
    const float *logits = a->logits.data + row * a->logits.stride;
    const int64_t count = a->vocabulary, top_k = a->top_k[row];
    const bool by_rank = top_k > 0 && top_k < count;
    candidates c = {.logits = scratch};
    float threshold = -FLT_MAX;
    if (by_rank) {
        take_all(&c, logits, count);
        threshold = find_threshold(c, largest, (double)top_k);
    }
    if (!(a->top_p[row] < 1)) return threshold;
    if (a->top_p[row] <= 0) return largest;
    if (by_rank) take_between(&c, logits, count, threshold, largest);
    else take_all(&c, logits, count);
    c.masses = scratch + round_up(count, LANES) + LANES;
    double total = total_mass(c.logits, c.count, largest, a->temperature[row], c.masses);
    float by_mass = find_threshold(c, largest, total * a->top_p[row]);
    return by_mass > threshold ? by_mass : threshold;
}

INLINE uint64_t splitmix64(uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

static float gumbel_noise(uint64_t key, int64_t token) {
    uint64_t bits = splitmix64(key + (uint64_t)(token + 1) * GOLDEN_GAMMA);
    float u = ((float)(int64_t)(bits >> 1) + 0.5f) * 0x1p-63f;
    if (u > 1 - 0x1p-24f) u = 1 - 0x1p-24f;
    // -log1p(-u): the quotient undoes the rounding of 1 - u.
    float rest = 1 - u;
    float exponential = rest == 1 ? u : -scalar_log(rest) * (u / (1 - rest));
    return -scalar_log(exponential);
}

// The uniform numbers of 16 tokens, rounded down to 24 bits.
INLINE vec uniform_floor(uint64_t key, int64_t first_token) {
    uint32_t high_bits[LANES];
    uint64_t state = key + (uint64_t)(first_token + 1) * GOLDEN_GAMMA;
    for (uint64_t lane = 0; lane < LANES; lane++) {
        high_bits[lane] = (uint32_t)(splitmix64(state + lane * GOLDEN_GAMMA) >> 40);
    }
    return vec_scale(vec_from_int(vec_load(high_bits)), 0x1p-24f);
}

static int64_t first_at_least(const float *logits, int64_t count, float bound) {
    for (int64_t i = 0; i < count; i += LANES) {
        unsigned flags = mask_flags(vec_ge(vec_load_first(logits + i, count - i, NAN),
                                           vec_splat(bound)));
        if (flags) return i + __builtin_ctz(flags);
    }
    return 0;
}

static int64_t sample_row(const sample_args *a, int64_t row, float *scratch) {
    const float *logits = a->logits.data + row * a->logits.stride;
    const int64_t count = a->vocabulary;
    const float largest = largest_logit(logits, count), temperature = a->temperature[row];
    int64_t winner = first_at_least(logits, count, largest);
    if (!(temperature > 0) || isinf(temperature) || isinf(largest)) return winner;

    const float threshold = filter(a, row, largest, scratch);
    const float floor = a->min_p[row] >= FLT_MIN ? scalar_log(a->min_p[row]) : -FLT_MAX;
    const uint64_t key = a->noise_keys[row];
    float best = gumbel_noise(key, winner);
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_logits(logits, i, count);
        unsigned flags = mask_flags(vec_ge(x, vec_splat(threshold)));
        if (!flags) continue;
        vec scaled = vec_div(vec_sub(x, vec_splat(largest)), vec_splat(temperature));
        flags &= mask_flags(vec_ge(scaled, vec_splat(floor)));
        if (!flags) continue;
        // The noise is at most -log u, so a winner has u <= exp(scaled - best). The margin is far
        // more than any rounding.
        vec bound = vec_exp(vec_sub(scaled, vec_splat(best - 0.01f)));
        EACH_FLAG(lane, flags & mask_flags(vec_ge(bound, uniform_floor(key, i)))) {
            int64_t token = i + lane;
            float score = (logits[token] - largest) / temperature + gumbel_noise(key, token);
            if (score > best || (score == best && token < winner)) {
                best = score;
                winner = token;
            }
        }
    }
    return winner;
}

static void sample_task(const void *context, int64_t row, void *scratch) {
    const sample_args *a = context;
    a->out[row] = (int32_t)sample_row(a, row, scratch);
}

status PER_ISA(sample)(thread_pool *pool, const sample_args *a) {
    size_t scratch_bytes = 2 * (size_t)(round_up(a->vocabulary, LANES) + LANES) * sizeof(float);
    return pool_run(pool, sample_task, a, a->rows, scratch_bytes) ? OK : NO_MEMORY;
}
