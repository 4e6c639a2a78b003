// Repetition, frequency and presence penalties. Every token costs the same, seen or not.
#include "vec.h"

static vec offsets_of(const int32_t *counts, double frequency, double presence) {
    float offsets[LANES];
    for (int i = 0; i < LANES; i++) {
        int32_t generated = counts[i] >> 1;
        int32_t present = generated > 0;
        offsets[i] = (float)(generated * frequency + present * presence);
    }
    return vec_load(offsets);
}

static void penalise_task(const void *context, int64_t row, void *scratch) {
    const penalise_args *a = context;
    const float *logits = a->logits.data + row * a->logits.stride;
    float *out = a->out + row * a->vocabulary;
    if (a->count_rows[row] < 0) {
        memcpy(out, logits, (size_t)a->vocabulary * sizeof *out);
        return;
    }
    const int32_t *counts = a->counts + a->count_rows[row] * a->counts_stride;
    const vec zero = vec_splat(0), repetition = vec_splat(a->repetition[row]);
    const double frequency = a->frequency[row], presence = a->presence[row];
    for (int64_t i = 0; i < a->vocabulary; i += LANES) {
        const int64_t rest = a->vocabulary - i;
        int32_t last[LANES] = {0};
        const int32_t *lanes = counts + i;
        if (rest < LANES) lanes = memcpy(last, lanes, (size_t)rest * sizeof *last);
        vec x = vec_load_first(logits + i, rest, 0);
        vec y = vec_select(vec_lt(zero, x), vec_div(x, repetition), vec_mul(x, repetition));
        y = vec_sub(y, offsets_of(lanes, frequency, presence));
        vmask seen = vec_lt(zero, vec_from_int(vec_load(lanes)));
        vec_store_first(out + i, rest, vec_select(seen, y, x));
    }
}

status PER_ISA(penalise)(thread_pool *pool, const penalise_args *a) {
    for (int64_t row = 0; row < a->rows; row++) {
        if (a->count_rows[row] >= a->sequences) return BAD_COUNT_ROW;
    }
    pool_run(pool, penalise_task, a, a->rows, 0);
    return OK;
}
