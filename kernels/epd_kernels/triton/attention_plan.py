"""Who computes what in paged attention. One plan serves all of a step's layers of one shape.

A row's keys are cut into pieces of `PIECE` positions, counted from position 0. Each piece is
reduced from an empty state, and the pieces are merged from first to last. Who does that is free:

- A sequence with many queries fills the card with its rows. One program walks all the pieces of a
  tile of rows, and merges them in registers.
- A sequence with few queries is *spread*: each piece has a program of its own, which leaves its
  state in scratch memory, and a second kernel merges those. Scratch is bounded, and a sequence
  that finds none left is walked instead.

A small kernel lists the jobs from the real lengths, and programs stride over them. So a graph
captured for the longest context and the most sequences does no more work than its batch needs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import PagedBatch
from epd_kernels.triton.launch import Launcher, ceil_div, ceil_pow2, grain
from epd_kernels.triton.softmax import MAX_VALUE_DIM, head_shape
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
_MERGE_ROWS = tl.constexpr(4)


@triton.jit
def window_start(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit
def pieces_seen(context_len: tl.tensor, query_len: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    """The first piece that any of a sequence's queries sees, and how many they see."""
    first = window_start(context_len - query_len, WINDOW) // PIECE
    return first, (context_len + PIECE - 1) // PIECE - first


