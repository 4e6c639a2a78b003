// Chooses each row's experts, and sums their outputs.
#include "logits.h"

#define TASK_ROWS 16

static void sort_ascending(int32_t *ids, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        const int32_t id = ids[i];
        int64_t j = i;
        for (; j > 0 && ids[j - 1] > id; j--) ids[j] = ids[j - 1];
        ids[j] = id;
    }
}

static void route_row(const route_args *a, int64_t row) {
    const float *logits = a->logits.data + row * a->logits.stride;
    int32_t *experts = a->experts + row * a->k;
    float *weights = a->weights + row * a->k;  // holds the chosen logits at first
    find_top(logits, a->expert_count, a->k, weights, experts);
    const float largest = weights[0];
    sort_ascending(experts, a->k);
    for (int64_t i = 0; i < a->k; i++) weights[i] = logits[experts[i]];
    const double total = a->renormalise ? total_mass(weights, a->k, largest, 1, NULL)
                                        : total_mass(logits, a->expert_count, largest, 1, NULL);
    for (int64_t i = 0; i < a->k; i += LANES) {
        vec mass = vec_exp(vec_sub(load_logits(weights, i, a->k), vec_splat(largest)));
        vec_store_first(weights + i, a->k - i, vec_div(mass, vec_splat((float)total)));
    }
}

static void route_task(const void *context, int64_t task, void *scratch) {
    const route_args *a = context;
    for (int64_t row = task * TASK_ROWS; row < min64(a->rows, (task + 1) * TASK_ROWS); row++) {
        route_row(a, row);
    }
}

status PER_ISA(route)(thread_pool *pool, const route_args *a) {
    pool_run(pool, route_task, a, ceil_div(a->rows, TASK_ROWS), 0);
    return OK;
}

static void combine_row(const combine_args *a, int64_t row) {
    const float *weights = a->weights.data + row * a->weights.stride;
    for (int64_t column = 0; column < a->width; column += LANES) {
        const int64_t count = a->width - column;
        vec sum = vec_splat(0);
        for (int64_t i = 0; i < a->k; i++) {
            vec output = vec_load_first(head_row(a->outputs, row, i) + column, count, 0);
            sum = vec_fma(output, vec_splat(weights[i]), sum);
        }
        if (a->residual.data) {
            const float *residual = a->residual.data + row * a->residual.stride + column;
            sum = vec_add(sum, vec_load_first(residual, count, 0));
        }
        vec_store_first(a->out + row * a->width + column, count, sum);
    }
}

static void combine_task(const void *context, int64_t task, void *scratch) {
    const combine_args a = *(const combine_args *)context;
    for (int64_t row = task * TASK_ROWS; row < min64(a.rows, (task + 1) * TASK_ROWS); row++) {
        combine_row(&a, row);
    }
}

status PER_ISA(combine)(thread_pool *pool, const combine_args *a) {
    pool_run(pool, combine_task, a, ceil_div(a->rows, TASK_ROWS), 0);
    return OK;
}
