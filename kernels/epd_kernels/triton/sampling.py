"""Sampling without a sort: find each row's cutoff, race the tokens above it, pick the winner.

Settings are read on the device, so one captured graph serves any mix of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import SamplingBatch
from epd_kernels.triton.arithmetic import log1p
from epd_kernels.triton.launch import Launcher, aligned, ceil_pow2
from epd_kernels.triton.ranking import (
    FLOAT_MAX,
    NO_RANK,
    comparable,
    from_ordinal,
    ordinal,
    rank,
    token_of,
    vocabulary_shape,
)


@triton.jit
def _load_piece(
    logits: tl.tensor, start: tl.tensor, count: tl.tensor, PIECE: tl.constexpr
) -> tl.tensor:
    index = start + tl.arange(0, PIECE)
    return comparable(tl.load(logits + index, mask=index < count, other=float("-inf")))


@triton.jit
def _weight_from(
    threshold: tl.tensor,
    logits: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,  # None to count the tokens instead
    PIECE: tl.constexpr,
) -> tl.tensor:
    """The weight of the logits at or above `threshold`, none of which is NaN."""
    lanes = tl.full((PIECE,), 0.0, tl.float32)
    for start in range(0, count, PIECE):
        index = start + tl.arange(0, PIECE)
        x = tl.load(logits + index, mask=index < count, other=float("-inf"))
        weight = 1.0 if temperature is None else tl.exp((x - peak) / temperature)
        lanes += tl.where(x >= threshold, weight, 0.0)
    return tl.sum(lanes, 0)


@triton.jit
def _threshold_for(
    target: tl.tensor,
    floor: tl.tensor,
    logits: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """The largest float from `floor` to `peak` that keeps a weight of `target`, by bisection."""
    low, high = ordinal(floor), ordinal(peak)
    while low < high:
        middle = (low + high + 1) >> 1
        enough = (
            _weight_from(from_ordinal(middle), logits, count, peak, temperature, PIECE) >= target
        )
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - 1)
    return from_ordinal(low)


@triton.jit
def _shortlist(
    logits: tl.tensor,
    floor: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """Copy the logits at or above a finite `floor` to `out` in token order, and count them."""
    # Counted in short runs, because Triton 3.6 spills in one scan of a whole piece.
    RUN: tl.constexpr = 8 if PIECE >= 8 else 1
    count = 0
    for start in range(0, VOCABULARY, PIECE):
        x = tl.reshape(_load_piece(logits, start, VOCABULARY, PIECE), (PIECE // RUN, RUN))
        kept = (x >= floor).to(tl.int32)
        in_run = tl.sum(kept, 1)
        before = tl.cumsum(in_run, 0) - in_run
        tl.store(out + count + before[:, None] + tl.cumsum(kept, 1) - 1, x, mask=x >= floor)
        count += tl.sum(in_run, 0)
    tl.debug_barrier()  # other threads read what this one stored
    return count


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "logits_stride"])
def cutoff_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    shortlist: tl.tensor,  # scratch, float32 [rows, PIECES * PIECE]
    bounds: tl.tensor,  # out, float32 [rows, 2]: the largest logit, and the least that is kept
    logits_stride: tl.int32,
    VOCABULARY: tl.constexpr,
    GRAIN: tl.constexpr,
    PIECE: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Bisection reads its input 32 times, so a cheap floor first cuts the row to a shortlist."""
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(temperatures + row)
    if temperature == 0:
        return
    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    logits += row * logits_stride * GRAIN
    shortlist += row * (PIECES * PIECE)

    lane_peaks = tl.full((PIECE,), -FLOAT_MAX, tl.float32)
    for start in tl.range(0, VOCABULARY, PIECE, loop_unroll_factor=4):
        lane_peaks = tl.maximum(lane_peaks, _load_piece(logits, start, VOCABULARY, PIECE))
    peak = tl.max(lane_peaks, 0)

    cutoff = tl.full((), -FLOAT_MAX, tl.float32)
    by_count = (top_k > 0) & (top_k < VOCABULARY)
    if by_count | (top_p < 1):
        mass = 0.0
        if by_count:
            # Each lane's peak is another token, so k of them bound the k-th logit from below.
            tl.store(shortlist + tl.arange(0, PIECE), lane_peaks)
            tl.debug_barrier()
            cutoff = _threshold_for(top_k, cutoff, shortlist, PIECE, peak, None, PIECE)
            tl.debug_barrier()
        else:
            lanes = tl.full((PIECE,), 0.0, tl.float32)
            for start in tl.range(0, VOCABULARY, PIECE, loop_unroll_factor=4):
                lanes += tl.exp(
                    (_load_piece(logits, start, VOCABULARY, PIECE) - peak) / temperature
                )
            mass = tl.sum(lanes, 0)
            # All the tokens below this floor weigh less than half of what top_p drops.
            floor = peak + temperature * tl.log((1 - top_p) * mass / (2 * VOCABULARY))
            cutoff = tl.maximum(cutoff, floor)

        count = _shortlist(logits, cutoff, shortlist, VOCABULARY, PIECE)
        if by_count:
            cutoff = _threshold_for(top_k, cutoff, shortlist, count, peak, None, PIECE)
            mass = _weight_from(cutoff, shortlist, count, peak, temperature, PIECE)
        if top_p < 1:
            cutoff = _threshold_for(
                top_p * mass, cutoff, shortlist, count, peak, temperature, PIECE
            )
    tl.store(bounds + 2 * row, peak)
    tl.store(bounds + 2 * row + 1, cutoff)


