// The operations' arguments, and the table of them that each instruction set fills.
//
// Strides count elements. Python has checked every shape and stride; the operations check the
// indices that they read from tensors.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "threads.h"

#define LANES 16
#define MAX_HEAD_DIM 256
#define MAX_TOP 20

// A packed weight is groups of four panels of 16 columns. A group is [inputs / 2][4][2][16], so
// that a decode step reads memory in one rising stream. In bf16 the last two axes are swapped: a
// 32-bit word holds two consecutive inputs, and a shift or a mask widens one of them. A gated
// weight alternates panels of the gate and of the value.
#define GROUP_PANELS 4
#define GROUP_COLUMNS (GROUP_PANELS * LANES)

typedef enum { F32, F16, BF16, I8 } weight_format;
typedef enum { IDENTITY, SILU, GELU, GELU_TANH, QUICK_GELU } activation;
typedef enum {
    OK, NO_MEMORY, BAD_SLOT, BAD_BLOCK, BAD_STARTS, BAD_CONTEXT, BAD_TOKEN, BAD_COUNT_ROW
} status;

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

typedef struct {
    float *data;
    int64_t stride;
} matrix;

// [tokens, heads, dim]
typedef struct {
    float *data;
    int64_t token_stride, head_stride;
} head_rows;

// A page holds one head of one block, in runs of 16 positions: K as [dim][16], V as [16][dim].
// A K page lies somewhere before each V page.
typedef struct {
    float *data;
    int64_t block_stride, head_stride, value_offset;
    int64_t blocks, heads, block_size, dim;
} kv_pool;

typedef struct {
    char *panels;
    int64_t format, inputs, outputs, gated;
} packed_weight;

static inline int64_t weight_groups(const packed_weight *w) {
    return ceil_div(w->outputs, w->gated ? GROUP_COLUMNS / 2 : GROUP_COLUMNS);
}

static inline int64_t value_bytes(int64_t format) {
    return format == F32 ? 4 : format == I8 ? 1 : 2;
}

// The bytes that two consecutive inputs take in a panel.
static inline int64_t pair_bytes(int64_t format) { return 2 * LANES * value_bytes(format); }

static inline int64_t group_bytes(const packed_weight *w) {
    return ceil_div(w->inputs, 2) * GROUP_PANELS * pair_bytes(w->format);
}

typedef struct {
    packed_weight weight;
    const float *scales, *bias;  // [outputs], or [2 * outputs] if gated; may be null
    int64_t activation, rows;
    matrix x, residual;  // the residual may be null
    float *out;
} linear_args;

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

typedef struct {
    const char *name;
    status (*linear)(thread_pool *, const linear_args *);
    status (*norm)(thread_pool *, const norm_args *);
    status (*rope_write_kv)(thread_pool *, const rope_args *);
    status (*paged_attention)(thread_pool *, const paged_args *);
    status (*varlen_attention)(thread_pool *, const varlen_args *);
    status (*penalise)(thread_pool *, const penalise_args *);
    status (*sample)(thread_pool *, const sample_args *);
    status (*logprobs)(thread_pool *, const logprobs_args *);
} kernel_table;

extern const kernel_table kernels_avx512, kernels_avx2, kernels_neon, kernels_portable;

// `source` is contiguous, and in the weight's own format or float32 that fits it.
void pack_weight(thread_pool *, const packed_weight *, const void *source, int64_t source_format);
bool fits_bf16(const uint32_t *float_bits, int64_t count);

// The vector sources are compiled once for each instruction set, which ISA names.
#ifdef ISA
#define JOIN_EXPANDED(name, isa) name##_##isa
#define JOIN(name, isa) JOIN_EXPANDED(name, isa)
#define PER_ISA(name) JOIN(name, ISA)

status PER_ISA(linear)(thread_pool *, const linear_args *);
status PER_ISA(norm)(thread_pool *, const norm_args *);
status PER_ISA(rope_write_kv)(thread_pool *, const rope_args *);
status PER_ISA(paged_attention)(thread_pool *, const paged_args *);
status PER_ISA(varlen_attention)(thread_pool *, const varlen_args *);
status PER_ISA(penalise)(thread_pool *, const penalise_args *);
status PER_ISA(sample)(thread_pool *, const sample_args *);
status PER_ISA(logprobs)(thread_pool *, const logprobs_args *);
#endif
