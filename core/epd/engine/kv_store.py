"""The KV pool's memory."""

import numpy as np
import torch

from epd.engine.device import Device
from epd.models.family import DecoderConfig


class KvStore:
    """Each block is contiguous over all layers, so that it moves in one copy.

    `read`, `write` and `copy` are for one thread, and may overlap a step on other rows.
    """

    def __init__(self, config: DecoderConfig, blocks: int, block_size: int, device: Device) -> None:
        self.block_size = block_size
        self.scratch_block = blocks  # where the rows that pad a step are written
        self._device = device
        shape = (blocks + 1, config.layers, 2, config.kv_heads, block_size, config.head_dim)
        pool = torch.empty(shape, dtype=device.kernels.dtype, device=device.torch)
        pool[self.scratch_block] = 0
        self.layers = pool.unbind(1)
        self._bytes = pool.flatten(1).view(torch.uint8)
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
