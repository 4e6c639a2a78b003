"""What prefill and decode take from their peers and tiers, and whether it is worth taking."""

import contextlib
from dataclasses import dataclass

from torch import Tensor

from epd.engine.kv_store import Store
from epd.engine.loop import Engine
from epd.engine.reservation import Reservation
from epd.errors import Miss
from epd.plan import Unit
from epd.telemetry.counters import Counters
from epd.transfer.buffers import RunBuffers
from epd.transfer.ipc_mapper import Mapper
from epd.transfer.ipc_source import IpcSource
from epd.transfer.peer import Peer
from epd.transfer.pool import Importer
from epd.transfer.source import BlockSource
from epd.transfer.tails import Sources, TailImporter
from epd.transfer.tiers.hierarchy import KvTiers
from epd.transfer.transport import Transport
from epd.transfer.worth import beats_computing, prefix_bytes
from epd.v1.plan_pb2 import PrefixSource, TierHit


@dataclass(frozen=True)
class Links:
    """A worker's ways to its peers. KV goes by `ipc` where it can, and the rest by `transport`."""

    transport: Transport
    bytes_per_second: float  # of the transport
    ipc: Mapper | None = None

    def source(
        self, address: str, buffers: RunBuffers, counters: Counters, tails: bool
    ) -> BlockSource:
        peer = Peer(address, self.transport, buffers, counters, tails)
        return IpcSource(self.ipc, address, buffers.block_bytes, tails, peer) if self.ipc else peer

    def pull_s(self, address: str, size: int) -> float:
        """Beside computing it, a copy from card to card takes no time."""
        return 0 if self.ipc and self.ipc.has_mapped(address) else size / self.bytes_per_second


class Puller:
    def __init__(self, engine: Engine, links: Links, tiers: KvTiers | None) -> None:
        self._engine = engine
        self._links = links
        self._tiers = tiers
        self._buffers = RunBuffers(engine.store)
        self._importer = Importer(engine.scheduler, engine.store)

    async def prefix(self, reservation: Reservation, source: PrefixSource) -> None:
        """Bring the sequence's KV up to `source.tokens`, or raise `Miss`."""
        await self._importer.import_prefix(reservation, self._peer(source.address), source.tokens)

    async def prefix_if_cheaper(
        self, reservation: Reservation, source: PrefixSource
    ) -> list[TierHit]:
        """Take what the tiers and `source` have of the prefix, unless computing is quicker.

        The nearest is asked first, and each of the others only for what is still lacking.
        """
        if self._tiers is None:
            await self._pull_if_cheaper(reservation, source)
            return []
        self._tiers.renew(reservation.sequence)
        hits = await self._tiers.read("host", reservation)
        await self._pull_if_cheaper(reservation, source)
        return hits + await self._tiers.read("folder", reservation)

    async def embedding(self, address: str, unit: Unit) -> Tensor:
        vision = self._engine.model.vision
        assert vision is not None
        peer = Peer(address, self._links.transport, self._buffers, self._engine.counters)
        return await peer.embedding(unit, vision.width)

    async def _pull_if_cheaper(self, reservation: Reservation, source: PrefixSource) -> None:
        engine, sequence, held = self._engine, reservation.sequence, reservation.sequence.computed
        if not source.address or not engine.scheduler.cache.enabled:
            return
        pull_s = self._links.pull_s(source.address, prefix_bytes(engine, source.tokens - held))
        if beats_computing(engine, sequence, source.tokens, pull_s):
            with contextlib.suppress(Miss):
                await self._cached_prefix(reservation, source)
            engine.counters.peer_cached_tokens += sequence.computed - held

    async def _cached_prefix(self, reservation: Reservation, source: PrefixSource) -> None:
        await self.prefix(reservation, source)

    def _peer(self, address: str) -> BlockSource:
        return self._links.source(address, self._buffers, self._engine.counters, tails=False)


class TailPuller(Puller):
    """For a model whose blocks are of no use without the tail at their end."""

    def __init__(self, engine: Engine, links: Links, tiers: KvTiers | None, store: Store) -> None:
        super().__init__(engine, links, tiers)
        self._tail_buffers = RunBuffers(store)
        self._tails = TailImporter(engine.scheduler, engine.store, store)

    async def prefix(self, reservation: Reservation, source: PrefixSource) -> None:
        await self._tails.import_prefix(reservation, self._sources(source.address), source.tokens)

    async def _cached_prefix(self, reservation: Reservation, source: PrefixSource) -> None:
        await self._tails.import_longest(reservation, self._sources(source.address), source.tokens)

    def _sources(self, address: str) -> Sources:
        tails = self._links.source(address, self._tail_buffers, self._engine.counters, tails=True)
        return Sources(self._peer(address), tails)


def puller_for(engine: Engine, links: Links, tiers: KvTiers | None) -> Puller:
    if engine.tail_store is None:
        return Puller(engine, links, tiers)
    return TailPuller(engine, links, tiers, engine.tail_store)
