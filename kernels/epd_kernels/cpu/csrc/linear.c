// x @ weight.T, with bias, activation, gating and residual applied while the sums are in cache.
//
// A task is one group of columns for a block of rows. It walks the inputs in slices, and while it
// multiplies one slice it prefetches the next, so that memory and arithmetic overlap.
#include "tile.h"
#include "vec_math.h"

#define BLOCK_ROWS 192
#define MEMORY_BOUND_ROWS 16  // up to here short slices win, which prefetch close ahead
#define SHORT_SLICE 96
#define LONG_SLICE 768
#define ONE_PASS_AHEAD 4096  // bytes to prefetch ahead, where one tile takes a whole slice
#define WIDEN_FROM_ROWS 128  // with this many, a slice is widened to float32 once for all tiles

typedef struct {
    const linear_args *args;
    int64_t groups, block_rows;
} linear_job;

typedef struct {
    float sums[BLOCK_ROWS][GROUP_COLUMNS];
    float widened[LONG_SLICE / 2][GROUP_PANELS][2][LANES];
} linear_scratch;

// Some inputs of a group's panels.
typedef struct {
    const char *data;
    int64_t format, inputs;
    bool resume;  // earlier slices have left their sums
    // The next address to prefetch, which moves by `ahead_step` for each pair that is read.
    uintptr_t ahead;
    int64_t ahead_step;
} slice;

// `pair` points at two consecutive inputs of a panel.
INLINE vec load_input(const char *pair, int64_t format, int second) {
    if (format == F32) return vec_load((const float *)pair + second * LANES);
    if (format == F16) return vec_load_f16((const uint16_t *)pair + second * LANES);
    if (format == I8) return vec_load_i8((const int8_t *)pair + second * LANES);
    return second ? vec_bits_and(vec_load(pair), 0xffff0000) : vec_bits_left(vec_load(pair), 16);
}

INLINE void multiply_tile(int rows, int format, slice *s, int panel, matrix x, float *sums) {
    const int vecs = tile_vecs(rows);
    const int64_t stride = pair_bytes(format), ahead_step = s->ahead_step;
    const char *pair = s->data + panel * stride;
    uintptr_t ahead = s->ahead;
    const bool read_once = rows == 1 && can_prefetch_once();
    const float *a = x.data;
    tile t;
    vec b[TILE_VECS];
    tile_begin(&t, rows, vecs, sums, GROUP_COLUMNS, s->resume);
    for (const float *end = a + (s->inputs & ~1); a < end; a += 2) {
        EACH_VEC {
            if (read_once) prefetch_once(ahead + v * ahead_step);
            else prefetch(ahead + v * ahead_step);
        }
        EACH_VEC b[v] = load_input(pair + v * stride, format, 0);
        tile_step(&t, rows, vecs, a, x.stride, b);
        // Makes the compiler load the pair again: holding it would push sums out of registers.
        __asm__("" : "+r"(pair));
        EACH_VEC b[v] = load_input(pair + v * stride, format, 1);
        tile_step(&t, rows, vecs, a + 1, x.stride, b);
        pair += GROUP_PANELS * stride;
        ahead += vecs * ahead_step;
    }
    s->ahead = ahead;
    if (s->inputs & 1) {
        EACH_VEC b[v] = load_input(pair + v * stride, format, 0);
        tile_step(&t, rows, vecs, a, x.stride, b);
    }
    tile_store(&t, rows, vecs, sums, GROUP_COLUMNS);
}

INLINE void multiply_tiles(int rows, slice *s, matrix x, float *sums) {
    for (int panel = 0; panel < GROUP_PANELS; panel += tile_vecs(rows)) {
        float *c = sums + panel * LANES;
        if (s->format == BF16) multiply_tile(rows, BF16, s, panel, x, c);
        else if (s->format == F16) multiply_tile(rows, F16, s, panel, x, c);
        else if (s->format == I8) multiply_tile(rows, I8, s, panel, x, c);
        else multiply_tile(rows, F32, s, panel, x, c);
    }
}

static __attribute__((noinline)) void multiply_rows(int rows, slice *s, matrix x, float *sums) {
    WITH_CONSTANT_ROWS(rows, multiply_tiles(ROWS, s, x, sums));
}

