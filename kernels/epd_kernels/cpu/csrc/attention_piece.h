// The arithmetic of attention: some query rows against one piece of their context.
//
// A piece is 256 positions, counted from position 0. It yields each row's largest score, sum of
// weights and weighted sum of values, and these are merged in position order. Nothing here
// depends on which rows are computed together, on the block size, or on who merges.
#pragma once

#include <float.h>

#include "tile.h"
#include "vec_math.h"

#define PIECE 256
#define PIECE_RUNS (PIECE / LANES)
#define MAX_ROWS 48
#define SCORE_STRIDE (PIECE + LANES)  // spreads the rows over the cache's sets

// What the rows have seen of one piece, or of all the pieces merged so far.
typedef struct {
    float *largest, *total;  // [rows, rounded up to 16]
    float *values;           // [rows][dim, rounded up to 16]
} partial;

INLINE int64_t partial_floats(int64_t rows, int64_t dim) {
    return 2 * round_up(rows, LANES) + rows * round_up(dim, LANES);
}

INLINE partial partial_at(float *memory, int64_t rows) {
    int64_t padded = round_up(rows, LANES);
    return (partial){memory, memory + padded, memory + 2 * padded};
}

// The runs that will be read next: a piece's values while its keys are read, and then the next
// piece's keys. Every tile prefetches its share, so that memory and arithmetic overlap.
typedef struct {
    const float *runs[2 * PIECE_RUNS];
    int64_t count, share;  // the lines to prefetch for every 16 that a tile reads
    int64_t run, line;     // the next to prefetch
} lookahead;

typedef struct {
    int64_t rows, dim, value_offset;
    const float *queries;  // [rows][dim], scaled
    float *scores;         // [rows][SCORE_STRIDE]
    int from[MAX_ROWS], to[MAX_ROWS];  // the positions that each row sees; neither descends
    // Each run's keys. A run that no row sees repeats the nearest that one does, since its block
    // may not exist.
    const float *runs[PIECE_RUNS];
    lookahead ahead;
} piece;

// A tile calls this before it reads 16 lines for each of its vectors. A run has `dim` lines.
INLINE void prefetch_share(lookahead *a, int vecs, int64_t dim) {
    for (int64_t lines = vecs * a->share; lines > 0 && a->run < a->count;) {
        const int64_t first = a->line, end = min64(dim, first + lines);
        prefetch_floats(a->runs[a->run] + first * LANES, (end - first) * LANES);
        lines -= end - first;
        a->run += end == dim;
        a->line = end == dim ? 0 : end;
    }
}

// The first column of a row's vector `index`. Where 16 does not divide `dim`, the last vector
// ends with the row and so starts early: at worst in a K page, and always inside the pool.
INLINE int64_t vector_column(int64_t index, int64_t dim) {
    return min64(index * LANES, dim - LANES);
}

INLINE void score_tile(int rows, piece *p, int64_t row, int run) {
    const int vecs = tile_vecs(rows);
    const int64_t dim = p->dim;
    const float *queries = p->queries + row * dim;
    const float *const *keys = p->runs + run;
    tile t;
    vec b[TILE_VECS];
    tile_begin(&t, rows, vecs, NULL, 0, false);
    for (int64_t d = 0; d < dim;) {
        prefetch_share(&p->ahead, vecs, dim);
        for (const int64_t end = min64(dim, d + LANES); d < end; d++) {
            EACH_VEC b[v] = vec_load(keys[v] + d * LANES);
            tile_step(&t, rows, vecs, queries + d, dim, b);
        }
    }
    tile_store(&t, rows, vecs, p->scores + row * SCORE_STRIDE + run * LANES, SCORE_STRIDE);
}

INLINE void score_tiles(int rows, piece *p, int64_t row, int first_run) {
    if ((first_run + TILE_VECS) * LANES <= p->from[row]) return;
    int end = (int)min64(first_run + TILE_VECS, ceil_div(p->to[row + rows - 1], LANES));
    for (int run = first_run; run < end; run += tile_vecs(rows)) score_tile(rows, p, row, run);
}

static __attribute__((noinline)) void score(piece *p) {
    for (int run = 0; run * LANES < p->to[p->rows - 1]; run += TILE_VECS) {
        for (int64_t row = 0, height; row < p->rows; row += height) {
            height = tile_rows(p->rows - row);
            WITH_CONSTANT_ROWS(height, score_tiles(ROWS, p, row, run));
        }
    }
}

// Overwrites `vecs` vectors of scores with their weights, and adds those to `total` in order.
INLINE vec weights_of(int vecs, float *scores, vec largest, vec total) {
    vec x[EXP_VECS];
    EACH_VEC x[v] = vec_sub(vec_load(scores + v * LANES), largest);
    vec_exp_each(x, vecs);
    EACH_VEC {
        vec_store(scores + v * LANES, x[v]);
        total = vec_add(total, x[v]);
    }
    return total;
}

