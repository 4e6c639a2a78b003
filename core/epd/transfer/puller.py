"""What prefill and decode take from their peers, and whether it is worth taking."""

import contextlib

from torch import Tensor

from epd.engine.loop import Engine
from epd.engine.reservation import Reservation
from epd.errors import Miss
from epd.plan import Unit
from epd.transfer.peer import Peer
from epd.transfer.pool import Importer
from epd.transfer.transport import Transport
from epd.v1.plan_pb2 import PrefixSource


class Puller:
    def __init__(self, engine: Engine, transport: Transport, link_bytes_per_second: float) -> None:
        self._engine = engine
        self._transport = transport
        store = engine.store
        self._importer = Importer(engine.scheduler, store)
        self._seconds_per_token = store.block_bytes / store.block_size / link_bytes_per_second

    async def prefix(self, reservation: Reservation, source: PrefixSource) -> None:
        """Bring the sequence's KV up to `source.tokens`, or raise `Miss`."""
        await self._importer.import_prefix(reservation, self._peer(source.address), source.tokens)

    async def prefix_if_cheaper(self, reservation: Reservation, source: PrefixSource) -> None:
        """Take what `source` has of the prefix, unless computing it would be quicker."""
        sequence = reservation.sequence
        if not source.address or not self._engine.scheduler.cache.enabled:
            return
        saves_encoding = any(sequence.plan.spans_within(sequence.computed, source.tokens))
        computing = self._engine.seconds_per_token
        if saves_encoding or computing is None or self._seconds_per_token < computing:
            held = sequence.computed
            with contextlib.suppress(Miss):
                await self.prefix(reservation, source)
            self._engine.counters.peer_cached_tokens += sequence.computed - held

    async def embedding(self, address: str, unit: Unit) -> Tensor:
        vision = self._engine.model.vision
        assert vision is not None
        return await self._peer(address).embedding(unit, vision.width)

    def _peer(self, address: str) -> Peer:
        return Peer(address, self._transport, self._engine.store, self._engine.counters)