@triton.jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise that `SamplingBatch` defines."""
    z = key.to(tl.uint64, bitcast=True) + (tokens + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    z ^= z >> 31
    u = tl.minimum(((z >> 1).to(tl.float32) + 0.5) * 2.0**-63, 1 - 2.0**-24)
    return -tl.log(-log1p(-u))


@triton.jit(do_not_specialize=["temperatures", "min_ps", "noise_keys", "logits_stride"])
def race_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    noise_keys: tl.tensor,
    bounds: tl.tensor,
    leaders: tl.tensor,  # out, int64 [rows, PIECES]: each piece's best rank
    logits_stride: tl.int32,
    VOCABULARY: tl.constexpr,
    GRAIN: tl.constexpr,
    PIECE: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    row, piece = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = piece * PIECE + tl.arange(0, PIECE)
    # Lanes past the vocabulary score minus infinity, and lose even a tie to token 0.
    scores = _load_piece(logits + row * logits_stride * GRAIN, piece * PIECE, VOCABULARY, PIECE)
    temperature = tl.load(temperatures + row)
    if temperature != 0:
        peak, cutoff = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
        scaled = (scores - peak) / temperature
        kept = (scores >= cutoff) & (scaled >= tl.log(tl.load(min_ps + row)))
        scores = tl.where(kept, scaled + _gumbel(tl.load(noise_keys + row), tokens), float("-inf"))
    tl.store(leaders + row * PIECES + piece, tl.max(rank(scores, tokens), 0))


@triton.jit
def pick_kernel(
    leaders: tl.tensor, out: tl.tensor, PIECES: tl.constexpr, LANES: tl.constexpr
) -> None:
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    ranks = tl.load(leaders + row * PIECES + lanes, mask=lanes < PIECES, other=NO_RANK)
    tl.store(out + row, token_of(tl.max(ranks, 0)))


def sample(launch: Launcher, logits: Tensor, batch: SamplingBatch) -> Tensor:
    rows, vocabulary = logits.shape
    shape = vocabulary_shape(vocabulary)
    pieces = shape["PIECES"]
    logits, (stride,) = aligned(logits)
    shortlist = logits.new_empty((rows, pieces * shape["PIECE"]))
    bounds = logits.new_empty((rows, 2))
    leaders = logits.new_empty((rows, pieces), dtype=torch.int64)
    tokens = logits.new_empty(rows, dtype=torch.int32)

    filters = (batch.temperature, batch.top_k, batch.top_p)
    # Unless told that it may use all of a multiprocessor's registers, ptxas takes half and spills.
    budget = {"num_warps": 16, "maxnreg": 128}
    launch(cutoff_kernel, (rows,), logits, *filters, shortlist, bounds, stride, **shape, **budget)
    draw = (batch.temperature, batch.min_p, batch.noise_keys)
    launch(
        race_kernel, (rows, pieces), logits, *draw, bounds, leaders, stride, **shape, num_warps=16
    )
    launch(
        pick_kernel, (rows,), leaders, tokens, PIECES=pieces, LANES=ceil_pow2(pieces), num_warps=1
    )
    return tokens
