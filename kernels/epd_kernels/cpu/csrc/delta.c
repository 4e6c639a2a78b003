// The gated delta rule, token by token.
//
// The columns of a head's state do not depend on each other. So a state is stored as strips of
// [key_dim][16], and one strip stays in the first-level cache while it meets all of a sequence's
// tokens. A sum over the key is two chains, of the even and of the odd elements.
#include "states.h"
#include "tile.h"
#include "vec_math.h"

#define TASK_TOKENS 16  // in preparing
#define TASK_STRIPS 4
#define TOKENS_AHEAD 4  // to prefetch values and outputs, which lie a whole row apart

// The workspace holds [key_heads][tokens][2][key_dim], a key and then its query.
static float *key_of(const delta_args *a, int64_t key_head, int64_t token) {
    return a->workspace + (key_head * a->states.tokens + token) * 2 * a->key_dim;
}

// Then come [tokens][2][heads], `keep` and then `beta`.
static float *gates_of(const delta_args *a, int64_t token) {
    return key_of(a, a->key_heads, 0) + token * 2 * a->heads;
}

static void scale_to_length(const float *x, int64_t dim, float length, float *out) {
    vec squares = vec_splat(0);
    for (int64_t i = 0; i < dim; i += LANES) {
        squares = vec_fma(vec_load(x + i), vec_load(x + i), squares);
    }
    const float factor = length / sqrtf(vec_sum(squares) + 1e-6f);
    for (int64_t i = 0; i < dim; i += LANES) vec_store(out + i, vec_scale(vec_load(x + i), factor));
}

static void prepare_token(const delta_args *a, int64_t token) {
    const float query_length = 1 / sqrtf((float)a->key_dim);
    for (int64_t head = 0; head < a->key_heads; head++) {
        float *key = key_of(a, head, token);
        scale_to_length(head_row(a->k, token, head), a->key_dim, 1, key);
        scale_to_length(head_row(a->q, token, head), a->key_dim, query_length, key + a->key_dim);
    }
    float *keep = gates_of(a, token), *beta = keep + a->heads;
    for (int64_t head = 0; head < a->heads; head += LANES) {
        const int64_t count = a->heads - head;
        vec decay = vec_load_first(a->decay.data + token * a->decay.stride + head, count, 0);
        decay = vec_softplus(vec_add(decay, vec_load_first(a->decay_bias + head, count, 0)));
        decay = vec_mul(decay, vec_load_first(a->rates + head, count, 0));
        vec_store_first(keep + head, count, vec_exp(vec_scale(decay, -1)));
        const float *strength = a->strength.data + token * a->strength.stride + head;
        vec_store_first(beta + head, count, vec_sigmoid(vec_load_first(strength, count, 0)));
    }
}

static void prepare_task(const void *context, int64_t task, void *scratch) {
    const delta_args *a = context;
    const int64_t end = min64(a->states.tokens, (task + 1) * TASK_TOKENS);
    for (int64_t token = task * TASK_TOKENS; token < end; token++) prepare_token(a, token);
}

#define EACH_CHAIN UNROLL for (int c = 0; c < 2; c++)

// key @ strip
INLINE vec recall(const float *strip, const float *key, int64_t key_dim) {
    vec sums[2] = {vec_splat(0), vec_splat(0)};
    for (int64_t i = 0; i < key_dim; i += 2) {
        EACH_CHAIN {
            sums[c] = vec_fma(vec_splat(key[i + c]), vec_load(strip + (i + c) * LANES), sums[c]);
        }
    }
    return vec_add(sums[0], sums[1]);
}

