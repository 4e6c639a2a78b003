// Cuts a batch's attention into tasks. The vision tower's keys and values are first copied into
// pages, so that both kinds of attention run the same code.
#include <stdlib.h>

#include "attention_piece.h"
#include "pages.h"

typedef struct {
    int64_t first, end;
} range;

// A row is one query head of one token. The rows that share a KV head are numbered token by
// token, and are computed together.
typedef struct {
    int64_t sequence, kv_head, first_row, rows;
    range visible, pieces;  // the positions that any of the rows sees, and the task's pieces
    int64_t partial_offset;  // where a split sequence's piece leaves its result, or else -1
} attention_task;

typedef struct {
    paged_args a;
    bool causal;
    int64_t group;  // query heads per KV head
    attention_task *tasks;
    int64_t task_count, partial_floats;
    float *partials;
    int64_t *splits;  // the first task of each head that was split
    int64_t split_count;
} attention_job;

typedef struct {
    float queries[MAX_ROWS * MAX_HEAD_DIM];
    float scores[MAX_ROWS * SCORE_STRIDE];
    float merged[MAX_ROWS * (MAX_HEAD_DIM + 2)], latest[MAX_ROWS * (MAX_HEAD_DIM + 2)];
} attention_scratch;

static int64_t query_count(const paged_args *a, int64_t sequence) {
    return a->starts[sequence + 1] - a->starts[sequence];
}

static int64_t query_position(const paged_args *a, int64_t sequence, int64_t query) {
    return a->context_lens[sequence] - query_count(a, sequence) + query;
}

static int64_t window_start(const paged_args *a, int64_t position) {
    return a->window ? max64(0, position - a->window + 1) : 0;
}

static range visible_positions(const attention_job *job, int64_t sequence, int64_t row) {
    const paged_args *a = &job->a;
    if (!job->causal) return (range){0, a->context_lens[sequence]};
    const int64_t query = row / job->group, position = query_position(a, sequence, query);
    const int64_t last = a->last_visible ? a->last_visible[a->starts[sequence] + query] : position;
    return (range){window_start(a, position), last + 1};
}

static range pieces_of(range positions) {
    return (range){positions.first / PIECE, ceil_div(positions.end, PIECE)};
}

static void load_queries(const attention_job *job, const attention_task *t, float *queries) {
    const int64_t dim = job->a.pool.dim;
    const float scale = job->a.scale;
    for (int64_t i = 0; i < t->rows; i++) {
        int64_t row = t->first_row + i, token = job->a.starts[t->sequence] + row / job->group;
        const float *q = head_row(job->a.q, token, t->kv_head * job->group + row % job->group);
        for (int64_t d = 0; d < dim; d++) queries[i * dim + d] = q[d] * scale;
    }
}

static void write_rows(const attention_job *job, const attention_task *t, partial merged) {
    const int64_t dim = job->a.pool.dim;
    for (int64_t i = 0; i < t->rows; i++) {
        int64_t row = t->first_row + i, token = job->a.starts[t->sequence] + row / job->group;
        int64_t head = t->kv_head * job->group + row % job->group;
        write_row(merged, i, dim, job->a.out + (token * job->a.heads + head) * dim);
    }
}

// Finds the keys of a piece's runs, and returns which of those runs the task's rows see.
static range locate_runs(const attention_job *job, const attention_task *t, int64_t index,
                         const float **runs) {
    const kv_pool *pool = &job->a.pool;
    const int32_t *table = job->a.tables + t->sequence * job->a.table_stride;
    const int64_t start = index * PIECE;
    const int shift = __builtin_ctzll((uint64_t)pool->block_size);
    const int64_t first = max64(start, t->visible.first), end = min64(start + PIECE, t->visible.end);
    for (int run = 0; run < PIECE_RUNS; run++) {
        const int64_t position = max64(first, min64(start + run * LANES, end - 1));
        const int64_t row = position & (pool->block_size - 1);
        runs[run] = key_run(pool, table[position >> shift], t->kv_head, row);
    }
    return (range){(first - start) / LANES, ceil_div(end - start, LANES)};
}

static void look_ahead(lookahead *a, const float *const *runs, range seen, int64_t offset) {
    for (int64_t run = seen.first; run < seen.end; run++) {
        a->runs[a->count++] = runs[run] + offset;
        prefetch((uintptr_t)(runs[run] + offset));  // so that the pages are looked up side by side
    }
}

