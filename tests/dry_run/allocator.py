"""The rules of PyTorch's caching CUDA allocator, so that its waste shows in a dry run."""

import bisect
import itertools
import threading
from collections import defaultdict, deque
from dataclasses import dataclass

import torch

MIB = 1 << 20


def _round_up(size, unit):
    return -(-size // unit) * unit


def _segment_bytes(size):
    return 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else _round_up(size, 2 * MIB)


@dataclass(eq=False)
class _Block:
    pool: tuple  # its graphs' pool or None, its stream, and whether it is for small blocks
    address: int
    size: int
    free: bool = False
    before: "_Block | None" = None  # in its segment
    after: "_Block | None" = None


class Allocation:
    """Lives as long as a tensor's storage does."""

    def __init__(self, block, freed):
        self.address, self.size = block.address, block.size
        self.is_upload = False  # it came from pinned memory
        self.fed_by_host = False  # in place, directly or from an upload
        self.written_at = -1  # the card's count of replays then
        self._block, self._freed = block, freed

    def __del__(self):
        self._freed.append(self._block)  # the collector may run this while the lock is held


class Allocator:
    """Of one process. A freed block serves only its own stream and pool, until it is given back."""

    def __init__(self, card_free_bytes, pool_is_in_use):
        self.reserved = self.peak_reserved = 0
        self.refusals = 0
        self._card_free_bytes, self._pool_is_in_use = card_free_bytes, pool_is_in_use
        self._cached = defaultdict(list)  # by pool: (size, address, block), in order
        self._freed = deque()
        self._addresses = itertools.count(1 << 40, 1 << 40)
        self._lock = threading.RLock()

    def allocate(self, size, stream, graph_pool=None):
        size = _round_up(size, 512)
        pool = graph_pool, stream, size <= MIB
        with self._lock:
            self._take_back()
            cached = self._cached[pool]
            best = bisect.bisect_left(cached, (size,))
            block = cached.pop(best)[2] if best < len(cached) else self._new_segment(pool, size)
            block.free = False
            if (rest := block.size - size) > (0 if size <= MIB else MIB):
                tail = _Block(pool, block.address + size, rest, before=block, after=block.after)
                if tail.after:
                    tail.after.before = tail
                block.size, block.after = size, tail
                self._cache(tail)
            return Allocation(block, self._freed)

    def empty_cache(self):
        with self._lock:
            self._take_back()
            for (graph_pool, _, _), cached in self._cached.items():
                if not self._pool_is_in_use(graph_pool):
                    whole = [e for e in cached if not (e[2].before or e[2].after)]
                    self.reserved -= sum(size for size, _, _ in whole)
                    for entry in whole:
                        cached.remove(entry)

    @property
    def allocated(self):
        with self._lock:
            self._take_back()
            return self.reserved - sum(e[0] for cached in self._cached.values() for e in cached)

    def _new_segment(self, pool, size):
        size = _segment_bytes(size)
        if size > self._card_free_bytes() and pool[0] is None:  # a capture cannot give any back
            self.empty_cache()
        if size > self._card_free_bytes():
            self.refusals += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size >> 20} MiB.")
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return _Block(pool, next(self._addresses), size)

    def _take_back(self):
        while self._freed:
            block = self._freed.popleft()
            if block.after and block.after.free:
                self._join(block, self._uncache(block.after))
            if block.before and block.before.free:
                block = self._join(self._uncache(block.before), block)
            self._cache(block)

    def _join(self, first, second):
        first.size, first.after = first.size + second.size, second.after
        if first.after:
            first.after.before = first
        return first

    def _cache(self, block):
        block.free = True
        bisect.insort(self._cached[block.pool], (block.size, block.address, block))

    def _uncache(self, block):
        cached = self._cached[block.pool]
        return cached.pop(bisect.bisect_left(cached, (block.size, block.address)))[2]
