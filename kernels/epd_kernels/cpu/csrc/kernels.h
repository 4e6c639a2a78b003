// The operations' arguments, and the table of them that each instruction set fills.
//
// Strides count elements. Python has checked every shape and stride; the operations check the
// indices that they read from tensors.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "weights.h"

#define MAX_HEAD_DIM 512
#define MAX_KEY_DIM 256
#define MAX_TAPS 8
#define MAX_TOP 20

typedef enum { IDENTITY, SILU, GELU, GELU_TANH, QUICK_GELU, RELU, SIGMOID, TANH } activation;
typedef enum {
    OK, NO_MEMORY, BAD_SLOT, BAD_BLOCK, BAD_STARTS, BAD_CONTEXT, BAD_LAST_VISIBLE, BAD_TOKEN,
    BAD_COUNT_ROW, BAD_EXPERT, SHARED_TARGET
} status;

typedef struct {
    float *data;
    int64_t stride;
} matrix;

// [tokens, heads, dim]
typedef struct {
    float *data;
    int64_t token_stride, head_stride;
} head_rows;

static inline const float *head_row(head_rows x, int64_t token, int64_t head) {
    return x.data + token * x.token_stride + head * x.head_stride;
}

// Whether the parts, of at least `shortest` rows each, cover every row.
static inline bool starts_are_valid(const int32_t *starts, int64_t parts, int64_t rows) {
    for (int64_t i = 0; i < parts; i++) {
        if (starts[i + 1] < starts[i]) return false;
    }
    return starts[0] == 0 && starts[parts] == rows;
}

// A page holds one head of one block, in runs of 16 positions: K as [dim][16], V as [16][dim].
// A K page lies somewhere before each V page.
typedef struct {
    float *data;
    int64_t block_stride, head_stride, value_offset;
    int64_t blocks, heads, block_size, dim;
} kv_pool;

typedef struct {
    packed_weight weight;
    const float *bias;  // [outputs], or [2 * outputs] if gated; may be null
    int64_t activation, rows;
    matrix x, residual;  // the residual may be null
    float *out;
} linear_args;

// The weight's four arrays are in the order of its columns, and padded to whole groups.
typedef struct {
    const int8_t *values;
    const int32_t *column_sums;
    const float *scales, *bias;
    int64_t inputs, outputs, gated, activation, rows;
    matrix x, residual;  // the residual may be null
    uint8_t *bytes;      // a workspace, [rows, inputs rounded up to 64]
    float *row_scales;   // a workspace, [rows]
    float *out;
} integer_args;

typedef struct {
    const packed_weight *weights;  // [expert_count], of one shape
    int64_t expert_count, activation, rows, k;
    head_rows x;
    const int32_t *experts;  // [rows, k]
    int64_t experts_stride;
    float *out;
} grouped_args;

typedef struct {
    int64_t rows, expert_count;
    matrix logits;
    int64_t k, renormalise;
    int32_t *experts;
    float *weights;
} route_args;

typedef struct {
    int64_t rows, k, width;
    head_rows outputs;
    matrix weights, residual;  // the residual may be null
    float *out;
} combine_args;

typedef struct {
    int64_t activation, rows, heads, dim;
    head_rows x, factor;  // the factor may be null
    float *out;
} activate_args;

typedef struct {
    const float *weight, *bias;  // RMS norm has no bias, and does not subtract the mean
    int64_t width;
    float eps;
    int64_t rows;
    matrix x;
    float *out;
} norm_args;

typedef struct {
    int64_t tokens, heads;
    head_rows q, k, v;
    int64_t pairs;
    matrix cos, sin;
    kv_pool pool;
    const int32_t *slots;  // if null, only `q` is rotated, and of the pool only `dim` is read
    float *out;
} rope_args;

typedef struct {
    int64_t tokens, heads;
    head_rows q;
    kv_pool pool;
    int64_t sequences;
    const int32_t *starts, *context_lens, *tables;
    int64_t table_stride, table_width;
    int64_t window;               // 0 for none
    const int32_t *last_visible;  // may be null
    float scale;
    float *out;
} paged_args;

typedef struct {
    int64_t tokens, heads, dim;
    head_rows q, k, v;
    int64_t segments;
    const int32_t *starts;
    float scale;
    float *workspace;  // [heads, tokens / 16 + segments, 2, 16 * dim]
    float *out;
} varlen_args;

// A recurrent layer's pool of states, and where a batch reads and writes it.
typedef struct {
    float *data;
    int64_t slot_stride, slots;
    int64_t tokens, sequences;
    const int32_t *starts, *sources, *targets;
} state_batch;

typedef struct {
    state_batch states;
    int64_t channels, tap_count;
    matrix x, taps;
    float *out;
} conv_args;

typedef struct {
    state_batch states;
    int64_t key_heads, key_dim, heads, dim;
    head_rows q, k, v;
    matrix decay, strength;
    const float *rates, *decay_bias;
    float *workspace;  // [tokens * 2 * (key_heads * key_dim + heads)]
    float *out;
} delta_args;

typedef struct {
    int64_t rows, vocabulary;
    matrix logits;
    int64_t sequences;
    const int32_t *counts;  // [sequences, vocabulary]
    int64_t counts_stride;
    const int32_t *count_rows;
    const float *repetition;
    const double *frequency, *presence;
    float *out;
} penalise_args;

typedef struct {
    int64_t rows, vocabulary;
    matrix logits;
    const float *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    const uint64_t *noise_keys;
    int32_t *out;
} sample_args;

typedef struct {
    int64_t rows, vocabulary;
    matrix logits;
    const int32_t *tokens;
    int64_t top;
    float *chosen;
    int32_t *top_ids;
    float *top_logprobs;
} logprobs_args;

#define EACH_FLOAT_OPERATION(X)      \
    X(linear, linear_args)           \
    X(grouped_linear, grouped_args)  \
    X(route, route_args)             \
    X(combine, combine_args)         \
    X(activate, activate_args)       \
    X(norm, norm_args)               \
    X(rope_write_kv, rope_args)      \
    X(paged_attention, paged_args)   \
    X(varlen_attention, varlen_args) \
    X(causal_conv, conv_args)        \
    X(delta_rule, delta_args)        \
    X(penalise, penalise_args)       \
    X(sample, sample_args)           \
    X(logprobs, logprobs_args)

#define EACH_OPERATION(X) EACH_FLOAT_OPERATION(X) X(integer_linear, integer_args)

#define AS_POINTER(name, type) status (*name)(thread_pool *, const type *);

typedef struct {
    const char *name;
    EACH_OPERATION(AS_POINTER)
} kernel_table;

extern const kernel_table kernels_avx512, kernels_avx2, kernels_neon, kernels_portable;
extern const kernel_table kernels_avx512_vnni, kernels_avx_vnni, kernels_neon_dot;

// The vector sources are compiled once for each instruction set, which ISA names.
#ifdef ISA
#define JOIN_EXPANDED(name, isa) name##_##isa
#define JOIN(name, isa) JOIN_EXPANDED(name, isa)
#define PER_ISA(name) JOIN(name, ISA)

// A set that adds a dot product of bytes to ISA is named by DOT, and shares ISA's float operations.
#ifndef DOT
#define DOT ISA
#endif
#define PER_DOT(name) JOIN(name, DOT)

#define AS_DECLARATION(name, type) status PER_ISA(name)(thread_pool *, const type *);
EACH_FLOAT_OPERATION(AS_DECLARATION)
status PER_DOT(integer_linear)(thread_pool *, const integer_args *);
#endif
