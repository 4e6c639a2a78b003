"""Rounds a linear layer's weight to 8 bits, in the same way for every backend, and widens it.

Each step is one IEEE operation, so every machine gets the same bits.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from epd_kernels.ops import Fp8Weight, Int4Weight, Int8Weight, Weight

_ROWS_AT_ONCE = 1024  # bounds the float32 copy of a large weight


def to_int8(weight: Tensor) -> Int8Weight:
    """A row's largest magnitude becomes 127, and the rest round to nearest."""
    return Int8Weight(*_round_rows(weight, torch.int8, 127, torch.round))


def to_fp8(weight: Tensor) -> Fp8Weight:
    """A row's largest magnitude becomes 448, and the rest round to nearest."""
    values, scales = _round_rows(weight, torch.float8_e4m3fn, 448, lambda x: x.clamp(-448, 448))
    return Fp8Weight(values, scales[:, None], weight.shape[1])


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
    return weight


def _by_input(by_group: Tensor, group_size: int, inputs: int) -> Tensor:
    return by_group.repeat_interleave(group_size, dim=1)[:, :inputs]


def _round_rows(
    weight: Tensor, dtype: torch.dtype, largest: int, fit: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    values = weight.new_empty(weight.shape, dtype=dtype)
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    tiny = torch.finfo(torch.float32).tiny
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = weight[part].float()
        scales[part] = (rows.abs().amax(1) * (1 / largest)).clamp(min=tiny)
        values[part] = fit(rows / scales[part, None])
    return values, scales
