// Log-softmax at one token and at the largest few.
#include "logits.h"

static void logprobs_task(const void *context, int64_t row, void *scratch) {
    const logprobs_args *a = context;
    const float *logits = a->logits.data + row * a->logits.stride;
    float largest = largest_logit(logits, a->vocabulary);
    float total = (float)total_mass(logits, a->vocabulary, largest, 1, NULL);
    float log_total = isnan(total) ? NAN : scalar_log(total);
    a->chosen[row] = logits[a->tokens[row]] - largest - log_total;
    if (a->top == 0) return;
    int32_t *ids = a->top_ids + row * a->top;
    float best[MAX_TOP];
    find_top(logits, a->vocabulary, a->top, best, ids);
    for (int64_t i = 0; i < a->top; i++) {
        a->top_logprobs[row * a->top + i] = logits[ids[i]] - largest - log_total;
    }
}

status PER_ISA(logprobs)(thread_pool *pool, const logprobs_args *a) {
    for (int64_t row = 0; row < a->rows; row++) {
        if (a->tokens[row] < 0 || a->tokens[row] >= a->vocabulary) return BAD_TOKEN;
    }
    pool_run(pool, logprobs_task, a, a->rows, 0);
    return OK;
}
