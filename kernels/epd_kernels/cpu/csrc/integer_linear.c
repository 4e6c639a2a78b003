// A linear layer on a W8A8 weight, as ops.py defines it. One pass rotates each row of `x` and
// rounds it to bytes. A second multiplies them in integers, so that no order of summation matters.
//
// The weight is groups of 64 columns, each [width / 4][64][4]: a lane holds four consecutive inputs
// of one column. A gated weight alternates 16 columns of the gate and 16 of the value.
#include <float.h>

#include "dot_isa.h"
#include "tile.h"
#include "vec_math.h"

#define ROTATION_STAGES 6
#define ROTATION (1 << ROTATION_STAGES)  // inputs that are mixed with each other
#define ROTATION_PARTS (ROTATION / PART_LANES)
#define ROUNDING_ROWS 16  // in one task
#define PRODUCT_ROWS 96   // in one task. They stay in the second-level cache while groups pass
#define STEP_BYTES (4 * GROUP_COLUMNS)
#define DOT_PARTS (PART_LANES == 8 ? 2 : 4)  // registers of columns in a tile
#define LINE_BYTES 64

// The first and the second of each pair become their sum and their difference.
INLINE void butterflies(part *x, int distance) {
    static const uint32_t lanes[LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const upart second_signs = ((upart)vec_load(lanes).p[0] / (uint32_t)distance) << 31;
    UNROLL for (int i = 0; i < ROTATION_PARTS; i++) {
        const int other = i ^ distance / PART_LANES;
        if (distance < PART_LANES) {
            x[i] = part_swap(x[i], distance) + (part)((upart)x[i] ^ second_signs);
        } else if (i < other) {
            const part first = x[i], second = x[other];
            x[i] = first + second;
            x[other] = first - second;
        }
    }
}

// Returns the largest magnitude, or NaN unless all are finite.
static float rotate_row(const float *x, int64_t inputs, float *rotated) {
    const int64_t whole = inputs / ROTATION * ROTATION;
    float last[ROTATION] = {0};
    if (whole < inputs) memcpy(last, x + whole, (size_t)(inputs - whole) * sizeof(float));
    ipart largest = {0};  // compared as integers, NaN and infinity are the largest magnitudes
    for (int64_t k = 0; k < inputs; k += ROTATION) {
        const float *source = k < whole ? x + k : last;
        part run[ROTATION_PARTS];
        UNROLL for (int i = 0; i < ROTATION_PARTS; i++) run[i] = ((unaligned_part *)source)[i];
        UNROLL for (int stage = 0; stage < ROTATION_STAGES; stage++) butterflies(run, 1 << stage);
        UNROLL for (int i = 0; i < ROTATION_PARTS; i++) {
            ((unaligned_part *)(rotated + k))[i] = run[i];
            largest = part_max_ints(largest, (ipart)run[i] & 0x7fffffff);
        }
    }
    int32_t bits = 0;
    for (int i = 0; i < PART_LANES; i++) bits = largest[i] > bits ? largest[i] : bits;
    float magnitude;
    memcpy(&magnitude, &bits, sizeof bits);
    return magnitude <= FLT_MAX ? magnitude : NAN;
}

static void round_rows(const void *context, int64_t task, void *scratch) {
    const integer_args *a = context;
    const int64_t width = round_up(a->inputs, ROTATION);
    float *rotated = scratch;
    const int64_t first = task * ROUNDING_ROWS, end = min64(a->rows, first + ROUNDING_ROWS);
    for (int64_t row = first; row < end; row++) {
        const float largest = rotate_row(a->x.data + row * a->x.stride, a->inputs, rotated);
        const float ideal = largest * (1.f / 127), scale = ideal < FLT_MIN ? FLT_MIN : ideal;
        // Adding this rounds to an integer, and leaves it in the low bits.
        const vec inverse = vec_splat(1 / scale), rounder = vec_splat(0x1.8p23f + BYTE_OFFSET);
        uint8_t *bytes = a->bytes + row * width;
        for (int64_t k = 0; k < width; k += LANES) {
            const vec rounded = vec_add(vec_mul(vec_load(rotated + k), inverse), rounder);
            EACH_PART part_store_bytes(bytes + k + i * PART_LANES, (upart)rounded.p[i]);
        }
        a->row_scales[row] = scale;
    }
}

// The sums of DOT_ROWS rows with DOT_PARTS registers of a group's columns. Meanwhile it prefetches
// from `ahead`, `pace` bytes further at each step.
INLINE void dot_tile(const uint8_t *const *x, const int8_t *w, const int32_t *column_sums,
                     int64_t width, uintptr_t ahead, int64_t pace, float *sums) {
    upart tile[DOT_ROWS][DOT_PARTS];
    UNROLL for (int p = 0; p < DOT_PARTS; p++) {
        const upart offsets = (upart)((const unaligned_part *)column_sums)[p] * BYTE_OFFSET;
        UNROLL for (int r = 0; r < DOT_ROWS; r++) tile[r][p] = -offsets;
    }
    for (int64_t k = 0; k < width; k += 4, w += STEP_BYTES, ahead += (uintptr_t)pace) {
        __builtin_prefetch((const void *)ahead, 0, 2);
        upart columns[DOT_PARTS];
        UNROLL for (int p = 0; p < DOT_PARTS; p++) {
            columns[p] = (upart)((const unaligned_part *)w)[p];
        }
        UNROLL for (int r = 0; r < DOT_ROWS; r++) {
            uint32_t four;
            memcpy(&four, x[r] + k, sizeof four);
            UNROLL for (int p = 0; p < DOT_PARTS; p++) {
                tile[r][p] = part_dot(tile[r][p], (upart){0} + four, columns[p]);
            }
        }
    }
    UNROLL for (int r = 0; r < DOT_ROWS; r++) {
        UNROLL for (int p = 0; p < DOT_PARTS; p++) {
            const part sum = __builtin_convertvector((ipart)tile[r][p], part);
            ((unaligned_part *)(sums + r * GROUP_COLUMNS))[p] = sum;
        }
    }
}

static int64_t group_outputs(const integer_args *a) { return GROUP_COLUMNS / (a->gated ? 2 : 1); }

// Scales one row's sums of a group in place, and adds the bias.
INLINE void scale_sums(const integer_args *a, int64_t row, int64_t group, float *sums) {
    const vec row_scale = vec_splat(a->row_scales[row]);
    UNROLL for (int i = 0; i < GROUP_COLUMNS; i += LANES) {
        const int64_t column = group * GROUP_COLUMNS + i;
        const vec y = vec_mul(vec_mul(vec_load(sums + i), row_scale), vec_load(a->scales + column));
        vec_store(sums + i, vec_add(y, vec_load(a->bias + column)));
    }
}

static void finish_rows(const integer_args *args, int64_t first_row, int64_t rows, int64_t group,
                        float (*sums)[GROUP_COLUMNS]) {
    const integer_args a = *args;
    const int64_t first = group * group_outputs(&a), panels = a.gated ? 2 : 1;
    const int64_t end = min64(a.outputs, first + group_outputs(&a));
    for (int64_t row = first_row; row < first_row + rows; row++) {
        float *sum = sums[row - first_row];
        scale_sums(&a, row, group, sum);
        for (int64_t column = first; column < end; column += LANES, sum += panels * LANES) {
            vec y = vec_activate(vec_load(sum), a.activation);
            if (a.gated) y = vec_mul(y, vec_load(sum + LANES));
            if (a.residual.data) {
                const float *residual = a.residual.data + row * a.residual.stride + column;
                y = vec_add(y, vec_load_first(residual, end - column, 0));
            }
            vec_store_first(a.out + row * a.outputs + column, end - column, y);
        }
    }
}

// Rows lie too far apart for the processor to foresee them.
INLINE void prefetch_results(const integer_args *a, int64_t row, int64_t group) {
    const int64_t first = group * group_outputs(a);
    for (int64_t i = 0; i < group_outputs(a); i += LINE_BYTES / sizeof(float)) {
        prefetch((uintptr_t)a->out + (uintptr_t)(row * a->outputs + first + i) * sizeof(float));
        if (!a->residual.data) continue;
        const int64_t place = row * a->residual.stride + first + i;
        prefetch((uintptr_t)a->residual.data + (uintptr_t)place * sizeof(float));
    }
}

static void multiply_block(const void *context, int64_t task, void *scratch) {
    const integer_args *a = context;
    const int64_t width = round_up(a->inputs, ROTATION), bytes = width * GROUP_COLUMNS;
    const int64_t groups = ceil_div(a->outputs, group_outputs(a)), group = task % groups;
    const int64_t first = task / groups * PRODUCT_ROWS, end = min64(a->rows, first + PRODUCT_ROWS);
    // The thread's next task is likely to be the next group, so each tile fetches a share of that.
    const int64_t passes = GROUP_COLUMNS / (DOT_PARTS * PART_LANES);
    const int64_t pace = ceil_div(STEP_BYTES, passes * ceil_div(end - first, DOT_ROWS));
    uintptr_t ahead = (uintptr_t)(a->values + (group + 1) % groups * bytes);
    for (int64_t row = first; row < end; row += DOT_ROWS) {
        float sums[DOT_ROWS][GROUP_COLUMNS] __attribute__((aligned(LINE_BYTES)));
        const uint8_t *x[DOT_ROWS];
        for (int r = 0; r < DOT_ROWS; r++) {
            const int64_t present = min64(row + r, end - 1);  // a short tile repeats its last row
            x[r] = a->bytes + present * width;
            prefetch_results(a, present, group);
        }
        for (int i = 0; i < GROUP_COLUMNS; i += DOT_PARTS * PART_LANES) {
            dot_tile(x, a->values + group * bytes + 4 * i,
                     a->column_sums + group * GROUP_COLUMNS + i, width, ahead, pace, sums[0] + i);
            ahead += (uintptr_t)(pace * width / 4);
        }
        finish_rows(a, row, min64(DOT_ROWS, end - row), group, sums);
    }
}

status PER_DOT(integer_linear)(thread_pool *pool, const integer_args *a) {
    const size_t row_bytes = (size_t)round_up(a->inputs, ROTATION) * sizeof(float);
    const int64_t batches = ceil_div(a->rows, ROUNDING_ROWS);
    if (!pool_run(pool, round_rows, a, batches, row_bytes)) return NO_MEMORY;
    const int64_t tasks = ceil_div(a->rows, PRODUCT_ROWS) * ceil_div(a->outputs, group_outputs(a));
    return pool_run(pool, multiply_block, a, tasks, 0) ? OK : NO_MEMORY;
}
