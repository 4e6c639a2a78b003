"""Gives a sequence the longest prefix that a tier holds, if that is quicker than computing it."""

import contextlib
import math
import time
from collections import abc

from torch import Tensor

from epd.engine.loop import Engine
from epd.engine.reservation import Reservation
from epd.engine.sequence import Sequence
from epd.engine.tail_cache import TailCache, likely_ends
from epd.errors import Miss
from epd.telemetry.counters import Counters, microseconds_since
from epd.transfer.pool import Importer
from epd.transfer.tails import Sources, TailImporter
from epd.transfer.tiers.tier import Tier
from epd.transfer.worth import beats_computing, prefix_bytes
from epd.v1.plan_pb2 import TierHit

_FIRST_LOOKUP_KEYS, _MOST_LOOKUP_KEYS = 8, 256
_MOST_TAIL_LOOKUPS = 32

_PARTING_TOKENS = 64
"""A snapshot lies within this many tokens before where a chat's next turn parts from the last."""

COST_LASTS_S = 60.0
"""A tier that was found slow is not read, and so would never be found quick again."""


class Cost:
    """Seconds for each unit of some work, as lately measured. Larger pieces count for more."""

    def __init__(self) -> None:
        self._units = self._seconds = 0.0
        self._measured_s = -math.inf

    def add(self, units: int, seconds: float) -> None:
        kept = 0.8 if self._is_fresh() else 0.0
        self._units, self._seconds = kept * self._units + units, kept * self._seconds + seconds
        self._measured_s = time.monotonic()

    def seconds_for(self, units: int) -> float:
        return units * self._seconds / self._units if self._is_fresh() else 0.0

    def _is_fresh(self) -> bool:
        return time.monotonic() - self._measured_s < COST_LASTS_S


class _Metered:
    """A `BlockSource` that times a read, with the copy into the pool."""

    def __init__(self, name: str, tier: Tier, cost: Cost, counters: Counters) -> None:
        self._name = name
        self._tier = tier
        self._cost = cost
        self._counters = counters

    async def runs(self, keys: abc.Sequence[bytes]) -> abc.AsyncGenerator[Tensor, None]:
        started_s, size = time.perf_counter(), 0
        try:
            async with contextlib.aclosing(self._tier.runs(keys)) as runs:
                async for run in runs:
                    size += run.nbytes
                    yield run
        finally:
            if size:
                self._cost.add(size, time.perf_counter() - started_s)
                self._counters.add(f"{self._name}_read_bytes", size)
                self._counters.add(f"{self._name}_read_us", microseconds_since(started_s))


class TierReader:
    def __init__(self, name: str, engine: Engine, blocks: Tier, tails: Tier | None = None) -> None:
        self.per_byte, self.per_search = Cost(), Cost()
        self._name = name
        self._engine = engine
        self._blocks = blocks
        self._tails = tails

    async def read(self, reservation: Reservation) -> list[TierHit]:
        """At most one hit. A miss is no error."""
        sequence, started_s = reservation.sequence, time.perf_counter()
        held = sequence.computed
        with contextlib.suppress(Miss):
            if self._is_worth(sequence, sequence.reusable_len, self.per_search.seconds_for(1)):
                length = await self._longest_blocks(sequence)
                if self._tails and self._is_worth(sequence, length):
                    length = await self._longest_tail(sequence, self._tails, length)
                self.per_search.add(1, time.perf_counter() - started_s)
                if self._is_worth(sequence, length):
                    await self._import(reservation, length)
        if not (tokens := sequence.computed - held):
            return []
        self._engine.counters.add(f"{self._name}_cached_tokens", tokens)
        return [TierHit(tier=self._name, tokens=tokens, seconds=time.perf_counter() - started_s)]

    def _is_worth(self, sequence: Sequence, length: int, search_s: float = 0.0) -> bool:
        tokens = length - sequence.computed
        read_s = search_s + self.per_byte.seconds_for(prefix_bytes(self._engine, tokens))
        return tokens > 0 and beats_computing(self._engine, sequence, length, read_s)

    async def _longest_blocks(self, sequence: Sequence) -> int:
        size, limit = self._engine.store.block_size, sequence.reusable_len
        length, count = sequence.computed - sequence.computed % size, _FIRST_LOOKUP_KEYS
        while ends := range(length + size, limit + 1, size)[:count]:
            held = await self._blocks.holds([sequence.keys.at(end) for end in ends])
            length += size * [*held, False].index(False)
            if not all(held):
                break
            count = min(4 * count, _MOST_LOOKUP_KEYS)
        partly = range(length + 1, min(length + size, limit + 1))
        return max(await self._ending_blocks(sequence, partly), default=length)

    async def _longest_tail(self, sequence: Sequence, tails: Tier, longest: int) -> int:
        cache = self._engine.scheduler.cache
        assert isinstance(cache, TailCache)
        guesses = {*likely_ends(sequence.plan), *range(longest, longest - _PARTING_TOKENS, -1)}
        ends = sorted((end for end in guesses if sequence.computed < end <= longest), reverse=True)
        held = await self._ending_blocks(sequence, ends[:_MOST_LOOKUP_KEYS])
        for end in held[:_MOST_TAIL_LOOKUPS]:
            if all(await tails.holds(cache.tail_keys(sequence, end))):
                return end
        return 0

    async def _ending_blocks(self, sequence: Sequence, ends: abc.Sequence[int]) -> list[int]:
        """Those of these lengths whose last block the tier holds."""
        held = await self._blocks.holds([sequence.keys.at(end) for end in ends]) if ends else []
        return [end for end, is_held in zip(ends, held, strict=True) if is_held]

    async def _import(self, reservation: Reservation, length: int) -> None:
        engine = self._engine
        blocks = _Metered(self._name, self._blocks, self.per_byte, engine.counters)
        if self._tails and engine.tail_store:
            tails = _Metered(self._name, self._tails, self.per_byte, engine.counters)
            importer = TailImporter(engine.scheduler, engine.store, engine.tail_store)
            await importer.import_longest(reservation, Sources(blocks, tails), length)
        else:
            await Importer(engine.scheduler, engine.store).import_prefix(
                reservation, blocks, length
            )
