"""Causal attention over the KV pool, for prefill and decode alike.

`attention_plan.py` says how a row's keys are cut into pieces, and who computes each. The rows of a
tile are the (token, query head) pairs of one KV head, so a group of any size shares each load of
K and V.

A window only leaves out steps and pieces, which stay where they are. The sums of a head of more
than 128 elements do not fit in registers, so its values are cut into *slices*. Each has a program
that computes the whole scores, and is from there on a head of its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import PagedBatch, Plans
from epd_kernels.triton.attention_plan import (
    PIECE,
    LayerShape,
    Plan,
    pieces_seen,
    plan_attention,
    sequence_of,
    window_start,
)
from epd_kernels.triton.launch import Launcher, aligned
from epd_kernels.triton.softmax import (
    LOG2_E,
    attend,
    emptied,
    empty_state,
    load_heads,
    merge,
    store_heads,
    store_result,
)


@triton.jit
def _load_slices(
    heads: tl.tensor,
    present: tl.tensor,
    SLICES: tl.constexpr,
    DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    """Tiles of one shape share their addresses, which saves registers."""
    slices: tl.tuple = ()
    for part in tl.static_range(SLICES):
        slices += (load_heads(heads + part * DIM, present, DIM, BODY, TAIL),)
    return slices


@triton.jit
def _walk(
    queries: tl.tuple,
    positions: tl.tensor,  # [rows]
    lasts: tl.tensor,  # [rows], the last position that each sees
    first_position: tl.tensor,
    pages: tl.tensor,  # this KV head's keys in block 0
    values_offset: tl.tensor,  # from a key to this program's slice of its value
    table: tl.tensor,
    block_stride: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    KEYS: tl.constexpr,
    HOISTS: tl.constexpr,
) -> tl.tuple:
    """The merged state of the positions from `begin` to `end`. No other is read.

    One loop crosses all the pieces, so that the pipeline of loads never drains between them.
    """
    ROWS: tl.constexpr = positions.shape[0]
    SLICES: tl.constexpr = len(queries)
    merged = empty_state(ROWS, BODY, TAIL)
    piece = empty_state(ROWS, BODY, TAIL)
    step = tl.arange(0, KEYS)
    for start in tl.range(begin // KEYS * KEYS, end, KEYS, disable_licm=not HOISTS):
        # The table is read some steps ahead of the keys. A vector that both loads used would wait
        # in registers for all those steps, so each load derives its own from `start`.
        sources = start + step
        listed, present = sources < end, step < end - start
        all_visible = start + KEYS <= first_position + 1
        hidden = None
        if WINDOW:
            listed &= sources >= begin
            present &= step >= begin - start
            all_visible &= start >= first_position + ROWS - WINDOW
            hidden = positions + 1 - WINDOW - start
        blocks = tl.load(table + sources // BLOCK_SIZE, mask=listed, other=0)
        in_block = step % BLOCK_SIZE if BLOCK_SIZE <= KEYS else step + start % BLOCK_SIZE
        heads = pages + blocks.to(tl.int64) * block_stride + in_block * (SLICES * DIM)
        keys = _load_slices(heads, present, SLICES, DIM, BODY, TAIL)
        values = load_heads(heads + values_offset, present, DIM, BODY, TAIL)
        if start % PIECE.value == 0:
            merged = merge(merged, piece, TAIL)
            piece = emptied(piece)
        visible = lasts + 1 - start
        piece = attend(piece, queries, keys, values, hidden, visible, all_visible, scale, TAIL)
    return merge(merged, piece, TAIL)


@triton.jit(
    do_not_specialize=[
        "query_starts",
        "context_lens",
        "block_tables",
        "last_visible",
        "job_starts",
        "slots",
        "sequences",
        "looks_ahead",
        "table_stride",
        "q_token_stride",
        "q_head_stride",
    ]
)
def paged_attention_kernel(
    q: tl.tensor,
    pool: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    block_tables: tl.tensor,
    last_visible: tl.tensor,  # or None; read if `looks_ahead`
    job_starts: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,  # scratch, float32 [slots, heads * SLICES, DIM]
    stats: tl.tensor,  # scratch, float32 [slots, heads * SLICES, 2]: peak and mass
    out: tl.tensor,
    scale: tl.float32,
    sequences: tl.int32,
    looks_ahead: tl.int32,
    block_stride: tl.int64,
    table_stride: tl.int32,
    q_token_stride: tl.int32,
    q_head_stride: tl.int32,
    WINDOW: tl.constexpr,  # 0 for none
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GRAIN: tl.constexpr,
    SLICES: tl.constexpr,
    DIM: tl.constexpr,  # of a slice
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    HOISTS: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP * SLICES
    PAGE: tl.constexpr = BLOCK_SIZE * SLICES * DIM
    total = tl.load(job_starts + sequences) * (KV_HEADS * SLICES)
    # Addresses hoisted out of this loop would take registers that the inner loop needs.
    for work in tl.range(tl.program_id(0), total, tl.num_programs(0), disable_licm=True):
        # A head's slices run side by side, so that they find each other's keys in L2.
        job, kv_head, part = work // (KV_HEADS * SLICES), work // SLICES % KV_HEADS, work % SLICES
        sequence = sequence_of(job, job_starts, sequences)
        job -= tl.load(job_starts + sequence)
        slot = tl.load(slots + sequence)
        first_query = tl.load(query_starts + sequence)
        query_len = tl.load(query_starts + sequence + 1) - first_query
        context_len = tl.load(context_lens + sequence)
        cached = context_len - query_len

        # The last tile has the most keys, so it starts first.
        tiles = (query_len * GROUP + ROWS - 1) // ROWS
        first_row = (tiles - 1 - job % tiles) * ROWS
        first_token = first_row // GROUP
        last_token = tl.minimum((first_row + ROWS - 1) // GROUP, query_len - 1)
        rows = first_row + tl.arange(0, ROWS)
        token, head = rows // GROUP, kv_head * GROUP + rows % GROUP
        present = token < query_len

        lasts, last = cached + token, cached + last_token
        if last_visible is not None:
            given, limits = query_len * looks_ahead, last_visible + first_query
            lasts = tl.maximum(lasts, tl.load(limits + token, mask=token < given, other=0))
            last = tl.maximum(last, tl.load(limits + last_token, mask=last_token < given, other=0))
        piece = job // tiles  # 0 unless the sequence is spread
        begin, end = (pieces_seen(context_len, query_len, WINDOW)[0] + piece) * PIECE, last + 1
        if slot >= 0:
            end = tl.minimum(end, begin + PIECE)
        if WINDOW:
            begin = tl.maximum(begin, window_start(cached + first_token, WINDOW))

        q_token = (first_query + token).to(tl.int64)
        q_heads = q + (q_token * q_token_stride + head.to(tl.int64) * q_head_stride) * GRAIN
        state = _walk(
            _load_slices(q_heads, present, SLICES, DIM, BODY, TAIL),
            cached + token,
            lasts,
            cached + first_token,
            pool + kv_head * PAGE,
            KV_HEADS * PAGE + part * DIM,
            block_tables + sequence.to(tl.int64) * table_stride,
            block_stride,
            begin,
            end,
            scale,
            WINDOW,
            BLOCK_SIZE,
            DIM,
            BODY,
            TAIL,
            KEYS,
            HOISTS,
        )
        index = token * HEADS + head * SLICES + part
        if slot >= 0:
            index += (slot + piece * query_len) * HEADS
            tl.store(stats + 2 * index, state[0], mask=present)
            tl.store(stats + 2 * index + 1, state[1], mask=present)
            store_heads(sums + index * DIM, present, state[2], state[3], DIM, TAIL)
        else:
            origin = out + first_query.to(tl.int64) * (HEADS * DIM)
            store_result(origin + index * DIM, present, state, DIM, TAIL)


@triton.jit(do_not_specialize=["query_starts", "context_lens", "sequences"])
def merge_pieces_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    merge_starts: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    sequences: tl.int32,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    for job in range(tl.program_id(0), tl.load(merge_starts + sequences), tl.num_programs(0)):
        sequence = sequence_of(job, merge_starts, sequences)
        slot = tl.load(slots + sequence)
        first_query = tl.load(query_starts + sequence)
        query_len = tl.load(query_starts + sequence + 1) - first_query
        row_count = query_len * HEADS
        _, pieces = pieces_seen(tl.load(context_lens + sequence), query_len, WINDOW)
        rows = (job - tl.load(merge_starts + sequence)) * ROWS + tl.arange(0, ROWS)
        present = rows < row_count
        state = empty_state(ROWS, BODY, TAIL)
        # Merges are serial; unrolling lets their loads be in flight together.
        for piece in tl.range(0, pieces, loop_unroll_factor=8):
            index = slot * HEADS + piece * row_count + rows
            peak = tl.load(stats + 2 * index, mask=present, other=0.0)
            mass = tl.load(stats + 2 * index + 1, mask=present, other=1.0)
            body, tail = load_heads(sums + index * DIM, present, DIM, BODY, TAIL)
            state = merge(state, (peak, mass, body, tail), TAIL)
        store_result(
            out + (first_query.to(tl.int64) * HEADS + rows) * DIM, present, state, DIM, TAIL
        )


def paged_attention(
    launch: Launcher,
    q: Tensor,
    pool: Tensor,
    batch: PagedBatch,
    scale: float,
    window: int | None,
    last_visible: Tensor | None,
    plans: Plans,
) -> Tensor:
    tokens, heads, dim = q.shape
    _, _, kv_heads, block_size, _ = pool.shape
    layer = LayerShape(tokens, heads, dim, kv_heads, block_size, window or 0, q.dtype)
    plan: Plan | None = plans.get((batch, layer))
    if plan is None:
        plan = plans[batch, layer] = plan_attention(launch, batch, layer)

    looks_ahead = last_visible is not None
    if window and not looks_ahead:
        # A sliding layer may get `last_visible` in some steps only, and must keep its binary.
        # Other layers have no registers to spare for that.
        last_visible = plan.slots
    out = q.new_empty((tokens, heads, dim))
    q, q_strides = aligned(q)
    launch(
        paged_attention_kernel,
        (plan.programs,),
        q,
        pool,
        batch.query_starts,
        batch.context_lens,
        batch.block_tables,
        last_visible,
        plan.job_starts,
        plan.slots,
        plan.sums,
        plan.stats,
        out,
        scale * LOG2_E,
        plan.sequences,
        int(looks_ahead),
        pool.stride(0),
        batch.block_tables.stride(0),
        *q_strides,
        **plan.constants,
    )
    launch(
        merge_pieces_kernel,
        (plan.merge_programs,),
        batch.query_starts,
        batch.context_lens,
        plan.merge_starts,
        plan.slots,
        plan.sums,
        plan.stats,
        out,
        plan.sequences,
        **plan.merge_constants,
    )
    return out