static void locate_piece(const attention_job *job, const attention_task *t, const range *visible,
                         int64_t index, piece *p) {
    for (int64_t i = 0; i < t->rows; i++) {
        p->from[i] = (int)max64(0, min64(PIECE, visible[i].first - index * PIECE));
        p->to[i] = (int)max64(0, min64(PIECE, visible[i].end - index * PIECE));
    }
    p->ahead.count = p->ahead.run = p->ahead.line = 0;
    look_ahead(&p->ahead, p->runs, locate_runs(job, t, index, p->runs), p->value_offset);
    // After a task's last piece, its thread tends to get the next task.
    if (++index == t->pieces.end) {
        if (++t == job->tasks + job->task_count) return;
        index = t->pieces.first;
    }
    const float *next[PIECE_RUNS];
    look_ahead(&p->ahead, next, locate_runs(job, t, index, next), 0);
}

static void attend_task(const void *context, int64_t index, void *memory) {
    const attention_job *job = context;
    const attention_task *t = &job->tasks[index];
    attention_scratch *scratch = memory;
    const bool split = t->partial_offset >= 0;
    piece p = {
        .rows = t->rows,
        .dim = job->a.pool.dim,
        .value_offset = job->a.pool.value_offset,
        .queries = scratch->queries,
        .scores = scratch->scores,
        .ahead.share = ceil_div(LANES, ceil_div(t->rows, TILE_ROWS)),
    };
    range visible[MAX_ROWS];
    for (int64_t i = 0; i < t->rows; i++) {
        visible[i] = visible_positions(job, t->sequence, t->first_row + i);
    }
    load_queries(job, t, scratch->queries);
    float *result = split ? job->partials + t->partial_offset : scratch->merged;
    partial merged = partial_at(result, p.rows);
    partial latest = partial_at(scratch->latest, p.rows);
    for (int64_t i = t->pieces.first; i < t->pieces.end; i++) {
        locate_piece(job, t, visible, i, &p);
        attend_piece(&p, i == t->pieces.first ? merged : latest);
        if (i > t->pieces.first) merge(merged, latest, p.rows, p.dim);
    }
    if (!split) write_rows(job, t, merged);
}

static void merge_task(const void *context, int64_t index, void *scratch) {
    const attention_job *job = context;
    const attention_task *t = &job->tasks[job->splits[index]];
    const range pieces = pieces_of(t->visible);
    partial merged = partial_at(job->partials + t->partial_offset, t->rows);
    for (int64_t i = 1; i < pieces.end - pieces.first; i++) {
        partial next = partial_at(job->partials + t[i].partial_offset, t->rows);
        merge(merged, next, t->rows, job->a.pool.dim);
    }
    write_rows(job, t, merged);
}

// Until the job has its arrays, planning only counts.
static void add_task(attention_job *job, attention_task task) {
    if (job->tasks) job->tasks[job->task_count] = task;
    job->task_count++;
}

// A head whose rows fit in one task has a task for every piece, to spread a long context.
static void plan_head(attention_job *job, int64_t sequence, int64_t head, bool may_split) {
    const int64_t rows = query_count(&job->a, sequence) * job->group;
    for (int64_t row = 0; row < rows; row += MAX_ROWS) {
        const int64_t count = min64(MAX_ROWS, rows - row);
        const range visible = {visible_positions(job, sequence, row).first,
                               visible_positions(job, sequence, row + count - 1).end};
        const range pieces = pieces_of(visible);
        if (!may_split || rows > MAX_ROWS || pieces.end - pieces.first == 1) {
            add_task(job, (attention_task){sequence, head, row, count, visible, pieces, -1});
            continue;
        }
        if (job->splits) job->splits[job->split_count] = job->task_count;
        job->split_count++;
        for (int64_t i = pieces.first; i < pieces.end; i++) {
            const int64_t offset = job->partial_floats;
            add_task(job, (attention_task){sequence, head, 0, rows, visible, {i, i + 1}, offset});
            job->partial_floats += partial_floats(rows, job->a.pool.dim);
        }
    }
}

static void plan(attention_job *job, bool may_split) {
    job->task_count = job->split_count = job->partial_floats = 0;
    for (int64_t sequence = 0; sequence < job->a.sequences; sequence++) {
        for (int64_t head = 0; head < job->a.pool.heads; head++) {
            plan_head(job, sequence, head, may_split);
        }
    }
}

