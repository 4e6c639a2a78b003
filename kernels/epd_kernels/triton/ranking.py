"""Logits as integers, so that a plain maximum picks the best token and breaks ties by id."""

import triton
import triton.language as tl

from epd_kernels.triton.launch import ceil_div, ceil_pow2, grain

FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
NO_RANK = tl.constexpr(-(2**63))

_PIECE = 4096


def vocabulary_shape(vocabulary: int) -> dict[str, int]:
    """How kernels cut a row of logits: `PIECES` runs of `PIECE` tokens, counted from token 0."""
    piece = min(ceil_pow2(vocabulary), _PIECE)
    return {
        "VOCABULARY": vocabulary,
        "GRAIN": grain(vocabulary),
        "PIECE": piece,
        "PIECES": ceil_div(vocabulary, piece),
    }


@triton.jit
def comparable(logits: tl.tensor) -> tl.tensor:
    """NaN becomes minus infinity, and plus infinity the largest float."""
    return tl.where(logits == logits, tl.minimum(logits, FLOAT_MAX), float("-inf"))


@triton.jit
def ordinal(x: tl.tensor) -> tl.tensor:
    """An int64 in the range of an int32 that orders as the float does, with one zero."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def from_ordinal(n: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(n).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(n < 0, -magnitude, magnitude)


@triton.jit
def rank(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Larger for a larger score and, among equal scores, for a lower token."""
    return (ordinal(scores) << 32) | (0x7FFFFFFF - tokens).to(tl.int64)


@triton.jit
def token_of(ranks: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - (ranks & 0x7FFFFFFF).to(tl.int32)
