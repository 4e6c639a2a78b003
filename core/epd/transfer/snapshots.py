"""Gives a sequence of a model with recurrent layers their state, along with its blocks."""

import contextlib

from torch import Tensor

from epd.engine.kv_store import KvStore, StateStore
from epd.engine.loop import Engine
from epd.engine.reservation import Reservation
from epd.engine.scheduler import Scheduler
from epd.engine.snapshot_cache import SnapshotCache, likely_ends
from epd.errors import Miss
from epd.tasks import in_thread
from epd.transfer.pool import Importer, PoolSource, check_idle, check_length
from epd.transfer.source import BlockSource

_MOST_GUESSES = 8


def snapshot_source(engine: Engine) -> BlockSource | None:
    cache, states = engine.scheduler.cache, engine.states
    return PoolSource(cache.states, states) if states and isinstance(cache, SnapshotCache) else None


class SnapshotImporter:
    """A snapshot is asked for first, since it is the likelier to be missing."""

    def __init__(self, scheduler: Scheduler, store: KvStore, states: StateStore) -> None:
        assert isinstance(scheduler.cache, SnapshotCache)
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._states = states
        self._blocks = Importer(scheduler, store)

    async def import_prefix(
        self, reservation: Reservation, blocks: BlockSource, snapshots: BlockSource, length: int
    ) -> None:
        """Blocks come while the source still computes. The state must come with the last."""
        sequence = reservation.sequence
        check_length(sequence, length)
        if length < sequence.prefill_len:
            await self._blocks.import_prefix(reservation, blocks, length)
        elif not await self._import(reservation, blocks, snapshots, length):
            raise Miss("the source does not hold the recurrent state that was pulled")

    async def import_longest(
        self, reservation: Reservation, blocks: BlockSource, snapshots: BlockSource, length: int
    ) -> None:
        """Of a prefix whose blocks the source holds, as much as it has a snapshot for."""
        sequence = reservation.sequence
        check_length(sequence, length)
        reach = length + self._cache.block_size  # the index knows of whole blocks only
        guesses = {length, *(end for end in likely_ends(sequence.plan) if end < reach)}
        for end in sorted(guesses, reverse=True)[:_MOST_GUESSES]:
            if await self._import(reservation, blocks, snapshots, end):
                return

    async def _import(
        self, reservation: Reservation, blocks: BlockSource, snapshots: BlockSource, length: int
    ) -> bool:
        """Whether the sequence has the state at `length` now, or a later one."""
        sequence = reservation.sequence
        if length <= (computed := sequence.computed):
            return True
        if (snapshot := await _fetch(snapshots, sequence.keys.at(length))) is None:
            return False
        await self._blocks.import_prefix(reservation, blocks, length)
        reservation.check()
        check_idle(sequence, computed)
        sequence.importing = True
        try:
            with self._cache.importing(sequence, length) as slot:
                await in_thread(self._states.write, [slot], snapshot)
        finally:
            sequence.importing = False
            self._scheduler.admit()
        reservation.check()
        sequence.on_change()
        return True


async def _fetch(source: BlockSource, key: bytes) -> Tensor | None:
    with contextlib.suppress(Miss):
        async with contextlib.aclosing(source.runs([key])) as runs:
            return await anext(runs, None)
    return None
