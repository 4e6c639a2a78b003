// The product with a weight in float32, 16 bits or int8: one chain over all the inputs.
//
// It walks the inputs in slices, and while it multiplies one slice it prefetches the next, so
// that memory and arithmetic overlap.
#include "product.h"

#define MEMORY_BOUND_ROWS 16  // up to here short slices win, which prefetch close ahead
#define SHORT_SLICE 96
#define WIDEN_FROM_ROWS 128  // with this many, a slice is widened to float32 once for all tiles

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
    const bool read_once = rows == 1 && is_amd();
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
        // Likewise it would keep a second set of the rows' offsets.
        __asm__("" : "+r"(pair), "+r"(a));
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
        if (!TILES_WIDEN) multiply_tile(rows, F32, s, panel, x, c);
        else if (s->format == BF16) multiply_tile(rows, BF16, s, panel, x, c);
        else if (s->format == F16) multiply_tile(rows, F16, s, panel, x, c);
        else if (s->format == I8) multiply_tile(rows, I8, s, panel, x, c);
        else multiply_tile(rows, F32, s, panel, x, c);
    }
}

static __attribute__((noinline)) void multiply_rows(int rows, slice *s, matrix x, float *sums) {
    WITH_CONSTANT_ROWS(rows, multiply_tiles(ROWS, s, x, sums));
}

static void widen(slice *s, product_scratch *scratch) {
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

void PER_ISA(multiply_dense)(const packed_weight *w, int64_t group, matrix x, int64_t rows,
                             product_scratch *scratch, finish_fn *finish, const void *context) {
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
        if ((!TILES_WIDEN || rows >= WIDEN_FROM_ROWS) && w->format != F32) widen(&s, scratch);
        for (int64_t row = 0, height; row < rows; row += height) {
            height = tile_rows(rows - row);
            matrix a = {x.data + row * x.stride + k, x.stride};
            multiply_rows((int)height, &s, a, scratch->sums[row]);
            if (k + inputs == w->inputs) finish(context, row, height);
        }
    }
}
