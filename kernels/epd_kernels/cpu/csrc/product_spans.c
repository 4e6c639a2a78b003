// The product with a weight in fp8 or 4 bits.
//
// Values are widened exactly, and without their scale. Each span is one chain from zero, and one
// more fused multiply-add scales it and adds it to the spans before.
#include "product.h"

#define WIDENING_TILES 2  // with more, a span is widened to float32 once for all tiles
#define NIBBLE_PLACES 4  // in half a word
#define LINE_BYTES 64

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

// How many consecutive inputs a column keeps together, and the bytes that they take in a panel.
INLINE int word_inputs(int format) { return format == I4 ? 8 : 2; }
INLINE int64_t word_bytes(int format) { return pair_bytes(format) * word_inputs(format) / 2; }

// Reads `vecs` neighbouring panels, a word's inputs in order.
typedef struct {
    const char *words;
    int format, panel, vecs;
    uint16_t *f16;           // [vecs * LANES], the current input in fp8
    vec nibbles[TILE_VECS];  // the current half of the words, under an exponent of all ones
} reader;

INLINE void seek_input(reader *in, int input) {
    const int vecs = in->vecs;
    // Makes the compiler load the words again: holding them would push sums out of registers.
    __asm__("" : "+r"(in->words));
    if (in->format == FP8) {
        UNROLL for (int i = 0; i < vecs * LANES; i += 2 * PART_LANES) {
            part_fp8_to_f16(in->words + 2 * i, input, in->f16 + i);
        }
#ifdef __x86_64__
        // Here a float16 widens faster from memory than from half a register.
        __asm__("" : "+m"(*(uint16_t(*)[GROUP_COLUMNS])in->f16));
#endif
    } else if (in->format == I4 && input % NIBBLE_PLACES == 0) {
        EACH_VEC {
            vec half = vec_bits_right(vec_load(in->words + v * word_bytes(I4)), 4 * input);
            in->nibbles[v] = vec_keep(vec_bits_or(half, 0x7f800000));
        }
    }
}

// A nibble is not converted. Its mask leaves the exponent that makes it an integer where it lies,
// and one subtraction takes away both that power of two and the zero.
INLINE vec read_input(const reader *in, const span *s, int input, int v) {
    if (in->format == F32) return vec_load((const float *)in->words + (2 * v + input) * LANES);
    if (in->format == FP8) return vec_load_f16(in->f16 + v * LANES);
    const int place = input % NIBBLE_PLACES;
    vec biased = vec_bits_and(in->nibbles[v], unit_bits(place) | 15u << 4 * place);
    return vec_sub(biased, s->offsets[place][in->panel + v]);
}

// One row uses each vector as soon as it has it, and so needs no registers for the others.
INLINE void add_input(tile *t, int rows, reader *in, const span *s, int input, matrix x) {
    const int vecs = in->vecs;
    vec b[TILE_VECS];
    seek_input(in, input);
    EACH_VEC {
        b[v] = read_input(in, s, input, v);
        if (rows == 1) t->sum[0][v] = vec_fma(vec_splat(x.data[input]), b[v], t->sum[0][v]);
    }
    if (rows > 1) tile_step(t, rows, vecs, x.data + input, x.stride, b);
}

INLINE void multiply_tile(int rows, int vecs, int format, span *s, int panel, matrix x,
                          float *sums) {
    const int depth = word_inputs(format);
    const int lines = format == F32 ? 1 : (int)ceil_div(vecs * word_bytes(format), LINE_BYTES);
    const int64_t ahead_step = s->ahead_step * depth / 2 * vecs;
    uintptr_t ahead = s->ahead;
    _Alignas(LINE_BYTES) uint16_t f16[GROUP_COLUMNS];
    reader in = {s->values + panel * word_bytes(format), format, panel, vecs, f16};
    tile t;
    tile_begin(&t, rows, vecs, NULL, 0, false);
    for (const float *end = x.data + (s->inputs & -depth); x.data < end; x.data += depth) {
        UNROLL for (int i = 0; i < lines; i++) prefetch(ahead + i * LINE_BYTES);
        UNROLL for (int i = 0; i < depth; i++) add_input(&t, rows, &in, s, i, x);
        in.words += GROUP_PANELS * word_bytes(format);
        ahead += ahead_step;
    }
    s->ahead = ahead;
    if (format != I4 && s->inputs & 1) add_input(&t, rows, &in, s, 0, x);
    EACH_VEC {
        const vec scale = vec_load(s->scales + (panel + v) * LANES);
        EACH_ROW {
            float *sum = sums + r * GROUP_COLUMNS + (panel + v) * LANES;
            vec_store(sum, vec_fma(t.sum[r][v], scale, vec_load(sum)));
        }
    }
}

INLINE void multiply_tiles(int rows, int format, span *s, matrix x, float *sums) {
    // In narrow registers, four vectors of sums would leave no room for four of nibbles.
    const int vecs = format == I4 && PARTS > 1 && rows == 1 ? 2 : tile_vecs(rows);
    for (int panel = 0; panel < GROUP_PANELS; panel += vecs) {
        multiply_tile(rows, vecs, format, s, panel, x, sums);
    }
}

static __attribute__((noinline)) void multiply_rows(int rows, span *s, matrix x, float *sums) {
    if (TILES_WIDEN && s->format == I4) {
        WITH_CONSTANT_ROWS(rows, multiply_tiles(ROWS, I4, s, x, sums));
    } else if (TILES_WIDEN && s->format == FP8) {
        WITH_CONSTANT_ROWS(rows, multiply_tiles(ROWS, FP8, s, x, sums));
    } else {
        WITH_CONSTANT_ROWS(rows, multiply_tiles(ROWS, F32, s, x, sums));
    }
}

INLINE void widen(int format, span *s, product_scratch *scratch) {
    const int vecs = tile_vecs(2);
    _Alignas(LINE_BYTES) uint16_t f16[GROUP_COLUMNS];
    const char *words = s->values;
    for (int64_t k = 0; k < s->inputs; k += word_inputs(format)) {
        for (int panel = 0; panel < GROUP_PANELS; panel += vecs) {
            reader in = {words, format, panel, vecs, f16};
            UNROLL for (int i = 0; i < word_inputs(format); i++) {
                seek_input(&in, i);
                float(*pair)[2][LANES] = scratch->widened[k / 2 + i / 2] + panel;
                EACH_VEC vec_store(pair[v][i % 2], read_input(&in, s, i, v));
            }
            words += vecs * word_bytes(format);
        }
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
        s.ahead = (uintptr_t)s.values + distance;
        for (int64_t i = 0; i < header; i += LINE_BYTES) prefetch((uintptr_t)data + distance + i);
        if (w->format == I4) read_zeros(&s);
        if (!TILES_WIDEN || tiles > WIDENING_TILES) {
            if (w->format == I4) widen(I4, &s, scratch);
            else widen(FP8, &s, scratch);
        }
        for (int64_t row = 0, height; row < rows; row += height) {
            height = tile_rows(rows - row);
            matrix a = {x.data + row * x.stride + k, x.stride};
            multiply_rows((int)height, &s, a, scratch->sums[row]);
        }
    }
}
