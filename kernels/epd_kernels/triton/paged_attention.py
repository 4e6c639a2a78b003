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
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import PagedBatch
from epd_kernels.triton.launch import Launcher, aligned, ceil_div, grain
from epd_kernels.triton.softmax import (
    LOG2_E,
    attend,
    emptied,
    empty_state,
    head_shape,
    load_heads,
    merge,
    store_heads,
    store_result,
)
from epd_kernels.triton.tiles import tiles_for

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
        pieces = (tl.load(context_lens + sequence, mask=present, other=0) + PIECE - 1) // PIECE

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
def _walk(
    queries: tl.tuple,
    positions: tl.tensor,  # [rows]
    first_position: tl.tensor,
    pages: tl.tensor,  # this KV head's keys in block 0
    table: tl.tensor,
    block_stride: tl.tensor,
    begin: tl.tensor,  # the start of a piece
    end: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The merged state of the positions from `begin` to `end`.

    One loop crosses all the pieces, so that the pipeline of loads never drains between them.
    """
    ROWS: tl.constexpr = positions.shape[0]
    merged = empty_state(ROWS, BODY, TAIL)
    piece = empty_state(ROWS, BODY, TAIL)
    for start in range(begin, end, KEYS):
        sources = start + tl.arange(0, KEYS)
        present = sources < end
        blocks = tl.load(table + sources // BLOCK_SIZE, mask=present, other=0)
        heads = pages + blocks.to(tl.int64) * block_stride + sources % BLOCK_SIZE * DIM
        keys = load_heads(heads, present, DIM, BODY, TAIL)
        values = load_heads(heads + KV_HEADS * BLOCK_SIZE * DIM, present, DIM, BODY, TAIL)
        if start % PIECE.value == 0:
            merged = merge(merged, piece, TAIL)
            piece = emptied(piece)
        all_visible = start + KEYS <= first_position + 1
        piece = attend(
            piece, queries, keys, values, positions + 1 - start, all_visible, scale, TAIL
        )
    return merge(merged, piece, TAIL)


@triton.jit(
    do_not_specialize=[
        "query_starts",
        "context_lens",
        "block_tables",
        "job_starts",
        "slots",
        "sequences",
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
    job_starts: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,  # scratch, float32 [slots, heads, DIM]
    stats: tl.tensor,  # scratch, float32 [slots, heads, 2]: peak and mass
    out: tl.tensor,
    scale: tl.float32,
    sequences: tl.int32,
    block_stride: tl.int64,
    table_stride: tl.int32,
    q_token_stride: tl.int32,
    q_head_stride: tl.int32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GRAIN: tl.constexpr,
    DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP
    work = tl.program_id(0)
    total = tl.load(job_starts + sequences) * KV_HEADS
    # Addresses hoisted out of this loop would take registers that the inner loop needs.
    while tl.condition(work < total, disable_licm=True):
        job, kv_head = work // KV_HEADS, work % KV_HEADS
        sequence = _sequence_of(job, job_starts, sequences)
        job -= tl.load(job_starts + sequence)
        slot = tl.load(slots + sequence)
        first_query = tl.load(query_starts + sequence)
        query_len = tl.load(query_starts + sequence + 1) - first_query
        cached = tl.load(context_lens + sequence) - query_len

        # The last tile has the most keys, so it starts first.
        tiles = (query_len * GROUP + ROWS - 1) // ROWS
        first_row = (tiles - 1 - job % tiles) * ROWS
        piece = job // tiles
        end = cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, query_len)
        if slot >= 0:
            end = tl.minimum(end, (piece + 1) * PIECE)

        rows = first_row + tl.arange(0, ROWS)
        token, head = rows // GROUP, kv_head * GROUP + rows % GROUP
        present = token < query_len
        q_token = (first_query + token).to(tl.int64)
        q_heads = q + (q_token * q_token_stride + head.to(tl.int64) * q_head_stride) * GRAIN
        state = _walk(
            load_heads(q_heads, present, DIM, BODY, TAIL),
            cached + token,
            cached + first_row // GROUP,
            pool + kv_head * (BLOCK_SIZE * DIM),
            block_tables + sequence.to(tl.int64) * table_stride,
            block_stride,
            piece * PIECE,
            end,
            scale,
            KV_HEADS,
            BLOCK_SIZE,
            DIM,
            BODY,
            TAIL,
            KEYS,
        )
        index = token * HEADS + head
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
    row_count = (tl.load(query_starts + sequence + 1) - first_query) * HEADS
    pieces = (tl.load(context_lens + sequence) + PIECE - 1) // PIECE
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


def paged_attention(
    launch: Launcher, q: Tensor, pool: Tensor, batch: PagedBatch, scale: float
) -> Tensor:
    tokens, heads, dim = q.shape
    _, _, kv_heads, block_size, _ = pool.shape
    sequences, group, shape = len(batch.context_lens), heads // kv_heads, head_shape(dim)
    tiles = tiles_for(launch.capability, q.dtype)
    tile = tiles.prefill if batch.max_query_len >= PREFILL_QUERIES else tiles.decode
    lengths = (batch.query_starts, batch.context_lens)

    max_pieces = ceil_div(batch.max_context_len, PIECE.value)
    spread_queries = min(batch.max_query_len, SPREAD_QUERIES.value)
    most_slots = min(tokens, sequences * spread_queries) * max_pieces
    room = max(1, min(most_slots, SCRATCH_BYTES // (4 * heads * (dim + 2))))
    sums = q.new_empty((room, heads, dim), dtype=torch.float32)
    stats = q.new_empty((room, heads, 2), dtype=torch.float32)
    job_starts = q.new_empty(sequences + 1, dtype=torch.int32)
    slots = q.new_empty(sequences, dtype=torch.int32)
    launch(
        plan_kernel, (1,), *lengths, job_starts, slots, sequences, room, GROUP=group, ROWS=tile.rows
    )

    # Programs stride over the jobs, so any number is correct: take one for each tile, and as
    # many more for pieces as keep the card full.
    tile_programs = ((tokens * group - sequences) // tile.rows + sequences) * kv_heads
    full_card = _PROGRAMS_PER_MULTIPROCESSOR * launch.multiprocessors
    out = q.new_empty(q.shape)
    q, q_strides = aligned(q)
    launch(
        paged_attention_kernel,
        (max(tile_programs, min(tile_programs * max_pieces, full_card)),),
        q,
        pool,
        *lengths,
        batch.block_tables,
        job_starts,
        slots,
        sums,
        stats,
        out,
        scale * LOG2_E,
        sequences,
        pool.stride(0),
        batch.block_tables.stride(0),
        *q_strides,
        KV_HEADS=kv_heads,
        GROUP=group,
        BLOCK_SIZE=block_size,
        GRAIN=grain(dim),
        **shape,
        ROWS=tile.rows,
        KEYS=tiles.attention_step,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    launch(
        merge_pieces_kernel,
        (sequences, min(ceil_div(spread_queries * heads, _MERGE_ROWS), _MERGE_PROGRAMS)),
        *lengths,
        slots,
        sums,
        stats,
        out,
        HEADS=heads,
        **shape,
        ROWS=_MERGE_ROWS,
    )
    return out
