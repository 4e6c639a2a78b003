"""Bilinear resampling from gathers and single operations, since `interpolate` is not bit-exact."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.models.bilinear import Taps

Indexes = NDArray[np.int64]


def blend(
    table: Tensor, ys: Taps, xs: Taps, row_at: Callable[[Indexes, Indexes], Indexes]
) -> Tensor:
    """One row for each output of `ys` and `xs`, mixed from the four rows of `table` around it."""
    total = torch.zeros(ys.indexes.shape[1], table.shape[1], device=table.device)
    for y, x in itertools.product(range(2), repeat=2):
        weights = ys.weights[y] * xs.weights[x]
        if weights.any():
            rows = torch.from_numpy(row_at(ys.indexes[y], xs.indexes[x])).to(table.device)
            scale = torch.from_numpy(weights[:, None]).to(table.device)
            total += table.index_select(0, rows).float() * scale
    return total.to(table.dtype)