// Turns scores into weights. Scores that a row must not see are overwritten, never multiplied.
static void exponentiate(const piece *p, partial out) {
    for (int64_t row = 0; row < p->rows; row++) {
        float *scores = p->scores + row * SCORE_STRIDE;
        const int from = p->from[row], to = p->to[row], aligned = from & -LANES;
        for (int i = aligned; i < from; i++) scores[i] = -INFINITY;
        vec_store(scores + to, vec_splat(-INFINITY));
        // Finite where a row sees nothing, so that two such pieces merge without a NaN.
        vec largest = vec_splat(from == to ? -FLT_MAX : -INFINITY);
        for (int i = aligned; i < to; i += LANES) largest = vec_max(vec_load(scores + i), largest);
        out.largest[row] = vec_largest(largest);
    }
    for (int64_t row = 0; row < p->rows; row++) {
        float *scores = p->scores + row * SCORE_STRIDE;
        vec largest = vec_splat(out.largest[row]), total = vec_splat(0);
        const int to = p->to[row];
        int i = p->from[row] & -LANES;
        for (; i + (EXP_VECS - 1) * LANES < to; i += EXP_VECS * LANES) {
            total = weights_of(EXP_VECS, scores + i, largest, total);
        }
        for (; i < to; i += LANES) total = weights_of(1, scores + i, largest, total);
        out.total[row] = vec_sum(total);
    }
    for (int64_t row = p->rows; row % LANES; row++) out.largest[row] = out.total[row] = 0;
}

// Adds positions `from` to `to`, for `vecs` vectors of columns from vector `index` on.
INLINE void weigh_tile(int rows, int vecs, piece *p, int64_t row, int64_t index, int from, int to,
                       float *values) {
    const int64_t dim = p->dim, stride = round_up(dim, LANES);
    const int64_t column = p->value_offset + vector_column(index, dim);
    const float *weights = p->scores + row * SCORE_STRIDE;
    float *sums = values + row * stride + index * LANES;
    tile t;
    vec b[TILE_VECS];
    tile_begin(&t, rows, vecs, sums, stride, from > 0);
    for (int64_t i = from; i < to;) {
        const float *value = p->runs[i / LANES] + column + i % LANES * dim;
        prefetch_share(&p->ahead, vecs, dim);
        for (int64_t end = min64(to, (i | (LANES - 1)) + 1); i < end; i++, value += dim) {
            EACH_VEC b[v] = vec_load(value + v * LANES);
            tile_step(&t, rows, vecs, weights + i, SCORE_STRIDE, b);
        }
    }
    tile_store(&t, rows, vecs, sums, stride);
}

INLINE void weigh_tiles(int rows, piece *p, int64_t row, int from, int to, float *values) {
    const int vecs = tile_vecs(rows);
    int64_t index = 0;
    for (; vecs > 1 && (index + vecs) * LANES <= p->dim; index += vecs) {
        weigh_tile(rows, vecs, p, row, index, from, to, values);
    }
    for (; index * LANES < p->dim; index++) {
        weigh_tile(rows, 1, p, row, index, from, to, values);
    }
}

static __attribute__((noinline)) void weigh_rows(int64_t rows, piece *p, int64_t row, int from,
                                                 int to, float *values) {
    WITH_CONSTANT_ROWS(rows, weigh_tiles(ROWS, p, row, from, to, values));
}

// Each stretch of positions is added to just those rows of a tile that see it, `low` to `high`.
static void weigh(piece *p, float *values) {
    const int64_t stride = round_up(p->dim, LANES);
    for (int64_t first = 0, end; first < p->rows; first = end) {
        end = first + tile_rows(p->rows - first);
        if (p->from[end - 1] > 0 || p->to[first] == 0) {  // only position 0 starts a sum afresh
            memset(values + first * stride, 0, (size_t)((end - first) * stride) * sizeof(float));
        }
        int64_t low = first, high = first;
        for (int from = p->from[first], to; from < p->to[end - 1]; from = to) {
            while (high < end && p->from[high] <= from) high++;
            while (p->to[low] <= from) low++;
            to = (int)min64(p->to[low], high < end ? p->from[high] : PIECE);
            if (high > low) weigh_rows(high - low, p, low, from, to, values);
        }
    }
}

static void attend_piece(piece *p, partial out) {
    score(p);
    exponentiate(p, out);
    weigh(p, out.values);
}

// Where a row sees nothing of one side it gets the other, but for the sign of a zero.
static void merge(partial into, partial next, int64_t rows, int64_t dim) {
    float keep[MAX_ROWS], add[MAX_ROWS];
    for (int64_t row = 0; row < rows; row += LANES) {
        vec old = vec_load(into.largest + row), new = vec_load(next.largest + row);
        vec largest = vec_max(new, old);
        vec a = vec_exp(vec_sub(old, largest)), b = vec_exp(vec_sub(new, largest));
        vec kept = vec_mul(vec_load(into.total + row), a);
        vec_store(into.total + row, vec_fma(vec_load(next.total + row), b, kept));
        vec_store(into.largest + row, largest);
        vec_store(keep + row, a);
        vec_store(add + row, b);
    }
    const int64_t stride = round_up(dim, LANES);
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t i = row * stride; i < (row + 1) * stride; i += LANES) {
            vec kept = vec_scale(vec_load(into.values + i), keep[row]);
            vec sum = vec_fma(vec_load(next.values + i), vec_splat(add[row]), kept);
            vec_store(into.values + i, sum);
        }
    }
}

static void write_row(partial merged, int64_t row, int64_t dim, float *out) {
    const float *values = merged.values + row * round_up(dim, LANES);
    for (int64_t index = 0; index * LANES < dim; index++) {
        vec y = vec_div(vec_load(values + index * LANES), vec_splat(merged.total[row]));
        y = vec_add(y, vec_splat(0));  // makes every zero positive
        int64_t column = vector_column(index, dim);
        if (column >= 0) {
            vec_store(out + column, y);
        } else {
            float lanes[LANES];
            vec_store(lanes, y);
            memcpy(out, lanes - column, (size_t)dim * sizeof(float));
        }
    }
}
