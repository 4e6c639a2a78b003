"""PrefillService: reserves what a plan needs, and only then says which units those are."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from epd import wire
from epd.budget import Budget
from epd.engine.loop import Engine
from epd.engine.reservation import Reservation
from epd.errors import InvalidRequest
from epd.fleet.server import expect
from epd.memory import EmbeddingBudget
from epd.plan import Unit
from epd.scoring import Scoring
from epd.tasks import race, task_group
from epd.transfer.puller import Puller
from epd.v1 import prefill_pb2, worker_pb2
from epd.v1.plan_pb2 import TierHit
from epd.v1.prefill_pb2 import PrefillRequest, PrefillResponse

SERVICE = prefill_pb2.DESCRIPTOR.services_by_name["PrefillService"]


class PrefillServicer:
    def __init__(self, engine: Engine, puller: Puller, embeddings: EmbeddingBudget) -> None:
        self._engine = engine
        self._puller = puller
        self._embeddings = embeddings
        self._embedding_space = Budget(embeddings.capacity_bytes)

    def report(self, load: worker_pb2.Load) -> None:
        load.pinned_embedding_bytes += self._embedding_space.used

    async def Prefill(self, requests: AsyncIterator[PrefillRequest], context: Any) -> None:
        start = (await expect(requests, "start")).start
        async with self._reserve(start) as (reservation, hits):
            sequence = reservation.sequence
            units = sequence.plan.units_from(sequence.computed)
            size = self._engine.model.embedding_bytes(sum(unit.rows for unit in units))
            charge = self._embeddings.charge(size, "the request's media")
            async with self._embedding_space.hold(charge, sequence.rank):
                await _PrefillCall(self._engine, self._puller, reservation, units).run(
                    requests, context, hits
                )

    @contextlib.asynccontextmanager
    async def _reserve(
        self, start: PrefillRequest.Start
    ) -> AsyncIterator[tuple[Reservation, list[TierHit]]]:
        scoring = None
        if start.HasField("scoring"):
            scoring = Scoring(start.scoring.start, start.scoring.top)
        elif joined := self._engine.decoding.get(start.ticket.id):
            yield joined, []
            return
        plan = wire.plan_from_proto(start.plan, self._engine.model.language.position_axes)
        ticket = wire.ticket_from_proto(start.ticket)
        async with self._engine.reserve(ticket, plan, scoring=scoring) as reservation:
            yield reservation, await self._puller.prefix_if_cheaper(reservation, start.source)


class _PrefillCall:
    """Gathers one sequence's embeddings, and lets the engine run as far as they reach."""

    def __init__(
        self, engine: Engine, puller: Puller, reservation: Reservation, units: list[Unit]
    ) -> None:
        self._engine = engine
        self._puller = puller
        self._reservation = reservation
        self._sequence = reservation.sequence
        self._unasked = {unit.key: unit for unit in units}
        self._outbox: asyncio.Queue[PrefillResponse] = asyncio.Queue()

    async def run(
        self, requests: AsyncIterator[PrefillRequest], context: Any, hits: list[TierHit]
    ) -> None:
        """Until the caller closes the call."""
        reserved = PrefillResponse.Reserved(
            cached_tokens=self._sequence.computed, needed_units=self._unasked, tier_hits=hits
        )
        await context.write(PrefillResponse(reserved=reserved))
        self._allow()
        await race(self._gather(requests), self._report_progress(), self._send(context))

    async def _gather(self, requests: AsyncIterator[PrefillRequest]) -> None:
        async with task_group() as pulls:
            async for request in requests:
                if (unit := self._unasked.pop(request.unit_ready.key, None)) is None:
                    raise InvalidRequest("`unit_ready` must name a needed unit, once")
                pulls.create_task(self._pull(request.unit_ready.address, unit))

    async def _pull(self, address: str, unit: Unit) -> None:
        self._sequence.embeddings[unit.key] = await self._puller.embedding(address, unit)
        self._outbox.put_nowait(PrefillResponse(unit_pulled=unit.key))
        self._allow()

    def _allow(self) -> None:
        sequence = self._sequence
        spans = sequence.plan.spans_within(
            max(sequence.computed, sequence.allowed), sequence.prefill_len
        )
        blocked = (s.start for s in spans if any(u.key not in sequence.embeddings for u in s.units))
        self._engine.allow(sequence, next(blocked, sequence.prefill_len))

    async def _report_progress(self) -> None:
        sequence, size = self._sequence, self._engine.store.block_size
        reported = -1

        def finished() -> int:
            whole_blocks = sequence.computed - sequence.computed % size
            done = sequence.computed >= sequence.prefill_len
            return sequence.prefill_len if done else whole_blocks

        def has_news() -> bool:
            return finished() > reported

        while reported < sequence.prefill_len:
            await self._reservation.until(has_news)
            reported = finished()
            for message in (each for scores in sequence.scores for each in scores.to_protos()):
                self._outbox.put_nowait(PrefillResponse(scores=message))
            sequence.scores.clear()
            self._outbox.put_nowait(PrefillResponse(finished_tokens=reported))
        sequence.embeddings.clear()
        await asyncio.Event().wait()  # the blocks stay pinned

    async def _send(self, context: Any) -> None:
        while True:
            await context.write(await self._outbox.get())
