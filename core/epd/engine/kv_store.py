"""The KV pool's memory."""

import numpy as np
import torch

from epd.engine.device import Device
from epd.models.language import DecoderConfig


class KvStore:
    """Each block is contiguous over all layers, so that it moves in one copy.

    `read`, `write` and `copy` are for one thread, and may overlap a step on other rows.
    """

    def __init__(self, config: DecoderConfig, blocks: int, block_size: int, device: Device) -> None:
        self.block_size = block_size
        self.scratch_block = blocks  # where the rows that pad a step are written
        self._device = device
        sizes = [cache.values_per_token * block_size for cache in config.caches]
        pool = torch.empty(blocks + 1, sum(sizes), dtype=device.kernels.dtype, device=device.torch)
        pool[self.scratch_block] = 0
        self.layers = [
            part.unflatten(1, cache.block_shape(block_size))
            for part, cache in zip(pool.split_with_sizes(sizes, 1), config.caches, strict=True)
        ]
        self._bytes = pool.view(torch.uint8)
        self.block_bytes = self._bytes.shape[1]
        self._staging = device.staging(self.block_bytes, dtype=torch.uint8)

    def read(self, block: int) -> bytes:
        with self._device.copying():
            self._staging.copy_(self._bytes[block], non_blocking=True)
        return self._staging.numpy().tobytes()

    def write(self, block: int, data: bytes) -> None:
        self._staging.numpy()[:] = np.frombuffer(data, np.uint8)
        with self._device.copying():
            self._bytes[block].copy_(self._staging, non_blocking=True)

    def touch(self, block: int) -> None:
        """Make the system back an unused block with memory."""
        self._bytes[block].zero_()

    def copy(self, source: int, target: int) -> None:
        with self._device.copying():
            self._bytes[target].copy_(self._bytes[source], non_blocking=True)
