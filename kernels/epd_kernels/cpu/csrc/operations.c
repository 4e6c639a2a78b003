// Each operation as a Python function, which runs it or adds it to a recording.
#include "binding.h"

// Below this many elements an operation takes microseconds, and getting the GIL back can take
// far longer.
#define HOLD_GIL_BELOW 32768

static PyObject *perform(runtime *r, const call *c, bool release_gil) {
    if (!r->pool) return report(append_call(&r->recorded, c));
    PyThreadState *thread = release_gil ? PyEval_SaveThread() : NULL;
    status result = run_call(r->kernels, r->pool, c);
    if (thread) PyEval_RestoreThread(thread);
    return report(result);
}

#define RETURN_RESULT_OF(operation, release_gil) \
    if (!finished(&in)) return NULL;             \
    return perform(r, &(call){.kind = CALL_##operation, .operation = a}, release_gil)

FUNCTION(linear) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    linear_args a;
    a.weight = next_weight(&in);
    a.bias = next_address(&in);
    a.activation = next_int(&in);
    a.rows = next_int(&in);
    a.x = next_matrix(&in);
    a.residual = next_matrix(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(linear, a.rows * a.weight.inputs * a.weight.outputs >= HOLD_GIL_BELOW);
}

FUNCTION(integer_linear) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    integer_args a;
    a.values = next_address(&in);
    a.column_sums = next_address(&in);
    a.scales = next_address(&in);
    a.bias = next_address(&in);
    a.inputs = next_int(&in);
    a.outputs = next_int(&in);
    a.gated = next_int(&in);
    a.activation = next_int(&in);
    a.rows = next_int(&in);
    a.x = next_matrix(&in);
    a.residual = next_matrix(&in);
    a.bytes = next_address(&in);
    a.row_scales = next_address(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(integer_linear, true);
}

FUNCTION(grouped_linear) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    grouped_args a;
    a.weights = next_address(&in);
    a.expert_count = next_int(&in);
    a.activation = next_int(&in);
    a.rows = next_int(&in);
    a.k = next_int(&in);
    a.x = next_head_rows(&in);
    a.experts = next_address(&in);
    a.experts_stride = next_int(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(grouped_linear, true);
}

FUNCTION(route) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    route_args a;
    a.rows = next_int(&in);
    a.expert_count = next_int(&in);
    a.logits = next_matrix(&in);
    a.k = next_int(&in);
    a.renormalise = next_int(&in);
    a.experts = next_address(&in);
    a.weights = next_address(&in);
    RETURN_RESULT_OF(route, a.rows * a.expert_count >= HOLD_GIL_BELOW);
}

FUNCTION(combine) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    combine_args a;
    a.rows = next_int(&in);
    a.k = next_int(&in);
    a.width = next_int(&in);
    a.outputs = next_head_rows(&in);
    a.weights = next_matrix(&in);
    a.residual = next_matrix(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(combine, a.rows * a.k * a.width >= HOLD_GIL_BELOW);
}

FUNCTION(activate) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    activate_args a;
    a.activation = next_int(&in);
    a.rows = next_int(&in);
    a.heads = next_int(&in);
    a.dim = next_int(&in);
    a.x = next_head_rows(&in);
    a.factor = next_head_rows(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(activate, a.rows * a.heads * a.dim >= HOLD_GIL_BELOW);
}

FUNCTION(norm) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    norm_args a;
    a.weight = next_address(&in);
    a.bias = next_address(&in);
    a.width = next_int(&in);
    a.eps = next_float(&in);
    a.rows = next_int(&in);
    a.x = next_matrix(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(norm, a.rows * a.width >= HOLD_GIL_BELOW);
}

FUNCTION(rope) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    rope_args a = {0};
    a.tokens = next_int(&in);
    a.heads = next_int(&in);
    a.pool.dim = next_int(&in);
    a.q = next_head_rows(&in);
    a.pairs = next_int(&in);
    a.cos = next_matrix(&in);
    a.sin = next_matrix(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(rope_write_kv, a.tokens * a.heads * a.pool.dim >= HOLD_GIL_BELOW);
}

FUNCTION(rope_write_kv) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    rope_args a;
    a.tokens = next_int(&in);
    a.heads = next_int(&in);
    a.q = next_head_rows(&in);
    a.k = next_head_rows(&in);
    a.v = next_head_rows(&in);
    a.pairs = next_int(&in);
    a.cos = next_matrix(&in);
    a.sin = next_matrix(&in);
    a.pool = next_kv_pool(&in);
    a.slots = next_address(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(rope_write_kv, a.tokens * a.heads * a.pool.dim >= HOLD_GIL_BELOW);
}

FUNCTION(paged_attention) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    paged_args a;
    a.tokens = next_int(&in);
    a.heads = next_int(&in);
    a.q = next_head_rows(&in);
    a.pool = next_kv_pool(&in);
    a.sequences = next_int(&in);
    a.starts = next_address(&in);
    a.context_lens = next_address(&in);
    a.tables = next_address(&in);
    a.table_stride = next_int(&in);
    a.table_width = next_int(&in);
    a.window = next_int(&in);
    a.last_visible = next_address(&in);
    a.scale = next_float(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(paged_attention, true);
}

FUNCTION(varlen_attention) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    varlen_args a;
    a.tokens = next_int(&in);
    a.heads = next_int(&in);
    a.dim = next_int(&in);
    a.q = next_head_rows(&in);
    a.k = next_head_rows(&in);
    a.v = next_head_rows(&in);
    a.segments = next_int(&in);
    a.starts = next_address(&in);
    a.scale = next_float(&in);
    a.workspace = next_address(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(varlen_attention, true);
}

FUNCTION(causal_conv) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    conv_args a;
    a.states = next_state_batch(&in);
    a.channels = next_int(&in);
    a.tap_count = next_int(&in);
    a.x = next_matrix(&in);
    a.taps = next_matrix(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(causal_conv, a.states.tokens * a.channels >= HOLD_GIL_BELOW);
}

FUNCTION(delta_rule) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    delta_args a;
    a.states = next_state_batch(&in);
    a.key_heads = next_int(&in);
    a.key_dim = next_int(&in);
    a.heads = next_int(&in);
    a.dim = next_int(&in);
    a.q = next_head_rows(&in);
    a.k = next_head_rows(&in);
    a.v = next_head_rows(&in);
    a.decay = next_matrix(&in);
    a.strength = next_matrix(&in);
    a.rates = next_address(&in);
    a.decay_bias = next_address(&in);
    a.workspace = next_address(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(delta_rule, true);
}

FUNCTION(penalise) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    penalise_args a;
    a.rows = next_int(&in);
    a.vocabulary = next_int(&in);
    a.logits = next_matrix(&in);
    a.sequences = next_int(&in);
    a.counts = next_address(&in);
    a.counts_stride = next_int(&in);
    a.count_rows = next_address(&in);
    a.repetition = next_address(&in);
    a.frequency = next_address(&in);
    a.presence = next_address(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(penalise, a.rows * a.vocabulary >= HOLD_GIL_BELOW);
}

FUNCTION(sample) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    sample_args a;
    a.rows = next_int(&in);
    a.vocabulary = next_int(&in);
    a.logits = next_matrix(&in);
    a.temperature = next_address(&in);
    a.top_k = next_address(&in);
    a.top_p = next_address(&in);
    a.min_p = next_address(&in);
    a.noise_keys = next_address(&in);
    a.out = next_address(&in);
    RETURN_RESULT_OF(sample, a.rows * a.vocabulary >= HOLD_GIL_BELOW);
}

FUNCTION(logprobs) {
    arguments in = {items, count, 0};
    runtime *r = next_runtime(&in);
    logprobs_args a;
    a.rows = next_int(&in);
    a.vocabulary = next_int(&in);
    a.logits = next_matrix(&in);
    a.tokens = next_address(&in);
    a.top = next_int(&in);
    a.chosen = next_address(&in);
    a.top_ids = next_address(&in);
    a.top_logprobs = next_address(&in);
    RETURN_RESULT_OF(logprobs, a.rows * a.vocabulary >= HOLD_GIL_BELOW);
}

#define AS_METHOD(name, type) METHOD(name),

PyMethodDef operations[] = {EACH_OPERATION(AS_METHOD) METHOD(rope), {0}};
