"""How weights of every format lie on the device, and how a kernel widens them.

Widening is exact: an int8, an fp8 and a nibble minus its zero all fit in 16-bit floats. Scales
multiply float32 sums and never the weights, so no weight is rounded.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import Fp8Weight, Int4Weight, Int8Weight, W8A8Weight, Weight
from epd_kernels.triton.tiles import Tiles

Format = Literal["dense", "int8", "fp8", "int4"]

GATE_RUN = tl.constexpr(8)
"""A thread holds accumulator rows r and r + 8, so a gate row meets its value row in registers."""

_THREADS = tl.constexpr(4)  # that share a row of a tensor-core operand
_ENDLESS_GROUP = 1 << 30


@dataclass(frozen=True)
class PackedWeights:
    """Matrices of one shape and format, padded with zeros to a whole number of any tile.

    Any tile's step is one contiguous run, and all programs stream through memory together.
    """

    format: Format
    values: Tensor  # [matrices, steps, features, step], or fewer int32 words of fp8 or int4
    scales: Tensor | None  # float32 [matrices, groups, features]
    group_size: int  # 0 where a feature has one scale, which multiplies its whole sum
    step: int  # inputs in one dot; it divides a group
    inputs: int
    outputs: int
    gated: bool

    @property
    def features(self) -> int:
        return self.values.shape[2]


@dataclass(frozen=True)
class _Matrix:
    format: Format
    values: Tensor  # [rows, inputs]; fp8 and int4 as the bits of a uint8
    scales: Tensor | None = None  # [rows, groups]
    group_size: int = 0


def _matrix(weight: Weight, device: torch.device, dtype: torch.dtype) -> _Matrix:
    match weight:
        case Int8Weight(values, scales):
            return _Matrix("int8", values.to(device), scales.to(device)[:, None])
        case Fp8Weight(values, scales, size):
            size = size if scales.shape[1] > 1 else 0
            return _Matrix("fp8", values.view(torch.uint8).to(device), scales.to(device), size)
        case Int4Weight(nibbles, zeros, scales, size):
            # The zero takes its scale's last four bits, which a 16-bit scale leaves empty.
            words = (scales.to(device).view(torch.int32) & ~15) | zeros.to(device)
            size = size if scales.shape[1] > 1 else _ENDLESS_GROUP
            nibbles = nibbles.to(device)
            values = torch.stack([nibbles & 15, nibbles >> 4], dim=2).flatten(1)
            return _Matrix("int4", values, words.view(torch.float32), size)
        case W8A8Weight():
            raise ValueError("experts cannot have W8A8 weights")
    return _Matrix("dense", weight.to(device, dtype))


def arrange(rows: Tensor, tiles: Tiles, *, gated: bool) -> Tensor:
    """Interleave runs of gate and value rows, and pad to a whole number of any tile."""
    if gated:
        run = GATE_RUN.value
        halves = F.pad(rows.unflatten(0, (2, -1)), (0, 0, 0, -(len(rows) // 2) % run))
        rows = halves.unflatten(1, (-1, run)).transpose(0, 1).flatten(0, 2)
    return F.pad(rows, (0, 0, 0, -len(rows) % max(tile.features for tile in tiles.matmul)))


def _to_words(steps: Tensor, *, nibbles: bool) -> Tensor:
    """Pack each step so that a word holds inputs that one thread gives to the tensor cores.

    A thread gives two neighbours out of every eight inputs. They take the same place in the two
    halves of a word, so that one 32-bit operation widens both.
    """
    codes: Tensor = steps.unflatten(-1, (-1, 4 if nibbles else 2, _THREADS.value, 2))
    codes = codes.movedim((-2, -3), (-4, -1))  # [..., threads, words, halves, pairs]
    if nibbles:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    return codes.flatten(-4).contiguous().view(torch.int32)


def pack(
    weights: Sequence[Weight],
    tiles: Tiles,
    device: torch.device,
    dtype: torch.dtype,
    *,
    gated: bool,
) -> PackedWeights:
    """A matrix at a time, so that the device never holds a layer's experts twice."""
    stage = tiles.matmul_step * max(tile.steps for tile in tiles.matmul)
    values, scales = torch.empty(0), []
    for number, weight in enumerate(weights):
        matrix = _matrix(weight, device, dtype)
        inputs = matrix.values.shape[1]
        padding, step = -inputs % stage, math.gcd(tiles.matmul_step, matrix.group_size)
        rows = F.pad(arrange(matrix.values, tiles, gated=gated), (0, padding))
        steps = rows.unflatten(1, (-1, step)).transpose(0, 1)
        if matrix.format in ("fp8", "int4"):
            steps = _to_words(steps, nibbles=matrix.format == "int4")
        if number == 0:
            values = steps.new_empty((len(weights), *steps.shape))
        values[number] = steps
        if matrix.scales is not None:
            groups = (inputs + padding - 1) // (matrix.group_size or _ENDLESS_GROUP) + 1
            arranged = arrange(matrix.scales, tiles, gated=gated)
            scales.append(F.pad(arranged, (0, groups - arranged.shape[1])).T)
    return PackedWeights(
        matrix.format,
        values,
        torch.stack(scales).contiguous() if scales else None,
        matrix.group_size,
        step,
        inputs,
        outputs=len(matrix.values) // (2 if gated else 1),
        gated=gated,
    )


