// The layout of a packed weight.
//
// It is groups of four panels of 16 columns. A group is [inputs / 2][4][2][16], so that a decode
// step reads memory in one rising stream. A gated weight alternates panels of the gate and of the
// value. In bf16 and fp8 the last two axes are swapped: a column's word holds two consecutive
// inputs, and one or two integer operations single out either. In 4 bits a word holds eight.
//
// In fp8 and 4 bits, a group is cut into spans of 32, 64 or 128 inputs, over which no column's
// scale changes. A span starts with its 64 float32 scales and, in 4 bits, its 64 zeros.
#pragma once

#include "sizes.h"
#include "threads.h"

#define GROUP_PANELS 4
#define GROUP_COLUMNS (GROUP_PANELS * LANES)

// An fp8 value is widened as the float16 with the same digits, which is this many times smaller.
#define FP8_FACTOR 256

typedef enum { F32, F16, BF16, I8, FP8, I4 } weight_format;

typedef struct {
    char *panels;
    int64_t format, inputs, outputs, gated;
    int64_t span;         // in fp8 and 4 bits
    const float *scales;  // in int8: [outputs], or [2 * outputs] if gated
} packed_weight;

_Static_assert(sizeof(packed_weight) == 7 * sizeof(int64_t), "Python lists experts as int64 rows");

static inline int64_t weight_groups(const packed_weight *w) {
    return ceil_div(w->outputs, w->gated ? GROUP_COLUMNS / 2 : GROUP_COLUMNS);
}

static inline bool has_spans(int64_t format) { return format == FP8 || format == I4; }

static inline int64_t value_bits(int64_t format) {
    return format == F32 ? 32 : format == I4 ? 4 : format == I8 || format == FP8 ? 8 : 16;
}

// The bytes that two consecutive inputs take in a panel.
static inline int64_t pair_bytes(int64_t format) { return 2 * LANES * value_bits(format) / 8; }

static inline int64_t header_bytes(int64_t format) {
    return GROUP_COLUMNS * (format == FP8 ? 4 : format == I4 ? 5 : 0);
}

// The bytes of a span, or of as many inputs in a format that has none.
static inline int64_t span_bytes(int64_t format, int64_t inputs) {
    return header_bytes(format) + ceil_div(inputs, 2) * GROUP_PANELS * pair_bytes(format);
}

static inline int64_t group_bytes(const packed_weight *w) {
    int64_t later_spans = has_spans(w->format) ? (w->inputs - 1) / w->span : 0;
    return span_bytes(w->format, w->inputs) + later_spans * header_bytes(w->format);
}

// A weight as ops.py describes it, with contiguous parts.
typedef struct {
    const char *values;
    int64_t format;  // the packed weight's, or float32 that fits it
    // For a format with spans. Each `group_size` inputs of an output share a scale and a zero.
    const float *scales;
    const uint8_t *zeros;
    int64_t group_size;
} stored_weight;

void pack_weight(thread_pool *, const packed_weight *, const stored_weight *);
bool fits_bf16(const uint32_t *float_bits, int64_t count);
