// The short causal convolution of a recurrent layer. An output is one chain from its oldest input.
#include "states.h"
#include "vec_math.h"

#define TASK_CHANNELS 1024

static void conv_task(const void *context, int64_t task, void *scratch) {
    static const float zeros[TASK_CHANNELS];
    const conv_args a = *(const conv_args *)context;
    const state_batch *states = &a.states;
    const int64_t strips = ceil_div(a.channels, TASK_CHANNELS), kept = a.tap_count - 1;
    const int64_t sequence = task / strips, first = task % strips * TASK_CHANNELS;
    const int64_t width = min64(TASK_CHANNELS, a.channels - first);
    const float *source = state_at(states, states->sources[sequence], first);
    const float *taps = a.taps.data + first;
    const float *inputs[MAX_TAPS];  // the oldest first
    for (int64_t i = 0; i < kept; i++) inputs[i] = source ? source + i * a.channels : zeros;
    for (int64_t token = states->starts[sequence]; token < states->starts[sequence + 1]; token++) {
        inputs[kept] = a.x.data + token * a.x.stride + first;
        for (int64_t column = 0; column < width; column += LANES) {
            const int64_t count = width - column;
            vec sum = vec_splat(0);
            for (int64_t i = 0; i < a.tap_count; i++) {
                vec tap = vec_load_first(taps + i * a.taps.stride + column, count, 0);
                sum = vec_fma(vec_load_first(inputs[i] + column, count, 0), tap, sum);
            }
            vec_store_first(a.out + token * a.channels + first + column, count, vec_silu(sum));
        }
        float *target = state_at(states, states->targets[token], first);
        for (int64_t i = 0; i < kept; i++) {
            inputs[i] = inputs[i + 1];
            if (target) memcpy(target + i * a.channels, inputs[i], (size_t)width * sizeof(float));
        }
    }
}

status PER_ISA(causal_conv)(thread_pool *pool, const conv_args *a) {
    status result = check_states(&a->states);
    if (result != OK) return result;
    pool_run(pool, conv_task, a, a->states.sequences * ceil_div(a->channels, TASK_CHANNELS), 0);
    return OK;
}
