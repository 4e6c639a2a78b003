// Lays a weight out in the panels that kernels.h describes.
#include <string.h>

#include "kernels.h"

typedef struct {
    const packed_weight *weight;
    const char *source;
    int64_t source_format;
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
    } else if (p->source_format == BF16) {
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

static void pack_group(const void *context, int64_t group, void *scratch) {
    const packing *p = context;
    const packed_weight *w = p->weight;
    const int64_t chunk = 128;  // inputs whose part of the group stays in the first-level cache
    const int64_t row_bytes = w->inputs * value_bytes(p->source_format);
    char *panels = w->panels + group * group_bytes(w);
    if (group == weight_groups(w) - 1) memset(panels, 0, (size_t)group_bytes(w));
    for (int64_t k = 0; k < w->inputs; k += chunk) {
        for (int64_t i = 0; i < GROUP_PANELS; i++) {
            int64_t index = group * GROUP_PANELS + i;
            int64_t output = (w->gated ? index / 2 : index) * LANES;
            int64_t row = output + (w->gated && index % 2 ? w->outputs : 0);
            char *panel = panels + i * pair_bytes(w->format);
            for (int lane = 0; lane < min64(LANES, w->outputs - output); lane++) {
                const char *source = p->source + (row + lane) * row_bytes;
                pack_column(p, panel, lane, source, k, min64(w->inputs, k + chunk));
            }
        }
    }
}

void pack_weight(thread_pool *pool, const packed_weight *w, const void *source,
                 int64_t source_format) {
    packing p = {w, source, source_format};
    pool_run(pool, pack_group, &p, weight_groups(w), 0);
}
