"""Causal attention over the KV pool, for prefill and decode alike.

A row's keys are cut into pieces of `PIECE` positions, counted from position 0. Each piece is
reduced from an empty state, and the pieces are merged from first to last. Who does that is free:

- A sequence with many queries fills the card with its rows. One program walks all the pieces of a
  tile of rows, and merges them in registers.
- A sequence with few queries is *spread*: each piece has a program of its own, which leaves its
  state in scratch memory, and a second kernel merges those. Scratch is bounded, and a sequence
  that finds none left is walked instead.

A small kernel plans this from the real lengths, so a graph captured for the longest context does
no more work than its batch needs. The rows of a tile are the (token, query head) pairs of one KV
head, so a group of any size shares each load of K and V.

A window only leaves out steps and pieces, which stay where they are. The sums of a head of more
than 128 elements do not fit in registers, so its values are cut into *slices*. Each has a program
that computes the whole scores, and is from there on a head of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import PagedBatch
from epd_kernels.triton.launch import Launcher, aligned, ceil_div, ceil_pow2, grain
from epd_kernels.triton.softmax import (
    LOG2_E,
    MAX_VALUE_DIM,
    attend,
    emptied,
    empty_state,
    head_shape,
    load_heads,
    merge,
    store_heads,
    store_result,
)
from epd_kernels.triton.tiles import PagedTiles, tiles_for

PIECE = tl.constexpr(512)
"""Positions in a piece. Unlike the settings below, it is part of the bits."""

SPREAD_QUERIES = tl.constexpr(64)
"""The most queries that a spread sequence has."""

SCRATCH_BYTES = 64 << 20

PREFILL_QUERIES = 16
"""The `max_query_len` from which the larger tile is used."""

_SCAN = tl.constexpr(256)  # sequences read at once
_PROGRAMS_PER_MULTIPROCESSOR = 8
_MERGE_ROWS = 4
_MERGE_PROGRAMS = 64  # for one sequence


@triton.jit
def _window_start(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit
def _pieces(context_len: tl.tensor, query_len: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    """The first piece that any of a sequence's queries sees, and how many they see."""
    first = _window_start(context_len - query_len, WINDOW) // PIECE
    return first, (context_len + PIECE - 1) // PIECE - first


@triton.jit(
    do_not_specialize=["query_starts", "context_lens", "job_starts", "slots", "sequences", "room"]
)
def plan_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    job_starts: tl.tensor,  # out [sequences + 1]; a job is a tile of rows, or one piece of one
    slots: tl.tensor,  # out [sequences], the first slot of scratch, or -1 if not spread
    sequences: tl.int32,
    room: tl.int32,  # slots of scratch; one holds a token's states for a piece
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tl.store(job_starts, 0)
    jobs_before = 0
    slots_before = 0
    for first in range(0, sequences, _SCAN):
        sequence = first + tl.arange(0, _SCAN)
        present = sequence < sequences
        queries = tl.load(query_starts + sequence + 1, mask=present, other=0)
        queries -= tl.load(query_starts + sequence, mask=present, other=0)
        contexts = tl.load(context_lens + sequence, mask=present, other=0)
        _, pieces = _pieces(contexts, queries, WINDOW)

        spread = (pieces > 1) & (queries <= SPREAD_QUERIES) & (queries * pieces <= room)
        wanted = tl.where(spread, queries * pieces, 0)
        slot_ends = slots_before + tl.cumsum(wanted, 0)
        spread &= slot_ends <= room
        jobs = (queries * GROUP + ROWS - 1) // ROWS * tl.where(spread, pieces, 1)
        tl.store(slots + sequence, tl.where(spread, slot_ends - wanted, -1), mask=present)
        tl.store(job_starts + sequence + 1, jobs_before + tl.cumsum(jobs, 0), mask=present)
        slots_before += tl.sum(wanted, 0)
        jobs_before += tl.sum(jobs, 0)


