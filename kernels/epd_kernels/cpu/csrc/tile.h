// The register tile behind every matrix product. Lanes are output columns, so each output is one
// chain of fused multiply-adds, and a tile's shape cannot change its bits.
#pragma once

#include "prefetch.h"
#include "vec.h"

#define TILE_ROWS 6
#define TILE_VECS 4

#define EACH_ROW UNROLL for (int r = 0; r < rows; r++)

typedef struct {
    vec sum[TILE_ROWS][TILE_VECS];
} tile;

// How many vectors of columns fit in the registers beside this many rows.
INLINE int tile_vecs(int rows) { return PARTS == 1 || rows == 1 ? 4 : rows == 2 ? 2 : 1; }

// The next tile's height. Eight rows make two tiles of four, which is faster than six and two.
INLINE int tile_rows(int64_t remaining) {
    if (remaining >= 2 * TILE_ROWS) return TILE_ROWS;
    return (int)(remaining <= TILE_ROWS ? remaining : (remaining + 1) / 2);
}

// Runs `statement` with ROWS a constant equal to `rows`, so that its tile stays in registers.
#define WITH_CONSTANT_ROWS(rows, statement)                \
    switch (rows) {                                        \
        case 1: { enum { ROWS = 1 }; statement; } break;   \
        case 2: { enum { ROWS = 2 }; statement; } break;   \
        case 3: { enum { ROWS = 3 }; statement; } break;   \
        case 4: { enum { ROWS = 4 }; statement; } break;   \
        case 5: { enum { ROWS = 5 }; statement; } break;   \
        default: { enum { ROWS = 6 }; statement; } break;  \
    }

// Starts from zero, or resumes from the sums at `c`.
INLINE void tile_begin(tile *t, int rows, int vecs, const float *c, int64_t stride, bool resume) {
    if (resume) {
        EACH_ROW EACH_VEC t->sum[r][v] = vec_load(c + r * stride + v * LANES);
    } else {
        EACH_ROW EACH_VEC t->sum[r][v] = vec_splat(0);
    }
}

// Adds the outer product of a column of `a` and the row `b`.
INLINE void tile_step(tile *t, int rows, int vecs, const float *a, int64_t stride, const vec *b) {
    EACH_ROW {
        vec x = vec_splat(a[r * stride]);
        EACH_VEC t->sum[r][v] = vec_fma(x, b[v], t->sum[r][v]);
    }
}

INLINE void tile_store(const tile *t, int rows, int vecs, float *c, int64_t stride) {
    EACH_ROW EACH_VEC vec_store(c + r * stride + v * LANES, t->sum[r][v]);
}
