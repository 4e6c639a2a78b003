// An activation on its own, for where no linear layer comes just before it.
#include "vec_math.h"

#define TASK_ELEMENTS 32768

static int64_t task_heads(const activate_args *a) { return ceil_div(TASK_ELEMENTS, a->dim); }

// Heads are numbered through all the rows.
static void activate_task(const void *context, int64_t task, void *scratch) {
    const activate_args a = *(const activate_args *)context;
    const int64_t first = task * task_heads(&a);
    const int64_t end = min64(a.rows * a.heads, first + task_heads(&a));
    for (int64_t index = first; index < end; index++) {
        const int64_t row = index / a.heads, head = index % a.heads;
        const float *x = head_row(a.x, row, head);
        const float *factor = a.factor.data ? head_row(a.factor, row, head) : NULL;
        for (int64_t i = 0; i < a.dim; i += LANES) {
            vec y = vec_activate(vec_load_first(x + i, a.dim - i, 0), a.activation);
            if (factor) y = vec_mul(y, vec_load_first(factor + i, a.dim - i, 0));
            vec_store_first(a.out + index * a.dim + i, a.dim - i, y);
        }
    }
}

status PER_ISA(activate)(thread_pool *pool, const activate_args *a) {
    if (a->dim) pool_run(pool, activate_task, a, ceil_div(a->rows * a->heads, task_heads(a)), 0);
    return OK;
}
