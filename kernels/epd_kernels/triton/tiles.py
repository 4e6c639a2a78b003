"""Tile shapes. They are fixed tables, because a tuner would let timing choose the bits.

The tiles that one operation chooses among differ only in how many rows and columns a program
takes. They share the step along the summed dimension and the kind of tensor-core instruction:
on Hopper every tile is at least 64 rows of four warps, below which Triton would leave `wgmma`
for `mma.sync`. The other cards' tiles fit in 99 KiB of shared memory. Wide heads take fewer
keys in a step, because with more they spill or do not fit.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from epd_kernels.triton.launch import ceil_div


class MatmulTile(NamedTuple):
    features: int
    tokens: int
    steps: int  # steps along K in one pipeline stage
    warps: int
    stages: int
    lean: bool = False  # has no registers left for GELU, widening, float32 results or narrow loads
    experts: bool = True  # a layer of experts fills the card with fewer shapes
    registers: int | None = None  # a thread's; without a limit, ptxas may spill to fit more warps

    def programs(self, features: int, tokens: int) -> int:
        return features // self.features * ceil_div(tokens, self.tokens)


@dataclass(frozen=True)
class AttentionTile:
    rows: int  # (token, query head) pairs
    warps: int
    stages: int
    registers: int | None = None  # as in `MatmulTile`
    hoists: bool = True  # has the registers to keep addresses from one step of keys to the next


@dataclass(frozen=True)
class PagedTiles:
    step: int  # keys in one softmax update; part of the bits
    decode: AttentionTile
    prefill: AttentionTile


@dataclass(frozen=True)
class Tiles:
    matmul_step: int  # inputs in one dot; part of the bits
    matmul: tuple[MatmulTile, ...]
    paged: dict[int, PagedTiles]  # by the largest head that they take, ascending
    varlen_step: int  # as in `PagedTiles`
    varlen: AttentionTile


_WARPGROUP_MMA = Tiles(
    matmul_step=64,
    matmul=(
        MatmulTile(features=128, tokens=256, steps=1, warps=8, stages=4, lean=True, experts=False),
        MatmulTile(features=128, tokens=128, steps=1, warps=8, stages=3),
        MatmulTile(features=64, tokens=128, steps=1, warps=4, stages=6, experts=False),
        MatmulTile(features=64, tokens=64, steps=1, warps=4, stages=7),
        MatmulTile(features=64, tokens=32, steps=2, warps=4, stages=5, experts=False),
        MatmulTile(features=64, tokens=16, steps=2, warps=4, stages=6),
    ),
    paged={
        128: PagedTiles(64, AttentionTile(64, 4, 5, hoists=False), AttentionTile(128, 8, 5)),
        256: PagedTiles(32, AttentionTile(64, warps=4, stages=5), AttentionTile(128, 8, 5)),
        512: PagedTiles(32, AttentionTile(64, warps=4, stages=5), AttentionTile(128, 8, 3)),
    },
    varlen_step=64,
    varlen=AttentionTile(rows=128, warps=8, stages=3),
)

_WARP_MMA = Tiles(
    matmul_step=64,
    matmul=(
        MatmulTile(features=128, tokens=256, steps=1, warps=8, stages=3, lean=True, experts=False),
        MatmulTile(features=128, tokens=128, steps=1, warps=8, stages=3),
        MatmulTile(
            features=64, tokens=128, steps=1, warps=8, stages=4, experts=False, registers=255
        ),
        MatmulTile(features=64, tokens=64, steps=1, warps=4, stages=4, registers=168),
        MatmulTile(
            features=64, tokens=32, steps=1, warps=4, stages=6, experts=False, registers=168
        ),
        MatmulTile(features=32, tokens=16, steps=2, warps=4, stages=5, registers=128),
    ),
    paged={
        128: PagedTiles(64, AttentionTile(16, 4, 5, registers=255), AttentionTile(128, 8, 5)),
        256: PagedTiles(16, AttentionTile(16, warps=4, stages=7), AttentionTile(128, 8, 5)),
        512: PagedTiles(32, AttentionTile(16, warps=4, stages=3), AttentionTile(32, 4, 3)),
    },
    varlen_step=64,
    varlen=AttentionTile(rows=128, warps=8, stages=3),
)

# Compiled for cards other than the A100, the widest tile spills.
_WARP_MMA_NARROW = replace(_WARP_MMA, matmul=_WARP_MMA.matmul[1:])

# Float32 has no IEEE tensor-core instruction, and plain multiply-adds need more registers.
_FLOAT32 = Tiles(
    matmul_step=32,
    matmul=(
        MatmulTile(features=64, tokens=64, steps=1, warps=8, stages=3),
        MatmulTile(features=64, tokens=16, steps=1, warps=4, stages=4),
    ),
    paged={
        128: PagedTiles(32, AttentionTile(16, warps=8, stages=2), AttentionTile(32, 8, 2)),
        512: PagedTiles(16, AttentionTile(16, warps=8, stages=1), AttentionTile(16, 8, 1)),
    },
    varlen_step=32,
    varlen=AttentionTile(rows=32, warps=8, stages=2),
)


# A Hopper multiprocessor computes about this many sums of a step while it loads one row of it.
_SUMS_PER_ROW = 64


@functools.lru_cache(maxsize=4096)
def quickest_tile(
    tiles: tuple[MatmulTile, ...], features: int, tokens: int, multiprocessors: int
) -> MatmulTile:
    """The one that leaves the busiest multiprocessor the least to load and to multiply."""

    def cost(tile: MatmulTile) -> int:
        waves = ceil_div(tile.programs(features, tokens), multiprocessors)
        return waves * (tile.features + tile.tokens + tile.features * tile.tokens // _SUMS_PER_ROW)

    return min(tiles, key=cost)


def tiles_for(capability: int, dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32:
        return _FLOAT32
    if capability // 10 in (9, 10):
        return _WARPGROUP_MMA
    return _WARP_MMA if capability == 80 else _WARP_MMA_NARROW