@triton.jit
def _sequence_of(job: tl.tensor, job_starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    sequence = 0
    for first in range(0, sequences, _SCAN):
        index = first + tl.arange(0, _SCAN)
        ends = tl.load(job_starts + index + 1, mask=index < sequences, other=job + 1)
        sequence += tl.sum((ends <= job).to(tl.int32), 0)
    return sequence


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
) -> tl.tuple:
    """The merged state of the positions from `begin` to `end`. No other is read.

    One loop crosses all the pieces, so that the pipeline of loads never drains between them.
    """
    ROWS: tl.constexpr = positions.shape[0]
    SLICES: tl.constexpr = len(queries)
    merged = empty_state(ROWS, BODY, TAIL)
    piece = empty_state(ROWS, BODY, TAIL)
    for start in range(begin // KEYS * KEYS, end, KEYS):
        sources = start + tl.arange(0, KEYS)
        present = sources < end
        all_visible = start + KEYS <= first_position + 1
        hidden = None
        if WINDOW:
            present &= sources >= begin
            all_visible &= start >= first_position + ROWS - WINDOW
            hidden = positions + 1 - WINDOW - start
        blocks = tl.load(table + sources // BLOCK_SIZE, mask=present, other=0)
        heads = pages + blocks.to(tl.int64) * block_stride + sources % BLOCK_SIZE * (SLICES * DIM)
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
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP * SLICES
    PAGE: tl.constexpr = BLOCK_SIZE * SLICES * DIM
    work = tl.program_id(0)
    total = tl.load(job_starts + sequences) * (KV_HEADS * SLICES)
    # Addresses hoisted out of this loop would take registers that the inner loop needs.
    while tl.condition(work < total, disable_licm=True):
        # A head's slices run side by side, so that they find each other's keys in L2.
        job, kv_head, part = work // (KV_HEADS * SLICES), work // SLICES % KV_HEADS, work % SLICES
        sequence = _sequence_of(job, job_starts, sequences)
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
        begin, end = (_pieces(context_len, query_len, WINDOW)[0] + piece) * PIECE, last + 1
        if slot >= 0:
            end = tl.minimum(end, begin + PIECE)
        if WINDOW:
            begin = tl.maximum(begin, _window_start(cached + first_token, WINDOW))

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
        work += tl.num_programs(0)


@triton.jit(do_not_specialize=["query_starts", "context_lens", "slots"])
def merge_pieces_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    slot = tl.load(slots + sequence)
    if slot < 0:
        return
    first_query = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - first_query
    row_count = query_len * HEADS
    _, pieces = _pieces(tl.load(context_lens + sequence), query_len, WINDOW)
    for first_row in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        rows = first_row + tl.arange(0, ROWS)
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


def _tiles_and_slices(launch: Launcher, dtype: torch.dtype, dim: int) -> tuple[PagedTiles, int]:
    slices = ceil_pow2(ceil_div(dim, MAX_VALUE_DIM))
    if dim % slices:
        raise ValueError(f"the triton kernels cannot cut a head of {dim} into {slices} equal parts")
    for largest, tiles in tiles_for(launch.capability, dtype).paged.items():
        if dim <= largest:
            return tiles, slices
    raise ValueError(f"the triton kernels take heads of up to {largest} elements, not {dim}")


def paged_attention(
    launch: Launcher,
    q: Tensor,
    pool: Tensor,
    batch: PagedBatch,
    scale: float,
    window: int | None,
    last_visible: Tensor | None,
) -> Tensor:
    tokens, heads, dim = q.shape
    _, _, kv_heads, block_size, _ = pool.shape
    tiles, slices = _tiles_and_slices(launch, q.dtype, dim)
    sequences, group, shape = len(batch.context_lens), heads // kv_heads, head_shape(dim // slices)
    tile = tiles.prefill if batch.max_query_len >= PREFILL_QUERIES else tiles.decode
    lengths = (batch.query_starts, batch.context_lens)

    spread_queries = min(batch.max_query_len, SPREAD_QUERIES.value)
    max_pieces = ceil_div(batch.max_context_len, PIECE.value)
    if window:
        max_pieces = min(max_pieces, ceil_div(window + spread_queries, PIECE.value) + 1)
    most_slots = min(tokens, sequences * spread_queries) * max_pieces
    room = max(1, min(most_slots, SCRATCH_BYTES // (4 * heads * (dim + 2 * slices))))
    sums = q.new_empty((room, heads, dim), dtype=torch.float32)
    stats = q.new_empty((room, heads * slices, 2), dtype=torch.float32)
    job_starts = q.new_empty(sequences + 1, dtype=torch.int32)
    slots = q.new_empty(sequences, dtype=torch.int32)
    launch(
        plan_kernel,
        (1,),
        *lengths,
        job_starts,
        slots,
        sequences,
        room,
        WINDOW=window or 0,
        GROUP=group,
        ROWS=tile.rows,
    )

    # Programs stride over the jobs, so any number is correct: take one for each tile, and as
    # many more for pieces as keep the card full.
    tile_programs = ((tokens * group - sequences) // tile.rows + sequences) * kv_heads * slices
    full_card = _PROGRAMS_PER_MULTIPROCESSOR * launch.multiprocessors
    looks_ahead = last_visible is not None
    if window and not looks_ahead:
        # A sliding layer may get `last_visible` in some steps only, and must keep its binary.
        # Other layers have no registers to spare for that.
        last_visible = slots
    out = q.new_empty(q.shape)
    q, q_strides = aligned(q)
    launch(
        paged_attention_kernel,
        (max(tile_programs, min(tile_programs * max_pieces, full_card)),),
        q,
        pool,
        *lengths,
        batch.block_tables,
        last_visible,
        job_starts,
        slots,
        sums,
        stats,
        out,
        scale * LOG2_E,
        sequences,
        int(looks_ahead),
        pool.stride(0),
        batch.block_tables.stride(0),
        *q_strides,
        WINDOW=window or 0,
        KV_HEADS=kv_heads,
        GROUP=group,
        BLOCK_SIZE=block_size,
        GRAIN=grain(dim),
        SLICES=slices,
        **shape,
        ROWS=tile.rows,
        KEYS=tiles.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    launch(
        merge_pieces_kernel,
        (sequences, min(ceil_div(spread_queries * heads * slices, _MERGE_ROWS), _MERGE_PROGRAMS)),
        *lengths,
        slots,
        sums,
        stats,
        out,
        WINDOW=window or 0,
        HEADS=heads * slices,
        **shape,
        ROWS=_MERGE_ROWS,
    )
    return out
