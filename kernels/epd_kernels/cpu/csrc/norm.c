// RMS norm and layer norm. Element i is summed in lane i % 16, and the lanes in a fixed tree.
#include "vec.h"

#define TASK_ROWS 32

static float row_mean(const float *x, int64_t width) {
    vec sum = vec_splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        sum = vec_add(sum, vec_load_first(x + i, width - i, 0));
    }
    return vec_sum(sum) / (float)width;
}

static void normalise_row(const norm_args *a, const float *x, float *out) {
    const int64_t width = a->width;
    const float mean = a->bias ? row_mean(x, width) : 0;
    vec squares = vec_splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec centred = vec_sub(vec_load_first(x + i, width - i, mean), vec_splat(mean));
        squares = vec_fma(centred, centred, squares);
    }
    const float scale = 1 / sqrtf(vec_sum(squares) / (float)width + a->eps);
    for (int64_t i = 0; i < width; i += LANES) {
        int64_t count = width - i;
        vec y = vec_scale(vec_sub(vec_load_first(x + i, count, 0), vec_splat(mean)), scale);
        y = vec_mul(y, vec_load_first(a->weight + i, count, 0));
        if (a->bias) y = vec_add(y, vec_load_first(a->bias + i, count, 0));
        vec_store_first(out + i, count, y);
    }
}

static void norm_task(const void *context, int64_t task, void *scratch) {
    const norm_args *a = context;
    for (int64_t row = task * TASK_ROWS; row < min64(a->rows, (task + 1) * TASK_ROWS); row++) {
        normalise_row(a, a->x.data + row * a->x.stride, a->out + row * a->width);
    }
}

status PER_ISA(norm)(thread_pool *pool, const norm_args *a) {
    pool_run(pool, norm_task, a, ceil_div(a->rows, TASK_ROWS), 0);
    return OK;
}