// Writes `keep * from + outer(key, correction)` to `to`, and returns query @ that. The same pass
// does the next token's `recall`, in the same order. Where it is `cold` it reads or writes a slot,
// and prefetches the strip that follows there.
INLINE vec update(bool cold, const float *from, float *to, const float *key, const float *next_key,
                  int64_t key_dim, vec keep, vec correction, vec *recalled) {
    const float *query = key + key_dim;
    vec outputs[2] = {vec_splat(0), vec_splat(0)}, next[2] = {vec_splat(0), vec_splat(0)};
    for (int64_t i = 0; i < key_dim; i += 2) {
        if (cold) EACH_CHAIN {
            prefetch((uintptr_t)from + (key_dim + i + c) * sizeof(vec));
            prefetch((uintptr_t)to + (key_dim + i + c) * sizeof(vec));
        }
        EACH_CHAIN {
            vec row = vec_load(from + (i + c) * LANES);
            row = vec_fma(row, keep, vec_scale(correction, key[i + c]));
            vec_store(to + (i + c) * LANES, row);
            outputs[c] = vec_fma(vec_splat(query[i + c]), row, outputs[c]);
            next[c] = vec_fma(vec_splat(next_key[i + c]), row, next[c]);
        }
    }
    *recalled = vec_add(next[0], next[1]);
    return vec_add(outputs[0], outputs[1]);
}

// The strip is wherever it was last written: its source, a token's target, or `spare`.
static void run_strip(const delta_args *a, int64_t sequence, int64_t head, int64_t column,
                      float *spare) {
    const state_batch *states = &a->states;
    const int64_t first = states->starts[sequence], end = states->starts[sequence + 1];
    const int64_t key_dim = a->key_dim, offset = (head * a->dim + column) * key_dim;
    const int64_t out_stride = a->heads * a->dim;
    if (first == end) return;
    const float *strip = state_at(states, states->sources[sequence], offset);
    if (!strip) strip = memset(spare, 0, (size_t)key_dim * sizeof(vec));
    const float *key = key_of(a, head / (a->heads / a->key_heads), first);
    vec recalled = recall(strip, key, key_dim);
    for (int64_t token = first; token < end; token++) {
        const float *value = head_row(a->v, token, head) + column, *gates = gates_of(a, token);
        float *out = a->out + token * out_stride + head * a->dim + column;
        prefetch((uintptr_t)value + TOKENS_AHEAD * a->v.token_stride * sizeof(float));
        prefetch((uintptr_t)out + TOKENS_AHEAD * out_stride * sizeof(float));
        const vec keep = vec_splat(gates[head]);
        const vec error = vec_sub(vec_load(value), vec_mul(recalled, keep));
        const vec correction = vec_scale(error, gates[a->heads + head]);
        const float *next = token + 1 < end ? key + 2 * key_dim : key;
        float *target = state_at(states, states->targets[token], offset);
        if (!target) target = spare;
        vec y = strip == target
                    ? update(false, strip, target, key, next, key_dim, keep, correction, &recalled)
                    : update(true, strip, target, key, next, key_dim, keep, correction, &recalled);
        vec_store(out, y);
        strip = target;
        key = next;
    }
}

static int64_t head_tasks(const delta_args *a) { return ceil_div(a->dim, TASK_STRIPS * LANES); }

static void recur_task(const void *context, int64_t task, void *scratch) {
    const delta_args a = *(const delta_args *)context;
    const int64_t first = task % head_tasks(&a) * TASK_STRIPS * LANES, rest = task / head_tasks(&a);
    const int64_t end = min64(a.dim, first + TASK_STRIPS * LANES);
    for (int64_t column = first; column < end; column += LANES) {
        run_strip(&a, rest / a.heads, rest % a.heads, column, scratch);
    }
}

status PER_ISA(delta_rule)(thread_pool *pool, const delta_args *a) {
    status result = check_states(&a->states);
    if (result != OK) return result;
    pool_run(pool, prepare_task, a, ceil_div(a->states.tokens, TASK_TOKENS), 0);
    const int64_t tasks = a->states.sequences * a->heads * head_tasks(a);
    return pool_run(pool, recur_task, a, tasks, MAX_KEY_DIM * sizeof(vec)) ? OK : NO_MEMORY;
}
