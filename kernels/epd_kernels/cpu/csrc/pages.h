// Addressing in a KV pool, whose layout kernels.h describes.
#pragma once

#include <string.h>

#include "kernels.h"

// The keys of the run of 16 positions that holds `row` of a block.
static inline float *key_run(const kv_pool *pool, int64_t block, int64_t head, int64_t row) {
    float *page = pool->data + block * pool->block_stride + head * pool->head_stride;
    return page + row / LANES * LANES * pool->dim;
}

static inline void store_kv(const kv_pool *pool, int64_t block, int64_t head, int64_t row,
                            const float *key, const float *value) {
    float *run = key_run(pool, block, head, row);
    int64_t lane = row % LANES, dim = pool->dim;
    for (int64_t d = 0; d < dim; d++) run[d * LANES + lane] = key[d];
    memcpy(run + pool->value_offset + lane * dim, value, (size_t)dim * sizeof(float));
}
