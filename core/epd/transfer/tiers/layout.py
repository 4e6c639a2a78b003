"""What the bytes of a block are."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from epd.models.language import DecoderConfig
from epd.models.layers import CacheSpec, Shape
from epd_kernels.ops import Kernels


@dataclass(frozen=True)
class BlockLayout:
    """The layers' tensors, one after another."""

    kind: Literal["kv", "window", "state"]
    dtype: torch.dtype
    shapes: tuple[Shape, ...]  # but for a state, each is [2, kv_heads, block_size, dim]
    key_lanes: int = 1

    def __str__(self) -> str:
        """A file's checksum covers this, so it is part of the folder's format."""
        shapes = ",".join("x".join(map(str, shape)) for shape in self.shapes)
        return f"{self.kind} {str(self.dtype).removeprefix('torch.')} {self.key_lanes} {shapes}"

    def blank(self, block: Tensor, length: int) -> None:
        """Zero the rows past a prefix of `length` tokens, which hold what the block held before.

        `block` is uint8 [block_bytes], in the host's memory.
        """
        if self.kind == "state" or not (rows := length % self.shapes[0][2]):
            return
        (run, lane), rest = divmod(rows, self.key_lanes), block.numpy()
        for shape in self.shapes:
            _, heads, _, dim = shape
            size = math.prod(shape) * self.dtype.itemsize
            (keys, values), rest = rest[:size].reshape(*shape[:3], -1), rest[size:]
            values[:, rows:] = 0
            runs = keys.reshape(heads, -1, dim, self.key_lanes, self.dtype.itemsize)
            runs[:, run, :, lane:] = 0
            runs[:, run + 1 :] = 0


def layouts(config: DecoderConfig, block_size: int, kernels: Kernels) -> list[BlockLayout]:
    """That of KV blocks, and then that of tails if the model has them."""

    def paged(kind: Literal["kv", "window"], caches: tuple[CacheSpec, ...]) -> BlockLayout:
        shapes = tuple(cache.block_shape(block_size) for cache in caches)
        return BlockLayout(kind, kernels.dtype, shapes, kernels.key_lanes)

    blocks = paged("kv", tuple(config.whole_caches))
    if config.window:
        return [blocks, paged("window", tuple(config.window_caches))]
    if config.states:
        return [blocks, BlockLayout("state", torch.float32, tuple(config.states))]
    return [blocks]
