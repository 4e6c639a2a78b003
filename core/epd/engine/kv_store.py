"""The memory of a worker's pools."""

import math
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from epd.device.base import Device
from epd.models.language import DecoderConfig
from epd.models.layers import CacheSpec, Shape

RUN_BYTES = 4 << 20
"""Blocks move in runs of about this size: enough to pay for a thread's turn and a device's wait."""

SIGNATURE_BYTES = 16
"""They follow the last block. By them a peer that maps the pool knows that it reads this one."""


def _allocate(size: int, device: Device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device.torch)


class Store:
    """Blocks of one size. Each is contiguous over all layers, so that it moves in one copy.

    Any thread may `read` and `write`, also beside a step on other rows. They block. Whoever uses
    the memory in another way, as a step does, calls `settle` first.
    """

    def __init__(
        self, shapes: Sequence[Shape], blocks: int, dtype: torch.dtype, device: Device
    ) -> None:
        self._device = device
        sizes = [math.prod(shape) for shape in shapes]
        self.blocks, self.block_bytes = blocks, sum(sizes) * dtype.itemsize
        self.memory = _allocate(blocks * self.block_bytes + SIGNATURE_BYTES, device)
        pool = self.memory[:-SIGNATURE_BYTES].view(dtype).view(blocks, sum(sizes))
        parts = pool.split_with_sizes(sizes, 1)
        self.layers = [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
        self._bytes = pool.view(torch.uint8)
        self._noted: deque[tuple[int, int]] = deque()
        self._settling = threading.Lock()

    @property
    def run_blocks(self) -> int:
        return max(RUN_BYTES // self.block_bytes, 1)

    def run_buffer(self, blocks: int) -> Tensor:
        """Host memory, uint8 [blocks, block_bytes]."""
        with self._device.copying():  # which tells a new thread which card is ours
            return self._device.host_buffer(blocks, self.block_bytes, dtype=torch.uint8)

    def read(self, blocks: Sequence[int], run: Tensor) -> None:
        self.settle()
        with self._device.copying():
            for row, block in enumerate(blocks):
                run[row].copy_(self._bytes[block], non_blocking=True)

    def write(self, blocks: Sequence[int], run: Tensor) -> None:
        """`run` lies in the host's memory or in the device's."""
        self.settle()
        with self._device.copying():
            if run.device == self._bytes.device and not self.block_bytes % 8:
                # In one call, since after each the thread waits for the GIL.
                index = self._device.upload_array(blocks, np.int64)
                self._bytes.view(torch.int64).index_copy_(0, index, run.view(torch.int64))
                return
            for row, block in enumerate(blocks):
                self._bytes[block].copy_(run[row], non_blocking=True)

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        """From each source to its target, in order."""
        with self._device.copying():
            for source, target in copies:
                self._bytes[target].copy_(self._bytes[source], non_blocking=True)

    def copy_later(self, source: int, target: int) -> None:
        """Returns at once, so the event loop may call it. The next `settle` makes the copy."""
        self._noted.append((source, target))

    @property
    def settled(self) -> bool:
        return not self._noted

    def settle(self) -> None:
        """Make the copies that were noted, in their order, and wait until they have landed."""
        if self.settled:
            return
        with self._settling:
            copies = self._noted.copy()
            self.copy(copies)
            for _ in copies:  # only now, or another thread would take them for landed
                self._noted.popleft()

    def touch(self, block: int) -> None:
        """Make the system back an unused block with memory."""
        self._bytes[block].zero_()


class KvStore(Store):
    def __init__(
        self, caches: Sequence[CacheSpec], blocks: int, block_size: int, device: Device
    ) -> None:
        shapes = [cache.block_shape(block_size) for cache in caches]
        super().__init__(shapes, blocks + 1, device.kernels.dtype, device)
        self.block_size = block_size
        self.scratch_block = blocks  # where the rows that pad a step are written
        self.touch(self.scratch_block)


@dataclass(frozen=True)
class Stores:
    """A model has at most one of `window` and `states`: tail_cache.py explains them."""

    kv: KvStore
    window: KvStore | None = None
    states: Store | None = None  # a block is the state of all recurrent layers after one token

    @staticmethod
    def of(
        config: DecoderConfig, blocks: int, tail_blocks: int, block_size: int, device: Device
    ) -> "Stores":
        kv = KvStore(config.whole_caches, blocks, block_size, device)
        if config.window:
            return Stores(kv, window=KvStore(config.window_caches, tail_blocks, block_size, device))
        if config.states:
            return Stores(kv, states=Store(config.states, tail_blocks or 1, torch.float32, device))
        return Stores(kv)

    @property
    def tail(self) -> Store | None:
        return self.window or self.states

    def settle(self) -> None:
        self.kv.settle()
        if self.window:
            self.window.settle()