static void widen(slice *s, linear_scratch *scratch) {
    const char *pair = s->data;
    for (int64_t k = 0; k < s->inputs; k += 2) {
        for (int panel = 0; panel < GROUP_PANELS; panel++, pair += pair_bytes(s->format)) {
            vec_store(scratch->widened[k / 2][panel][0], load_input(pair, s->format, 0));
            vec_store(scratch->widened[k / 2][panel][1], load_input(pair, s->format, 1));
        }
    }
    s->data = (const char *)scratch->widened;
    s->format = F32;
}

static void multiply(const packed_weight *w, int64_t group, matrix x, int64_t rows,
                     linear_scratch *scratch) {
    const int64_t tiles = ceil_div(rows, TILE_ROWS), bytes = pair_bytes(w->format);
    const bool one_pass = tiles == 1 && tile_vecs((int)rows) == GROUP_PANELS;
    const int64_t step = !one_pass && rows <= MEMORY_BOUND_ROWS ? SHORT_SLICE : LONG_SLICE;
    const char *data = w->panels + group * group_bytes(w);
    for (int64_t k = 0; k < w->inputs; k += step) {
        const int64_t inputs = min64(step, w->inputs - k);
        const int64_t slice_bytes = ceil_div(inputs, 2) * GROUP_PANELS * bytes;
        slice s = {
            .data = data,
            .format = w->format,
            .inputs = inputs,
            .resume = k > 0,
            .ahead = (uintptr_t)data + (one_pass ? ONE_PASS_AHEAD : slice_bytes),
            .ahead_step = ceil_div(bytes, tiles),
        };
        data += slice_bytes;
        if (rows >= WIDEN_FROM_ROWS && w->format != F32) widen(&s, scratch);
        for (int64_t row = 0, height; row < rows; row += height) {
            height = tile_rows(rows - row);
            matrix a = {x.data + row * x.stride + k, x.stride};
            multiply_rows((int)height, &s, a, scratch->sums[row]);
        }
    }
}

INLINE vec activate(vec x, int64_t kind) {
    switch (kind) {
        case SILU: return vec_silu(x);
        case GELU: return vec_gelu(x);
        case GELU_TANH: return vec_gelu_tanh(x);
        case QUICK_GELU: return vec_quick_gelu(x);
        default: return x;
    }
}

// The sums of `count` of the weight's rows from `first`, with their scales and bias.
INLINE vec affine(const linear_args *a, const float *sums, int64_t first, int64_t count) {
    vec y = vec_load(sums);
    if (a->scales) y = vec_mul(y, vec_load_first(a->scales + first, count, 0));
    return a->bias ? vec_add(y, vec_load_first(a->bias + first, count, 0)) : y;
}

static void finish(const linear_args *args, int64_t group, int64_t first_row, int64_t rows,
                   const linear_scratch *scratch) {
    const linear_args a = *args;
    const int64_t outputs = a.weight.outputs, span = a.weight.gated ? 2 : 1;
    const int64_t first = group * GROUP_COLUMNS / span;
    const int64_t end = min64(outputs, first + GROUP_COLUMNS / span);
    for (int64_t row = first_row; row < first_row + rows; row++) {
        const float *sums = scratch->sums[row - first_row];
        for (int64_t column = first; column < end; column += LANES, sums += span * LANES) {
            int64_t count = end - column;
            vec y = activate(affine(&a, sums, column, count), a.activation);
            if (a.weight.gated) y = vec_mul(y, affine(&a, sums + LANES, outputs + column, count));
            if (a.residual.data) {
                const float *residual = a.residual.data + row * a.residual.stride + column;
                y = vec_add(y, vec_load_first(residual, count, 0));
            }
            vec_store_first(a.out + row * outputs + column, count, y);
        }
    }
}

static void linear_task(const void *context, int64_t task, void *scratch) {
    const linear_job *job = context;
    const linear_args *a = job->args;
    int64_t group = task % job->groups, row = task / job->groups * job->block_rows;
    int64_t rows = min64(job->block_rows, a->rows - row);
    matrix x = {a->x.data + row * a->x.stride, a->x.stride};
    multiply(&a->weight, group, x, rows, scratch);
    finish(a, group, row, rows, scratch);
}

status PER_ISA(linear)(thread_pool *pool, const linear_args *a) {
    if (a->rows == 0) return OK;
    int64_t block_rows = round_up(ceil_div(a->rows, ceil_div(a->rows, BLOCK_ROWS)), TILE_ROWS);
    linear_job job = {a, weight_groups(&a->weight), block_rows};
    int64_t tasks = job.groups * ceil_div(a->rows, block_rows);
    return pool_run(pool, linear_task, &job, tasks, sizeof(linear_scratch)) ? OK : NO_MEMORY;
}
