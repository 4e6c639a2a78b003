// x @ weight.T, with bias, activation, gating and residual applied while the sums are in cache.
// A grouped one first sorts its rows by expert, and then runs the same code.
#include <stdlib.h>

#include "product.h"
#include "vec_math.h"

// An expert's task takes up to this many groups, so as to copy its rows together less often.
#define MAX_TASK_GROUPS 8
#define TASKS_PER_THREAD 32

// The sums of `count` of the weight's rows from `first`, with their scales and bias.
INLINE vec affine(const linear_args *a, const float *sums, int64_t first, int64_t count) {
    vec y = vec_load(sums);
    if (a->weight.scales) y = vec_mul(y, vec_load_first(a->weight.scales + first, count, 0));
    return a->bias ? vec_add(y, vec_load_first(a->bias + first, count, 0)) : y;
}

// One group of columns for at most BLOCK_ROWS rows. Row i of the result goes to row `places[i]` of
// `out`, unless `places` is null.
typedef struct {
    const linear_args *args;
    int64_t group;
    const int64_t *places;
    product_scratch *scratch;
} group_block;

static void finish_rows(const void *context, int64_t first_row, int64_t rows) {
    const group_block b = *(const group_block *)context;
    const linear_args a = *b.args;
    const int64_t outputs = a.weight.outputs, panels = a.weight.gated ? 2 : 1;
    const int64_t first = b.group * GROUP_COLUMNS / panels;
    const int64_t end = min64(outputs, first + GROUP_COLUMNS / panels);
    for (int64_t row = first_row; row < first_row + rows; row++) {
        const float *sums = b.scratch->sums[row];
        float *out = a.out + (b.places ? b.places[row] : row) * outputs;
        for (int64_t column = first; column < end; column += LANES, sums += panels * LANES) {
            int64_t count = end - column;
            vec y = vec_activate(affine(&a, sums, column, count), a.activation);
            if (a.weight.gated) y = vec_mul(y, affine(&a, sums + LANES, outputs + column, count));
            if (a.residual.data) {
                const float *residual = a.residual.data + row * a.residual.stride + column;
                y = vec_add(y, vec_load_first(residual, count, 0));
            }
            vec_store_first(out + column, count, y);
        }
    }
}

static void compute_group(const linear_args *a, int64_t group, const int64_t *places,
                          product_scratch *scratch) {
    const group_block block = {a, group, places, scratch};
    if (has_spans(a->weight.format)) {
        PER_ISA(multiply_spans)(&a->weight, group, a->x, a->rows, scratch);
        finish_rows(&block, 0, a->rows);
    } else {
        PER_ISA(multiply_dense)(&a->weight, group, a->x, a->rows, scratch, finish_rows, &block);
    }
}

// Cuts rows into blocks of about one height.
static int64_t block_height(int64_t rows) {
    return round_up(ceil_div(rows, ceil_div(rows, BLOCK_ROWS)), TILE_ROWS);
}

typedef struct {
    const linear_args *args;
    int64_t groups, block_rows;
} linear_job;

static void linear_task(const void *context, int64_t task, void *scratch) {
    const linear_job *job = context;
    const int64_t row = task / job->groups * job->block_rows;
    linear_args block = *job->args;
    block.rows = min64(job->block_rows, block.rows - row);
    block.x.data += row * block.x.stride;
    if (block.residual.data) block.residual.data += row * block.residual.stride;
    block.out += row * block.weight.outputs;
    compute_group(&block, task % job->groups, NULL, scratch);
}

status PER_ISA(linear)(thread_pool *pool, const linear_args *a) {
    if (a->rows == 0) return OK;
    linear_job job = {a, weight_groups(&a->weight), block_height(a->rows)};
    int64_t tasks = job.groups * ceil_div(a->rows, job.block_rows);
    return pool_run(pool, linear_task, &job, tasks, sizeof(product_scratch)) ? OK : NO_MEMORY;
}

// Rows that go to one expert. A place is `row * k + i`, in `x` as in `out`.
typedef struct {
    int64_t expert, rows;
    const int64_t *places;
} expert_block;

