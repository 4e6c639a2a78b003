// Log-softmax at one token and at the largest few.
#include "logits.h"

// Places a token among the `filled` best so far, after its equals.
static void insert(float *best, int32_t *ids, int64_t filled, float logit, int64_t token) {
    int64_t i = filled;
    for (; i > 0 && logit > best[i - 1]; i--) {
        best[i] = best[i - 1];
        ids[i] = ids[i - 1];
    }
    best[i] = logit;
    ids[i] = (int32_t)token;
}

static void find_top(const float *logits, int64_t count, int64_t top, int32_t *ids) {
    float best[MAX_TOP];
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

static void logprobs_task(const void *context, int64_t row, void *scratch) {
    const logprobs_args *a = context;
    const float *logits = a->logits.data + row * a->logits.stride;
    float largest = largest_logit(logits, a->vocabulary);
    float total = (float)total_mass(logits, a->vocabulary, largest, 1, NULL);
    float log_total = isnan(total) ? NAN : scalar_log(total);
    a->chosen[row] = logits[a->tokens[row]] - largest - log_total;
    if (a->top == 0) return;
    int32_t *ids = a->top_ids + row * a->top;
    find_top(logits, a->vocabulary, a->top, ids);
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
