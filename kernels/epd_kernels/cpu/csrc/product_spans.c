// The product with a weight in fp8 or 4 bits.
//
// Values are widened exactly and without their scale. Each span is one chain from zero, and one
// more fused multiply-add scales it and adds it to the spans before.
#include "product.h"

#define NIBBLE_PLACES 4  // in the low half of a word

typedef struct {
    const char *values;
    const float *scales;
    int64_t format, inputs;
    vec offsets[NIBBLE_PLACES][GROUP_PANELS];  // in 4 bits: each column's zero plus `unit_bits`
    // The next address to prefetch, which moves by `ahead_step` for each pair that is read.
    uintptr_t ahead;
    int64_t ahead_step;
} span;

// The power of two in whose mantissa the nibble at `place` counts ones.
INLINE uint32_t unit_bits(int place) { return (127u + 23 - 4 * place) << 23; }

INLINE int word_inputs(int format) { return format == I4 ? 8 : 2; }
INLINE int64_t word_bytes(int format) { return pair_bytes(format) * word_inputs(format) / 2; }

// A nibble is not shifted or converted. It is given the exponent that makes it an integer where it
// lies, and one subtraction takes away both that power of two and the zero.
INLINE vec load_nibble(const span *s, const char *words, int panel, int input) {
    const int place = input % NIBBLE_PLACES;
    vec x = vec_load(words);
    if (input >= NIBBLE_PLACES) x = vec_bits_right(x, 16);
    x = vec_bits_or(x, 0x7f800000);
    x = vec_bits_and(x, unit_bits(place) | 15u << 4 * place);
    return vec_sub(x, s->offsets[place][panel]);
}

// `words` points at the first panel's.
INLINE vec load_input(int format, const span *s, const char *words, int panel, int input) {
    words += panel * word_bytes(format);
    if (format == I4) return load_nibble(s, words, panel, input);
    if (format == FP8) return vec_load_fp8(words, input);
    return vec_load((const float *)words + input * LANES);
}

INLINE void multiply_tile(int rows, int vecs, int format, span *s, int panel, matrix x,
                          float *sums) {
    const int depth = word_inputs(format);
    const int64_t ahead_step = s->ahead_step * depth / 2 * vecs;
    const char *words = s->values;
    uintptr_t ahead = s->ahead;
    const float *a = x.data;
    tile t;
    vec b[TILE_VECS];
    tile_begin(&t, rows, vecs, NULL, 0, false);
    for (const float *end = a + (s->inputs & -depth); a < end; a += depth) {
        UNROLL for (int i = 0; i < (format == F32 ? 1 : ceil_div(vecs * word_bytes(format), 64)); i++) prefetch(ahead + 64 * i);
        UNROLL for (int i = 0; i < depth; i++) {
            EACH_VEC b[v] = load_input(format, s, words, panel + v, i);
            tile_step(&t, rows, vecs, a + i, x.stride, b);
        }
        words += GROUP_PANELS * word_bytes(format);
        ahead += ahead_step;
    }
    s->ahead = ahead;
    if (format != I4 && s->inputs & 1) {
        EACH_VEC b[v] = load_input(format, s, words, panel + v, 0);
        tile_step(&t, rows, vecs, a, x.stride, b);
    }
    EACH_VEC {
        const vec scale = vec_load(s->scales + (panel + v) * LANES);
        EACH_ROW {
            float *sum = sums + r * GROUP_COLUMNS + (panel + v) * LANES;
            vec_store(sum, vec_fma(t.sum[r][v], scale, vec_load(sum)));
        }
    }
}

INLINE void multiply_tiles(int rows, int format, span *s, matrix x, float *sums) {
    const int vecs = format == I4 && PARTS > 1 && rows == 1 ? 2 : tile_vecs(rows);
    for (int panel = 0; panel < GROUP_PANELS; panel += vecs) {
        multiply_tile(rows, vecs, format, s, panel, x, sums);
    }
}

static __attribute__((noinline)) void multiply_rows(int rows, span *s, matrix x, float *sums) {
    if (s->format == I4) {
        WITH_CONSTANT_ROWS(rows, multiply_tiles(ROWS, I4, s, x, sums));
    } else if (s->format == FP8) {
        WITH_CONSTANT_ROWS(rows, multiply_tiles(ROWS, FP8, s, x, sums));
    } else {
        WITH_CONSTANT_ROWS(rows, multiply_tiles(ROWS, F32, s, x, sums));
    }
}

INLINE void widen(int format, span *s, product_scratch *scratch) {
    const char *words = s->values;
    for (int64_t k = 0; k < s->inputs; k += word_inputs(format)) {
        for (int panel = 0; panel < GROUP_PANELS; panel++) {
            UNROLL for (int i = 0; i < word_inputs(format); i++) {
                vec_store(scratch->widened[k / 2 + i / 2][panel][i % 2],
                          load_input(format, s, words, panel, i));
            }
        }
        words += GROUP_PANELS * word_bytes(format);
    }
    s->values = (const char *)scratch->widened;
    s->format = F32;
}

static void read_zeros(span *s) {
    const int8_t *zeros = (const int8_t *)(s->scales + GROUP_COLUMNS);
    UNROLL for (int panel = 0; panel < GROUP_PANELS; panel++) {
        const vec zero = vec_load_i8(zeros + panel * LANES);
        UNROLL for (int place = 0; place < NIBBLE_PLACES; place++) {
            s->offsets[place][panel] = vec_add(zero, vec_bits_or(vec_splat(0), unit_bits(place)));
        }
    }
}

void PER_ISA(multiply_spans)(const packed_weight *w, int64_t group, matrix x, int64_t rows,
                             product_scratch *scratch) {
    const int64_t tiles = ceil_div(rows, TILE_ROWS), bytes = span_bytes(w->format, w->span);
    const int64_t header = header_bytes(w->format), distance = max64(bytes, ONE_PASS_AHEAD);
    const char *data = w->panels + group * group_bytes(w);
    memset(scratch->sums, 0, (size_t)rows * sizeof scratch->sums[0]);
    span s;
    s.ahead_step = ceil_div(pair_bytes(w->format), tiles);
    for (int64_t k = 0; k < w->inputs; k += w->span, data += bytes) {
        s.scales = (const float *)data;
        s.values = data + header;
        s.format = w->format;
        s.inputs = min64(w->span, w->inputs - k);
        s.ahead = (uintptr_t)data + distance + header;
        for (int64_t i = 0; i < header; i += 64) prefetch(s.ahead - header + i);
        if (w->format == I4) read_zeros(&s);
        if (tiles > 1 && w->format == I4) widen(I4, &s, scratch);
        if (tiles > 1 && w->format == FP8) widen(FP8, &s, scratch);
        for (int64_t row = 0, height; row < rows; row += height) {
            height = tile_rows(rows - row);
            matrix a = {x.data + row * x.stride + k, x.stride};
            multiply_rows((int)height, &s, a, scratch->sums[row]);
        }
    }
}