typedef struct {
    const grouped_args *args;
    expert_block *blocks;
    int64_t block_count, tallest;
    int64_t groups, task_groups;
} grouped_job;

typedef struct {
    product_scratch product;
    float rows[];  // [tallest][gathered_stride]
} grouped_scratch;

// The padding spreads the rows over the cache's sets.
static int64_t gathered_stride(int64_t inputs) { return round_up(inputs, LANES) + LANES; }

// A tile needs its rows evenly spaced, so several are copied side by side.
static matrix gather(const grouped_args *a, const expert_block *block, float *copies) {
    const int64_t inputs = a->weights->inputs, stride = gathered_stride(inputs);
    for (int64_t i = 0; i < block->rows; i++) {
        const float *row = head_row(a->x, block->places[i] / a->k, block->places[i] % a->k);
        if (block->rows == 1) return (matrix){(float *)row, 0};
        memcpy(copies + i * stride, row, (size_t)inputs * sizeof(float));
    }
    return (matrix){copies, stride};
}

static void grouped_task(const void *context, int64_t task, void *memory) {
    const grouped_job *job = context;
    const grouped_args *a = job->args;
    grouped_scratch *scratch = memory;
    const int64_t block_tasks = ceil_div(job->groups, job->task_groups);
    const int64_t first = task % block_tasks * job->task_groups;
    const expert_block *block = &job->blocks[task / block_tasks];
    const linear_args linear = {
        .weight = a->weights[block->expert],
        .activation = a->activation,
        .rows = block->rows,
        .x = gather(a, block, scratch->rows),
        .out = a->out,
    };
    for (int64_t group = first; group < min64(job->groups, first + job->task_groups); group++) {
        compute_group(&linear, group, block->places, &scratch->product);
    }
}

// A counting sort. `next` is [expert_count] and starts as zeros.
static status sort_by_expert(grouped_job *job, int64_t *next, int64_t *places) {
    const grouped_args *a = job->args;
    for (int64_t row = 0; row < a->rows; row++) {
        const int32_t *experts = a->experts + row * a->experts_stride;
        for (int64_t i = 0; i < a->k; i++) {
            if (experts[i] < 0 || experts[i] >= a->expert_count) return BAD_EXPERT;
            next[experts[i]]++;
        }
    }
    for (int64_t expert = 0, start = 0; expert < a->expert_count; expert++) {
        const int64_t rows = next[expert];
        next[expert] = start;
        for (int64_t row = 0, height; row < rows; row += height, start += height) {
            height = min64(block_height(rows), rows - row);
            job->blocks[job->block_count++] = (expert_block){expert, height, places + start};
            job->tallest = max64(job->tallest, height);
        }
    }
    for (int64_t row = 0; row < a->rows; row++) {
        const int32_t *experts = a->experts + row * a->experts_stride;
        for (int64_t i = 0; i < a->k; i++) places[next[experts[i]]++] = row * a->k + i;
    }
    return OK;
}

status PER_ISA(grouped_linear)(thread_pool *pool, const grouped_args *a) {
    const int64_t places = a->rows * a->k, blocks = a->expert_count + places / BLOCK_ROWS;
    const size_t index_bytes = (size_t)(a->expert_count + places) * sizeof(int64_t);
    int64_t *indices = calloc(1, index_bytes + (size_t)blocks * sizeof(expert_block));
    if (!indices) return NO_MEMORY;
    grouped_job job = {
        .args = a,
        .blocks = (expert_block *)((char *)indices + index_bytes),
        .groups = weight_groups(a->weights),
    };
    status result = sort_by_expert(&job, indices, indices + a->expert_count);
    if (result == OK) {
        const int64_t share = job.block_count * job.groups / TASKS_PER_THREAD / pool_threads(pool);
        job.task_groups = max64(1, min64(share, MAX_TASK_GROUPS));
        const int64_t tasks = job.block_count * ceil_div(job.groups, job.task_groups);
        const size_t copies = (size_t)(job.tallest * gathered_stride(a->weights->inputs));
        const size_t bytes = sizeof(grouped_scratch) + copies * sizeof(float);
        if (!pool_run(pool, grouped_task, &job, tasks, bytes)) result = NO_MEMORY;
    }
    free(indices);
    return result;
}