@triton.jit
def _halves(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each word as the two 16-bit floats that it holds, which moves nothing on a card."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _in_order(pairs: tl.tensor) -> tl.tensor:
    """Undo `_to_words` on [features, words, 2, ...], whose last sides count a word's pairs."""
    FEATURES: tl.constexpr = pairs.shape[0]
    WORDS: tl.constexpr = pairs.shape[1] // _THREADS
    STEP: tl.constexpr = pairs.numel // FEATURES
    pairs = tl.reshape(pairs, (FEATURES, _THREADS, WORDS, 2, STEP // (_THREADS * WORDS * 2)))
    return tl.reshape(tl.permute(pairs, (0, 2, 4, 1, 3)), (FEATURES, STEP))


@triton.jit
def _fp8_pair(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Move the high byte of each half to where `dtype` has its fields, and correct the bias.

    This is right for subnormals too, and needs none of the fp8 instructions that the A100 lacks.
    """
    fields = (words & 0x7F007F00) >> (11 - dtype.fp_mantissa_width) | words & ~0x7FFF7FFF
    return _halves(fields, dtype) * tl.full((), 2.0 ** (dtype.exponent_bias - 7), dtype)


@triton.jit
def widen_fp8(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """To [features, step] of a 16-bit `dtype`."""
    return _in_order(tl.join(_fp8_pair(words << 8, dtype), _fp8_pair(words, dtype)))


@triton.jit
def _nibble_pair(words: tl.tensor, offsets: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The last nibble of each half, plus `offsets` and minus 16.

    Added to the bits of a float whose last place is 1, it needs no slow integer conversion.
    """
    PLACES: tl.constexpr = dtype.fp_mantissa_width
    bases = (offsets + ((dtype.exponent_bias + PLACES) << PLACES)) * 0x00010001
    return _halves((words & 0x000F000F) + bases, dtype) - tl.full((), 2**PLACES + 16, dtype)


@triton.jit
def widen_int4(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Nibbles minus their zeros, as in `widen_fp8`, and the `scales` without those zeros."""
    scales = scales.to(tl.int32, bitcast=True)
    offsets = (16 - (scales & 15))[:, None]
    even = tl.join(_nibble_pair(words, offsets, dtype), _nibble_pair(words >> 8, offsets, dtype))
    words >>= 4
    odd = tl.join(_nibble_pair(words, offsets, dtype), _nibble_pair(words >> 8, offsets, dtype))
    return _in_order(tl.join(even, odd)), (scales & ~15).to(tl.float32, bitcast=True)
