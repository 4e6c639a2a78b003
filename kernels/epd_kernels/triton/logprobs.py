"""Log-softmax at chosen tokens and at the largest entries, from fixed pieces of the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import MAX_TOP_LOGPROBS, Logprobs
from epd_kernels.triton.launch import Launcher, aligned, ceil_pow2
from epd_kernels.triton.ranking import (
    FLOAT_MAX,
    NO_RANK,
    comparable,
    rank,
    token_of,
    vocabulary_shape,
)

_TOP_LANES = tl.constexpr(ceil_pow2(MAX_TOP_LOGPROBS))


@triton.jit
def _best(ranks: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The `top` largest of `ranks` in order, and `NO_RANK` in the lanes after them."""
    best = tl.full((_TOP_LANES,), NO_RANK, tl.int64)
    for place in range(top):
        leader = tl.max(ranks, 0)
        best = tl.where(tl.arange(0, _TOP_LANES) == place, leader, best)
        ranks = tl.where(ranks == leader, NO_RANK, ranks)
    return best


@triton.jit(do_not_specialize=["logits_stride", "top"])
def logprob_pieces_kernel(
    logits: tl.tensor,
    stats: tl.tensor,  # out, float32 [rows, PIECES, 2]: peak and mass
    leaders: tl.tensor,  # out, int64 [rows, PIECES, _TOP_LANES]
    logits_stride: tl.int32,
    top: tl.int32,
    VOCABULARY: tl.constexpr,
    GRAIN: tl.constexpr,
    PIECE: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    index = row * PIECES + tl.program_id(1)
    tokens = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    logits += row * logits_stride * GRAIN
    x = tl.load(logits + tokens, mask=tokens < VOCABULARY, other=float("-inf"))
    ordered = comparable(x)
    peak = tl.maximum(tl.max(ordered, 0), -FLOAT_MAX)
    tl.store(stats + 2 * index, peak)
    tl.store(stats + 2 * index + 1, tl.sum(tl.exp(x - peak), 0))
    best = _best(rank(ordered, tokens), top)
    tl.store(leaders + index * _TOP_LANES + tl.arange(0, _TOP_LANES), best)


@triton.jit(do_not_specialize=["tokens", "logits_stride", "top"])
def logprobs_kernel(
    logits: tl.tensor,
    tokens: tl.tensor,
    stats: tl.tensor,
    leaders: tl.tensor,
    chosen: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    logits_stride: tl.int32,
    top: tl.int32,
    GRAIN: tl.constexpr,
    PIECES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, pieces = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    logits += row * logits_stride * GRAIN
    stats += 2 * (row * PIECES + pieces)
    peaks = tl.load(stats, mask=pieces < PIECES, other=-FLOAT_MAX)
    masses = tl.load(stats + 1, mask=pieces < PIECES, other=0.0)
    peak = tl.max(peaks, 0)
    log_mass = tl.log(tl.sum(masses * tl.exp(peaks - peak), 0))
    tl.store(chosen + row, tl.load(logits + tl.load(tokens + row)) - peak - log_mass)

    entries = tl.arange(0, LANES * _TOP_LANES)
    leaders += row * (PIECES * _TOP_LANES) + entries
    ids = token_of(_best(tl.load(leaders, mask=entries < PIECES * _TOP_LANES, other=NO_RANK), top))
    places = tl.arange(0, _TOP_LANES)
    values = tl.load(logits + ids, mask=places < top) - peak - log_mass
    tl.store(top_ids + row * top + places, ids, mask=places < top)
    tl.store(top_logprobs + row * top + places, values, mask=places < top)


def logprobs(launch: Launcher, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
    if not 0 <= top <= MAX_TOP_LOGPROBS:
        raise ValueError(f"top must be from 0 to {MAX_TOP_LOGPROBS}, not {top}")
    rows, vocabulary = logits.shape
    top = min(top, vocabulary)
    shape = vocabulary_shape(vocabulary)
    pieces = shape["PIECES"]
    logits, (stride,) = aligned(logits)
    stats = logits.new_empty((rows, pieces, 2))
    leaders = logits.new_empty((rows, pieces, _TOP_LANES.value), dtype=torch.int64)
    result = Logprobs(
        chosen=logits.new_empty(rows),
        top_ids=logits.new_empty((rows, top), dtype=torch.int32),
        top=logits.new_empty((rows, top)),
    )
    launch(
        logprob_pieces_kernel,
        (rows, pieces),
        logits,
        stats,
        leaders,
        stride,
        top,
        **shape,
        num_warps=8,
    )
    launch(
        logprobs_kernel,
        (rows,),
        logits,
        tokens,
        stats,
        leaders,
        result.chosen,
        result.top_ids,
        result.top,
        stride,
        top,
        GRAIN=shape["GRAIN"],
        PIECES=pieces,
        LANES=ceil_pow2(pieces),
    )
    return result
