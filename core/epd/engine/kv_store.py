"""The KV pool's memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from epd.device.base import Device
from epd.models.language import CacheSpec

RUN_BYTES = 4 << 20
"""Blocks move in runs of about this size: enough to pay for a thread's turn and a device's wait."""


class KvStore:
    """Each block is contiguous over all layers, so that it moves in one copy.

    Any thread may `read`, `write` and `copy`, also beside a step on other rows. They block.
    """

    def __init__(
        self, caches: Sequence[CacheSpec], blocks: int, block_size: int, device: Device
    ) -> None:
        self.block_size = block_size
        self.scratch_block = blocks  # where the rows that pad a step are written
        self._device = device
        sizes = [cache.values_per_token * block_size for cache in caches]
        pool = torch.empty(blocks + 1, sum(sizes), dtype=device.kernels.dtype, device=device.torch)
        pool[self.scratch_block] = 0
        self.layers = [
            part.unflatten(1, cache.block_shape(block_size))
            for part, cache in zip(pool.split_with_sizes(sizes, 1), caches, strict=True)
        ]
        self._bytes = pool.view(torch.uint8)
        self.block_bytes = self._bytes.shape[1]

    def run_buffer(self, blocks: int) -> Tensor:
        """Host memory, uint8 [rows, block_bytes], for a run of at most `blocks` blocks."""
        rows = min(blocks, max(RUN_BYTES // self.block_bytes, 1))
        return self._device.host_buffer(rows, self.block_bytes, dtype=torch.uint8)

    def read(self, blocks: Sequence[int], run: Tensor) -> None:
        with self._device.copying():
            for row, block in enumerate(blocks):
                run[row].copy_(self._bytes[block], non_blocking=True)

    def write(self, blocks: Sequence[int], run: Tensor) -> None:
        with self._device.copying():
            for row, block in enumerate(blocks):
                self._bytes[block].copy_(run[row], non_blocking=True)

    def copy(self, source: int, target: int) -> None:
        with self._device.copying():
            self._bytes[target].copy_(self._bytes[source], non_blocking=True)

    def touch(self, block: int) -> None:
        """Make the system back an unused block with memory."""
        self._bytes[block].zero_()
