"""Rounds a linear layer's weight to 8 bits, in the same way for every backend, and widens it.

Each step is one IEEE operation, so every machine gets the same bits.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from epd_kernels.ops import ROTATION, Fp8Weight, Int4Weight, Int8Weight, W8A8Weight, Weight

_ROWS_AT_ONCE = 1024  # bounds the float32 copy of a large weight
_TINY = torch.finfo(torch.float32).tiny


def to_int8(weight: Tensor) -> Int8Weight:
    """A row's largest magnitude becomes 127, and the rest round to nearest."""
    return Int8Weight(*_round_rows(weight, torch.int8, 127, torch.round))


def to_fp8(weight: Tensor) -> Fp8Weight:
    """A row's largest magnitude becomes 448, and the rest round to nearest."""
    values, scales = _round_rows(weight, torch.float8_e4m3fn, 448, lambda x: x.clamp(-448, 448))
    return Fp8Weight(values, scales[:, None], weight.shape[1])


def to_w8a8(weight: Tensor) -> W8A8Weight:
    """As `to_int8`, after the rotation that undoes the one of the activations."""
    parts = [to_int8(rotate(rows) * (1 / ROTATION)) for rows in weight.split(_ROWS_AT_ONCE)]
    values, scales = [part.values for part in parts], [part.scales for part in parts]
    return W8A8Weight(torch.cat(values), torch.cat(scales), weight.shape[1])


def rotate(rows: Tensor) -> Tensor:
    """The Hadamard transform of each `ROTATION` columns, in float32 and after padding with zeros.

    It spreads an outlier over its run, where it would otherwise set a scale at which the rest of
    its row rounds to almost nothing. Twice over, it multiplies by `ROTATION`. Each stage takes sums
    and differences of pairs: first of neighbours, then of columns 2 apart, 4 apart and so on.
    """
    x: Tensor = F.pad(rows.float(), (0, -rows.shape[1] % ROTATION)).unflatten(1, (-1, ROTATION))
    for _ in range(ROTATION.bit_length() - 1):
        first, second = x[..., 0::2], x[..., 1::2]
        x = torch.cat([first + second, first - second], dim=2)
    return x.flatten(1)


def w8a8_product(x: Tensor, weight: W8A8Weight) -> Tensor:
    """`x @ weight.T` in float32, as `W8A8Weight` defines it. Float64 holds the sums exactly."""
    rotated = rotate(x)
    largest = rotated.abs().amax(1, keepdim=True)
    scales = (largest * (1 / 127)).clamp(min=_TINY).where(largest.isfinite(), torch.nan)
    sums = (rotated * (1 / scales)).round().double() @ weight.values.double().T
    return sums.float() * scales * weight.scales


def widen(weight: Weight) -> Tensor:
    """The [outputs, inputs] matrix that `weight` stands for, in float32 if it was quantised."""
    match weight:
        case Int8Weight(values, scales):
            return values * scales[:, None]
        case Fp8Weight(values, scales, size):
            return values.float() * _by_input(scales, size, values.shape[1])
        case Int4Weight(nibbles, zeros, scales, size):
            values = torch.stack([nibbles & 15, nibbles >> 4], dim=2).flatten(1).float()
            inputs = values.shape[1]
            return (values - _by_input(zeros, size, inputs)) * _by_input(scales, size, inputs)
        case W8A8Weight(values, scales, inputs):
            return rotate(values * scales[:, None])[:, :inputs]
    return weight


def _by_input(by_group: Tensor, group_size: int, inputs: int) -> Tensor:
    return by_group.repeat_interleave(group_size, dim=1)[:, :inputs]


def _round_rows(
    weight: Tensor, dtype: torch.dtype, largest: int, fit: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    values = weight.new_empty(weight.shape, dtype=dtype)
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = weight[part].float()
        scales[part] = (rows.abs().amax(1) * (1 / largest)).clamp(min=_TINY)
        values[part] = fit(rows / scales[part, None])
    return values, scales
