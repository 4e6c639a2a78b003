"""Rounds a linear layer's weight to int8, in the same way for every backend."""

import torch
from torch import Tensor

from epd_kernels.ops import Int8Weight

_ROWS_AT_ONCE = 1024  # bounds the float32 copy of a large weight


def to_int8(weight: Tensor) -> Int8Weight:
    """A row's largest magnitude becomes 127, and the rest round to nearest.

    Each step is one IEEE operation, so every machine gets the same bits.
    """
    values = weight.new_empty(weight.shape, dtype=torch.int8)
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows = weight[part].float()
        scales[part] = (rows.abs().amax(1) * (1 / 127)).clamp(min=torch.finfo(torch.float32).tiny)
        values[part] = (rows / scales[part, None]).round()
    return Int8Weight(values, scales)
