// Rotates queries and keys, and writes keys and values to their slots.
#include "pages.h"

// A task takes the heads that share one KV head. The keys of neighbouring tokens lie in the same
// cache lines, which two threads should not write at once.
#define TASK_TOKENS LANES

static void rotate(const float *x, const float *cos, const float *sin, int64_t pairs, int64_t dim,
                   float *restrict out) {
    for (int64_t i = 0; i < pairs; i++) out[i] = x[i] * cos[i] - x[pairs + i] * sin[i];
    for (int64_t i = 0; i < pairs; i++) out[pairs + i] = x[pairs + i] * cos[i] + x[i] * sin[i];
    for (int64_t i = 2 * pairs; i < dim; i++) out[i] = x[i];
}

static int64_t head_groups(const rope_args *a) { return a->slots ? a->pool.heads : 1; }

static void rope_task(const void *context, int64_t task, void *scratch) {
    const rope_args *a = context;
    const int64_t dim = a->pool.dim, group = a->heads / head_groups(a);
    const int64_t kv_head = task % head_groups(a), first = task / head_groups(a) * TASK_TOKENS;
    const int64_t end = min64(a->tokens, first + TASK_TOKENS);
    for (int64_t token = first; token < end; token++) {
        const float *cos = a->cos.data + token * a->cos.stride;
        const float *sin = a->sin.data + token * a->sin.stride;
        for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
            float *out = a->out + (token * a->heads + head) * dim;
            rotate(head_row(a->q, token, head), cos, sin, a->pairs, dim, out);
        }
        if (!a->slots) continue;
        int64_t block = a->slots[token] / a->pool.block_size;
        int64_t row = a->slots[token] % a->pool.block_size;
        float key[MAX_HEAD_DIM];
        rotate(head_row(a->k, token, kv_head), cos, sin, a->pairs, dim, key);
        store_kv(&a->pool, block, kv_head, row, key, head_row(a->v, token, kv_head));
    }
}

status PER_ISA(rope_write_kv)(thread_pool *pool, const rope_args *a) {
    for (int64_t token = 0; a->slots && token < a->tokens; token++) {
        int64_t slot = a->slots[token];
        if (slot < 0 || slot >= a->pool.blocks * a->pool.block_size) return BAD_SLOT;
    }
    pool_run(pool, rope_task, a, ceil_div(a->tokens, TASK_TOKENS) * head_groups(a), 0);
    return OK;
}
