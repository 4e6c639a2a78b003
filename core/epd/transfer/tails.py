"""Gives a sequence a prefix's tail along with its blocks, for a model that has tails."""

import contextlib
from typing import NamedTuple

from epd.engine.kv_store import KvStore, Store
from epd.engine.loop import Engine
from epd.engine.reservation import Reservation
from epd.engine.scheduler import Scheduler
from epd.engine.tail_cache import TailCache, likely_ends
from epd.errors import Miss
from epd.tasks import in_thread
from epd.transfer.pool import Importer, PoolSource, check_idle, check_length
from epd.transfer.source import BlockSource, SourceFailed

_MOST_GUESSES = 8


class Sources(NamedTuple):
    blocks: BlockSource
    tails: BlockSource


def tail_source(engine: Engine) -> PoolSource | None:
    cache, store = engine.scheduler.cache, engine.tail_store
    return PoolSource(cache.tails, store) if store and isinstance(cache, TailCache) else None


class TailImporter:
    def __init__(self, scheduler: Scheduler, store: KvStore, tail_store: Store) -> None:
        assert isinstance(scheduler.cache, TailCache)
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._tail_store = tail_store
        self._blocks = Importer(scheduler, store)

    async def import_prefix(self, reservation: Reservation, source: Sources, length: int) -> None:
        """Blocks come while the source still computes. The tail must come with the last."""
        check_length(reservation.sequence, length)
        if length < reservation.sequence.prefill_len:
            await self._blocks.import_prefix(reservation, source.blocks, length)
        else:
            await self._import(reservation, source, length)

    async def import_longest(self, reservation: Reservation, source: Sources, length: int) -> None:
        """Of a prefix whose blocks the source holds, as much as it has a tail for."""
        sequence = reservation.sequence
        check_length(sequence, length)
        # The index knows of whole blocks only.
        reach = min(length + self._cache.block_size, sequence.reusable_len + 1)
        guesses = {length, *(end for end in likely_ends(sequence.plan) if end < reach)}
        for end in sorted(guesses, reverse=True)[:_MOST_GUESSES]:
            try:
                await self._import(reservation, source, end)
            except SourceFailed:
                raise
            except Miss:
                continue
            return

    async def _import(self, reservation: Reservation, source: Sources, length: int) -> None:
        """The tail is asked for first, since it is the likelier to be missing."""
        reservation.check()
        sequence = reservation.sequence
        if length <= sequence.computed:
            return
        check_idle(sequence, sequence.computed)
        keys = self._cache.tail_keys(sequence, length)
        sequence.imports += 1
        try:
            with self._cache.importing(sequence, length) as blocks:
                await self._fill(blocks, source.tails, keys)
                await self._blocks.import_prefix(reservation, source.blocks, length)
        finally:
            sequence.imports -= 1
            self._scheduler.admit()
        reservation.check()
        sequence.on_change()

    async def _fill(self, blocks: list[int], source: BlockSource, keys: list[bytes]) -> None:
        async with contextlib.aclosing(source.runs(keys)) as runs:
            async for run in runs:
                await in_thread(self._tail_store.write, blocks[: len(run)], run)
                blocks = blocks[len(run) :]
        if blocks:
            raise Miss("the source does not hold the tail of what was pulled")
