"""Memory for weights and large results, which avoids page faults and TLB misses."""

import contextlib
import math
import mmap
import sys
import threading
import weakref
from collections import deque

import torch
from torch import Tensor

_MIB = 1 << 20
_CPU = torch.device("cpu")


def _map(size: int) -> mmap.mmap:
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # the system may have no huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
    return region


class WeightArena:
    """Places weights side by side, so that small ones share huge pages.

    A region is unmapped once the arena has moved on and its last weight is dropped.
    """

    REGION_BYTES = 64 * _MIB

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unused = memoryview(b"")

    def allocate(self, size: int) -> Tensor:
        """`size` bytes, aligned to a cache line."""
        size += -size % 64
        with self._lock:
            if size > len(self._unused):
                self._unused = memoryview(_map(max(self.REGION_BYTES, size)))
            taken, self._unused = self._unused[:size], self._unused[size:]
        return torch.frombuffer(taken, dtype=torch.uint8)


class ResultCache:
    """Reuses the memory of large results once nothing refers to them.

    malloc hands such blocks back to the system, and every layer would fault them in again.
    """

    SMALLEST_BYTES = _MIB // 4
    LARGEST_BYTES = 64 * _MIB
    SPARES_PER_SIZE = 4

    def __init__(self) -> None:
        # Sizes are powers of two. A deque needs no lock, which a finaliser could not take.
        self._spares: dict[int, deque[mmap.mmap]] = {
            1 << bits: deque(maxlen=self.SPARES_PER_SIZE)
            for bits in range(self.LARGEST_BYTES.bit_length())
        }

    def empty(self, *shape: int) -> Tensor:
        """An uninitialised float32 tensor."""
        size = 4 * math.prod(shape)
        if size < self.SMALLEST_BYTES:
            return torch.empty(*shape, dtype=torch.float32, device=_CPU)
        if size > self.LARGEST_BYTES:
            return torch.frombuffer(_map(size), dtype=torch.float32).view(shape)
        capacity = 1 << (size - 1).bit_length()
        spares = self._spares[capacity]
        try:
            region = spares.pop()
        except IndexError:
            region = _map(capacity)
        lease = memoryview(region)[:size]  # the tensor's storage keeps this alive
        weakref.finalize(lease, spares.append, region)
        return torch.frombuffer(lease, dtype=torch.float32).view(shape)