static status attend(thread_pool *pool, const paged_args *a, bool causal) {
    attention_job job = {.a = *a, .causal = causal, .group = a->heads / a->pool.heads};
    bool may_split = pool_threads(pool) > 1;
    plan(&job, may_split);
    if (job.task_count == 0) return OK;
    size_t partial_bytes = (size_t)job.partial_floats * sizeof(float);
    size_t task_bytes = (size_t)job.task_count * sizeof(attention_task);
    size_t split_bytes = (size_t)job.split_count * sizeof(int64_t);
    void *memory;
    if (posix_memalign(&memory, 64, partial_bytes + task_bytes + split_bytes)) return NO_MEMORY;
    job.partials = memory;
    job.tasks = (attention_task *)((char *)memory + partial_bytes);
    job.splits = (int64_t *)((char *)memory + partial_bytes + task_bytes);
    plan(&job, may_split);
    bool ok = pool_run(pool, attend_task, &job, job.task_count, sizeof(attention_scratch));
    if (ok && job.split_count) pool_run(pool, merge_task, &job, job.split_count, 0);
    free(memory);
    return ok ? OK : NO_MEMORY;
}

// The table's entries before the first query's window are never read, so they may hold anything.
static status check_sequence(const paged_args *a, int64_t sequence) {
    const int64_t length = a->context_lens[sequence], blocks = ceil_div(length, a->pool.block_size);
    const int64_t first = query_position(a, sequence, 0);
    if (first < 0 || blocks > a->table_width) return BAD_CONTEXT;
    const int32_t *table = a->tables + sequence * a->table_stride;
    for (int64_t i = window_start(a, first) / a->pool.block_size; i < blocks; i++) {
        if (table[i] < 0 || table[i] >= a->pool.blocks) return BAD_BLOCK;
    }
    for (int64_t i = 0, previous = 0; a->last_visible && first + i < length; i++) {
        const int64_t last = a->last_visible[a->starts[sequence] + i];
        if (last < max64(first + i, previous) || last >= length) return BAD_LAST_VISIBLE;
        previous = last;
    }
    return OK;
}

status PER_ISA(paged_attention)(thread_pool *pool, const paged_args *a) {
    if (!starts_are_valid(a->starts, a->sequences, a->tokens)) return BAD_STARTS;
    for (int64_t sequence = 0; sequence < a->sequences; sequence++) {
        status result = check_sequence(a, sequence);
        if (result != OK) return result;
    }
    return attend(pool, a, true);
}

typedef struct {
    const varlen_args *source;
    const paged_args *paged;
} paging_job;

static void page_task(const void *context, int64_t task, void *scratch) {
    const paging_job *job = context;
    const varlen_args *a = job->source;
    const kv_pool *pool = &job->paged->pool;
    const int64_t segment = task / a->heads, head = task % a->heads;
    const int64_t start = a->starts[segment], length = job->paged->context_lens[segment];
    const int32_t *table = job->paged->tables + segment * job->paged->table_stride;
    static const float zeros[MAX_HEAD_DIM];
    for (int64_t i = 0; i < round_up(length, LANES); i++) {
        const float *key = i < length ? head_row(a->k, start + i, head) : zeros;
        const float *value = i < length ? head_row(a->v, start + i, head) : zeros;
        store_kv(pool, table[i / LANES], head, i % LANES, key, value);
    }
}

status PER_ISA(varlen_attention)(thread_pool *pool, const varlen_args *a) {
    if (!starts_are_valid(a->starts, a->segments, a->tokens)) return BAD_STARTS;
    if (a->tokens == 0) return OK;
    int64_t width = 0;
    for (int64_t i = 0; i < a->segments; i++) {
        width = max64(width, ceil_div(a->starts[i + 1] - a->starts[i], LANES));
    }
    int32_t *lengths = malloc((size_t)(a->segments * (width + 1)) * sizeof(int32_t));
    if (!lengths) return NO_MEMORY;
    int32_t *tables = lengths + a->segments, blocks = 0;
    for (int64_t i = 0; i < a->segments; i++) {
        lengths[i] = a->starts[i + 1] - a->starts[i];
        for (int64_t j = 0; j * LANES < lengths[i]; j++) tables[i * width + j] = blocks++;
    }
    const int64_t page = LANES * a->dim;
    paged_args paged = {
        .tokens = a->tokens,
        .heads = a->heads,
        .q = a->q,
        .pool = {.data = a->workspace, .block_stride = 2 * page, .head_stride = 2 * page * blocks,
                 .value_offset = page, .blocks = blocks, .heads = a->heads, .block_size = LANES,
                 .dim = a->dim},
        .sequences = a->segments,
        .starts = a->starts,
        .context_lens = lengths,
        .tables = tables,
        .table_stride = width,
        .scale = a->scale,
        .out = a->out,
    };
    pool_run(pool, page_task, &(paging_job){a, &paged}, a->segments * a->heads, 0);
    status result = attend(pool, &paged, false);
    free(lengths);
    return result;
}
