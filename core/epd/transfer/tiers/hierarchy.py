"""All of a worker's KV tiers, as its servicers and its life in the fleet see them."""

import asyncio
from collections.abc import Mapping

from epd.engine.kv_store import Store
from epd.engine.loop import Engine
from epd.engine.reservation import Reservation
from epd.engine.sequence import Sequence
from epd.engine.tail_cache import TailCache
from epd.tasks import race
from epd.transfer.tiers.layout import BlockLayout
from epd.transfer.tiers.reader import TierReader
from epd.transfer.tiers.tier import Tier
from epd.transfer.tiers.writer import TierWriter
from epd.v1.plan_pb2 import TierHit


class KvTiers:
    def __init__(
        self, engine: Engine, shapes: list[BlockLayout], tiers: Mapping[str, list[Tier]]
    ) -> None:
        """Each list has an item for KV blocks, and then one for tails if the model has them."""
        cache, stores = engine.scheduler.cache, stores_of(engine)
        pools = [cache.pool, cache.tails] if isinstance(cache, TailCache) else [cache.pool]
        self.readers = {name: TierReader(name, engine, *parts) for name, parts in tiers.items()}
        self._writers = [
            TierWriter(name, tier, pool, store, layout, engine.counters)
            for name, parts in tiers.items()
            for tier, pool, store, layout in zip(parts, pools, stores, shapes, strict=True)
        ]

    def renew(self, sequence: Sequence) -> None:
        """A prefix that the pool keeps serving must not be the first that the tiers evict."""
        size, computed = sequence.keys.block_size, sequence.computed
        for start in range(0, computed, size):
            key = sequence.keys.at(length := min(start + size, computed))
            for writer in self._writers:
                writer.offer(key, length)

    async def read(self, name: str, reservation: Reservation) -> list[TierHit]:
        return await self.readers[name].read(reservation) if name in self.readers else []

    async def run(self) -> None:
        await race(*(writer.run() for writer in self._writers))

    async def flush(self) -> None:
        await asyncio.gather(*(writer.flush() for writer in self._writers))

    async def reset(self) -> None:
        """Raises if the folder could not be emptied."""
        await asyncio.gather(*(writer.clear() for writer in self._writers))


def stores_of(engine: Engine) -> list[Store]:
    return [engine.store, engine.tail_store] if engine.tail_store else [engine.store]