@triton.jit
def sequence_of(job: tl.tensor, job_starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    sequence = 0
    for first in range(0, sequences, _SCAN):
        index = first + tl.arange(0, _SCAN)
        ends = tl.load(job_starts + index + 1, mask=index < sequences, other=job + 1)
        sequence += tl.sum((ends <= job).to(tl.int32), 0)
    return sequence


@triton.jit(do_not_specialize=["query_starts", "context_lens", "sequences", "room"])
def plan_kernel(
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    job_starts: tl.tensor,  # out, as in `Plan`, and so are the next two
    merge_starts: tl.tensor,
    slots: tl.tensor,
    sequences: tl.int32,
    room: tl.int32,  # slots of scratch
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tl.store(job_starts, 0)
    tl.store(merge_starts, 0)
    jobs_before = 0
    merges_before = 0
    slots_before = 0
    for first in range(0, sequences, _SCAN):
        sequence = first + tl.arange(0, _SCAN)
        present = sequence < sequences
        queries = tl.load(query_starts + sequence + 1, mask=present, other=0)
        queries -= tl.load(query_starts + sequence, mask=present, other=0)
        contexts = tl.load(context_lens + sequence, mask=present, other=0)
        _, pieces = pieces_seen(contexts, queries, WINDOW)

        spread = (pieces > 1) & (queries <= SPREAD_QUERIES) & (queries * pieces <= room)
        wanted = tl.where(spread, queries * pieces, 0)
        slot_ends = slots_before + tl.cumsum(wanted, 0)
        spread &= slot_ends <= room
        jobs = (queries * GROUP + ROWS - 1) // ROWS * tl.where(spread, pieces, 1)
        merges = tl.where(spread, (queries * HEADS + _MERGE_ROWS - 1) // _MERGE_ROWS, 0)
        tl.store(slots + sequence, tl.where(spread, slot_ends - wanted, -1), mask=present)
        tl.store(job_starts + sequence + 1, jobs_before + tl.cumsum(jobs, 0), mask=present)
        tl.store(merge_starts + sequence + 1, merges_before + tl.cumsum(merges, 0), mask=present)
        slots_before += tl.sum(wanted, 0)
        jobs_before += tl.sum(jobs, 0)
        merges_before += tl.sum(merges, 0)


class LayerShape(NamedTuple):
    """All that a plan depends on, besides its batch."""

    tokens: int
    heads: int
    dim: int
    kv_heads: int
    block_size: int
    window: int  # 0 for none
    dtype: torch.dtype


@dataclass(frozen=True)
class Plan:
    """Layers run one after another, so they can share the scratch memory too."""

    sequences: int
    job_starts: Tensor  # int32 [sequences + 1]; a job is a tile of rows, or one piece of one
    merge_starts: Tensor  # int32 [sequences + 1]; a merge is a few rows of a spread sequence
    slots: Tensor  # int32 [sequences], the first slot of scratch, or -1 if not spread
    sums: Tensor  # float32 [slots, heads, dim]; a slot holds a token's states for a piece
    stats: Tensor  # float32 [slots, heads * slices, 2]: peak and mass
    programs: int
    constants: dict[str, Any]
    merge_programs: int
    merge_constants: dict[str, Any]


def _tiles_and_slices(launch: Launcher, dtype: torch.dtype, dim: int) -> tuple[PagedTiles, int]:
    slices = ceil_pow2(ceil_div(dim, MAX_VALUE_DIM))
    if dim % slices:
        raise ValueError(f"the triton kernels cannot cut a head of {dim} into {slices} equal parts")
    for largest, tiles in tiles_for(launch.capability, dtype).paged.items():
        if dim <= largest:
            return tiles, slices
    raise ValueError(f"the triton kernels take heads of up to {largest} elements, not {dim}")


def plan_attention(launch: Launcher, batch: PagedBatch, layer: LayerShape) -> Plan:
    tokens, heads, dim, kv_heads, block_size, window, dtype = layer
    tiles, slices = _tiles_and_slices(launch, dtype, dim)
    tile = tiles.prefill if batch.max_query_len >= PREFILL_QUERIES else tiles.decode
    sequences, group, sliced_heads = len(batch.context_lens), heads // kv_heads, heads * slices

    spread_queries = min(batch.max_query_len, SPREAD_QUERIES.value)
    spread_tokens = min(tokens, sequences * spread_queries)
    max_pieces = ceil_div(batch.max_context_len, PIECE.value)
    if window:
        max_pieces = min(max_pieces, ceil_div(window + spread_queries, PIECE.value) + 1)
    slot_bytes = 4 * heads * (dim + 2 * slices)
    room = max(1, min(spread_tokens * max_pieces, SCRATCH_BYTES // slot_bytes))

    # Any number of programs is correct: take one for each tile, and as many more for pieces as
    # keep the card full.
    occupied = min(sequences, tokens)
    tile_programs = ((tokens * group - occupied) // tile.rows + occupied) * kv_heads * slices
    full_card = _PROGRAMS_PER_MULTIPROCESSOR * launch.multiprocessors
    new, shared = batch.context_lens.new_empty, {"WINDOW": window, **head_shape(dim // slices)}
    plan = Plan(
        sequences,
        job_starts=new(sequences + 1),
        merge_starts=new(sequences + 1),
        slots=new(sequences),
        sums=new((room, heads, dim), dtype=torch.float32),
        stats=new((room, sliced_heads, 2), dtype=torch.float32),
        programs=max(tile_programs, min(tile_programs * max_pieces, full_card)),
        constants={
            **shared,
            "KV_HEADS": kv_heads,
            "GROUP": group,
            "BLOCK_SIZE": block_size,
            "GRAIN": grain(dim),
            "SLICES": slices,
            "ROWS": tile.rows,
            "KEYS": tiles.step,
            "HOISTS": tile.hoists,
            "maxnreg": tile.registers,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        },
        merge_programs=min(spread_tokens * ceil_div(sliced_heads, _MERGE_ROWS.value), full_card),
        merge_constants={
            **shared,
            "HEADS": sliced_heads,
            "ROWS": _MERGE_ROWS.value,
            "maxnreg": 128,  # or ptxas aims for 64, and spills
        },
    )
    launch(
        plan_kernel,
        (1,),
        batch.query_starts,
        batch.context_lens,
        plan.job_starts,
        plan.merge_starts,
        plan.slots,
        sequences,
        room,
        WINDOW=window,
        GROUP=group,
        HEADS=sliced_heads,
        ROWS=tile.rows,
    )
    return plan
