"""Units of several sizes as one tensor of patches: unit after unit, each in reading order."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Segments(NamedTuple):
    """Runs of rows that attend among themselves."""

    starts: Tensor  # int32 [segments + 1]
    longest: int

    @staticmethod
    def of(lengths: Sequence[int], device: torch.device) -> "Segments":
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        return Segments(torch.from_numpy(starts).to(device), max(lengths))


@dataclass(frozen=True)
class Grids:
    sizes: list[tuple[int, int]]  # each unit's rows and columns of patches
    device: torch.device

    @property
    def lengths(self) -> list[int]:
        return [rows * columns for rows, columns in self.sizes]

    def segments(self) -> Segments:
        return Segments.of(self.lengths, self.device)

    def places(self) -> NDArray[np.int64]:
        """[2, patches]: each one's row and column in its unit."""
        return np.concatenate([np.indices(size).reshape(2, -1) for size in self.sizes], axis=1)

    def in_squares(self, x: Tensor, side: int) -> tuple[Tensor, "Grids"]:
        """[patches, width] -> [squares, side * side, width], and the grids of those squares."""
        sizes = [(rows // side, columns // side) for rows, columns in self.sizes]
        squares = [
            unit.view(rows, side, columns, side, -1).transpose(1, 2).flatten(2, 3).flatten(0, 1)
            for unit, (rows, columns) in zip(self.split(x), sizes, strict=True)
        ]
        return torch.cat(squares), Grids(sizes, self.device)

    def split(self, x: Tensor) -> list[Tensor]:
        return list(x.split_with_sizes(self.lengths))

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def as_patches(units: Sequence[Tensor], patch: int) -> tuple[Tensor, Grids]:
    """Each [1, height, width, 3], or the same in strips -> [patches, patch, patch, 3]"""
    grids = [
        unit.view(-1, patch, unit.shape[2] // patch, patch, 3).transpose(1, 2) for unit in units
    ]
    sizes = [(grid.shape[0], grid.shape[1]) for grid in grids]
    return torch.cat([grid.flatten(0, 1) for grid in grids]), Grids(sizes, units[0].device)


def mean(squares: Tensor) -> Tensor:
    """[squares, patches, width] -> float32 [squares, width], summed in the patches' order."""
    return functools.reduce(torch.add, squares.float().unbind(1)) * (1 / squares.shape[1])
