// The product of a block of rows with one group of a weight's columns.
#pragma once

#include "tile.h"

#define BLOCK_ROWS 192
#define LONG_SLICE 768       // the most inputs that are widened at once
#define ONE_PASS_AHEAD 4096  // bytes to prefetch ahead, where one tile takes a whole slice

// Whether a tile can widen weights in its registers. In portable code that would save no time, and
// double the time to compile.
#ifdef ISA_PORTABLE
#define TILES_WIDEN false
#else
#define TILES_WIDEN true
#endif

typedef struct {
    float sums[BLOCK_ROWS][GROUP_COLUMNS];  // the result
    float widened[LONG_SLICE / 2][GROUP_PANELS][2][LANES];
} product_scratch;

// Takes the sums of some rows, while the next rows' arithmetic hides its waits for memory.
typedef void finish_fn(const void *context, int64_t first_row, int64_t rows);

void PER_ISA(multiply_dense)(const packed_weight *, int64_t group, matrix x, int64_t rows,
                             product_scratch *, finish_fn *, const void *context);
void PER_ISA(multiply_spans)(const packed_weight *, int64_t group, matrix x, int64_t rows,
                             product_scratch *);
