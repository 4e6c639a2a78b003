// Lays a weight out in the panels that weights.h describes.
#include <string.h>

#include "weights.h"

typedef struct {
    const packed_weight *weight;
    const stored_weight *source;
} packing;

bool fits_bf16(const uint32_t *float_bits, int64_t count) {
    const int64_t chunk = 4096;
    for (int64_t start = 0; start < count; start += chunk) {
        uint32_t seen = 0;
        for (int64_t i = start, end = min64(count, start + chunk); i < end; i++) {
            seen |= float_bits[i];
        }
        if (seen & 0xffff) return false;
    }
    return true;
}

// Where input `k` lies among a group's values, from the first of its column.
static inline int64_t place(int64_t k) { return k / 2 * 2 * GROUP_COLUMNS + k % 2 * LANES; }

// Writes inputs `first` to `end` of one output; `first` is even.
static void pack_column(const packing *p, char *panel, int lane, const char *row, int64_t first,
                        int64_t end) {
    uint32_t *words = (uint32_t *)panel + lane;
    uint16_t *halves = (uint16_t *)panel + lane;
    const uint32_t *row_words = (const uint32_t *)row;
    const uint16_t *row_halves = (const uint16_t *)row;
    if (p->weight->format == F32) {
        for (int64_t k = first; k < end; k++) words[place(k)] = row_words[k];
    } else if (p->weight->format == I8) {
        for (int64_t k = first; k < end; k++) panel[place(k) + lane] = row[k];
    } else if (p->weight->format == F16) {
        for (int64_t k = first; k < end; k++) halves[place(k)] = row_halves[k];
    } else if (p->source->format == BF16) {
        for (int64_t k = first; k < end; k += 2) {
            uint32_t second = k + 1 < end ? row_halves[k + 1] : 0;
            words[k / 2 * GROUP_COLUMNS] = row_halves[k] | second << 16;
        }
    } else {
        for (int64_t k = first; k < end; k += 2) {
            uint32_t second = k + 1 < end ? row_words[k + 1] : 0;
            words[k / 2 * GROUP_COLUMNS] = row_words[k] >> 16 | second;
        }
    }
}

// Writes the span of one output that starts at input `first`.
static void pack_span(const packing *p, char *span, int64_t column, int64_t row, int64_t first) {
    const packed_weight *w = p->weight;
    const stored_weight *s = p->source;
    const int64_t inputs = min64(w->span, w->inputs - first);
    const int64_t scale = row * ceil_div(w->inputs, s->group_size) + first / s->group_size;
    const char *source = s->values + (row * w->inputs + first) * value_bits(w->format) / 8;
    char *values = span + header_bytes(w->format);
    ((float *)span)[column] = s->scales[scale] * (w->format == FP8 ? FP8_FACTOR : 1);
    if (w->format == I4) {
        span[GROUP_COLUMNS * sizeof(float) + column] = (char)s->zeros[scale];
        for (int64_t i = 0; i < inputs / 8; i++) {
            memcpy(values + (i * GROUP_COLUMNS + column) * 4, source + i * 4, 4);
        }
    } else {
        for (int64_t i = 0; i < inputs / 2; i++) {
            memcpy(values + (i * GROUP_COLUMNS + column) * 2, source + i * 2, 2);
        }
        if (inputs % 2) values[(inputs / 2 * GROUP_COLUMNS + column) * 2] = source[inputs - 1];
    }
}

static void pack_group(const void *context, int64_t group, void *scratch) {
    const packing *p = context;
    const packed_weight *w = p->weight;
    // As many inputs as keep their part of the group in the first-level cache.
    const int64_t chunk = has_spans(w->format) ? w->span : 128;
    const int64_t row_bytes = w->inputs * value_bits(p->source->format) / 8;
    char *panels = w->panels + group * group_bytes(w);
    if (group == weight_groups(w) - 1) memset(panels, 0, (size_t)group_bytes(w));
    for (int64_t k = 0; k < w->inputs; k += chunk) {
        for (int64_t i = 0; i < GROUP_PANELS; i++) {
            int64_t index = group * GROUP_PANELS + i;
            int64_t output = (w->gated ? index / 2 : index) * LANES;
            int64_t row = output + (w->gated && index % 2 ? w->outputs : 0);
            for (int lane = 0; lane < min64(LANES, w->outputs - output); lane++, row++) {
                if (has_spans(w->format)) {
                    char *span = panels + k / chunk * span_bytes(w->format, chunk);
                    pack_span(p, span, i * LANES + lane, row, k);
                } else {
                    pack_column(p, panels + i * pair_bytes(w->format), lane,
                                p->source->values + row * row_bytes, k,
                                min64(w->inputs, k + chunk));
                }
            }
        }
    }
}

void pack_weight(thread_pool *pool, const packed_weight *w, const stored_weight *source) {
    pool_run(pool, pack_group, &(packing){w, source}, weight_groups(w), 0);
}
