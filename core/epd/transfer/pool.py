"""Copies runs of blocks out of and into a worker's own pool, while its steps go on."""

import contextlib
import itertools
from collections import abc

from torch import Tensor

from epd.engine.kv_store import KvStore, Store
from epd.engine.pool import BlockPool
from epd.engine.reservation import Reservation
from epd.engine.scheduler import Scheduler
from epd.engine.sequence import Sequence
from epd.errors import InvalidRequest, Miss
from epd.tasks import in_thread
from epd.transfer.buffers import RunBuffers
from epd.transfer.source import BlockSource


class Lease:
    """Where the first of some keys' blocks lie. It pins nothing, so it may not hold for long."""

    def __init__(self, pool: BlockPool, keys: abc.Sequence[bytes]) -> None:
        self._pool = pool
        self.blocks: list[int] = []
        for key in keys:
            if (block := pool.find(key)) is None:
                break
            self.blocks.append(block)
        self._allocations = [pool.allocations[block] for block in self.blocks]

    def intact(self) -> int:
        """Up to the first that has been allocated anew, and so may be half overwritten."""
        before = zip(self.blocks, self._allocations, strict=True)
        return sum(itertools.takewhile(bool, (self._pool.allocations[b] == n for b, n in before)))


class PoolSource:
    """A `BlockSource`. It pins nothing, so a reader never takes a block from a sequence."""

    def __init__(self, pool: BlockPool, store: Store) -> None:
        self.pool = pool
        self.store = store
        self._buffers = RunBuffers(store)

    async def runs(self, keys: abc.Sequence[bytes]) -> abc.AsyncGenerator[Tensor, None]:
        async with self._buffers.lend(len(keys)) as buffer:
            sent = 0
            while (lease := Lease(self.pool, keys[sent : sent + len(buffer)])).blocks:
                await in_thread(self.store.read, lease.blocks, buffer)
                if intact := lease.intact():
                    yield buffer[:intact]
                    sent += intact


class Importer:
    """Gives a sequence the KV that some source holds."""

    def __init__(self, scheduler: Scheduler, store: KvStore) -> None:
        self._scheduler = scheduler
        self._store = store

    async def import_prefix(
        self, reservation: Reservation, source: BlockSource, length: int
    ) -> None:
        """Bring the sequence's KV up to `length` tokens. Blocks that came before a miss stay."""
        sequence = reservation.sequence
        check_length(sequence, length)
        if length <= _held(sequence):
            return
        computed, first = sequence.computed, _held(sequence) // self._store.block_size
        async with contextlib.aclosing(source.runs(sequence.keys.blocks(first, length))) as runs:
            async for run in runs:
                check_idle(sequence, computed)
                await self._write(reservation, first, run, length)
                first += len(run)
        if _held(sequence) < length:
            raise Miss("the source does not hold all that was pulled")

    async def _write(self, reservation: Reservation, first: int, run: Tensor, length: int) -> None:
        reservation.check()
        sequence, cache = reservation.sequence, self._scheduler.cache
        # A pin of our own, or a preemption would hand the blocks on while they are written.
        blocks = sequence.block_table[first : first + len(run)]
        for block in blocks:
            cache.pool.pin(block)
        sequence.imports += 1
        try:
            await in_thread(self._store.write, blocks, run)
        finally:
            sequence.imports -= 1
            cache.pool.release(reversed(blocks), keep=cache.enabled)
            self._scheduler.admit()
        reservation.check()
        cache.receive(sequence, min((first + len(run)) * cache.block_size, length))
        sequence.on_change()


def check_length(sequence: Sequence, length: int) -> None:
    if length > sequence.reusable_len:
        raise InvalidRequest(f"at most {sequence.reusable_len} tokens can be pulled")


def check_idle(sequence: Sequence, computed: int) -> None:
    """`computed` is the sequence's when its pull began."""
    if sequence.allowed > computed:
        raise InvalidRequest("a sequence that is being computed cannot pull blocks")


def _held(sequence: Sequence) -> int:
    return max(sequence.computed, sequence.pulled)
