"""One try at one choice: decode reserves, prefill reserves, the encoders encode, tokens flow."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, closing

from epd import wire
from epd.plan import Sampling, Ticket
from epd.tasks import race, task_group
from epd.v1.decode_pb2 import DecodeRequest
from epd.v1.encoder_pb2 import EncodeRequest
from epd.v1.plan_pb2 import PrefixSource, TierHit
from epd.v1.prefill_pb2 import PrefillRequest, PrefillResponse, Scoring
from epd_gateway.dispatch.calls import DecodeCall, PrefillCall, WorkerCalls
from epd_gateway.dispatch.contacts import Contacts
from epd_gateway.dispatch.members import Member
from epd_gateway.dispatch.routing import Route
from epd_gateway.output import Token
from epd_gateway.planning.planner import Planned
from epd_gateway.telemetry import events

OnToken = Callable[[Token, Member], Awaitable[bool]]
"""Takes a token and the worker that made it, and returns whether the choice is over."""


class PrefillAttempt:
    """The part that needs no decode worker. Every pin belongs to a call, and ends with it."""

    def __init__(
        self,
        planned: Planned,
        ticket: Ticket,
        route: Route,
        calls: WorkerCalls,
        contacts: Contacts,
        emit: events.Listener,
    ) -> None:
        self._planned = planned
        self._plan = planned.message
        self._ticket = wire.ticket_to_proto(ticket)
        self._route = route
        self._calls = calls
        self._contacts = contacts
        self._emit = emit

    async def prefill(
        self,
        member: Member,
        source: PrefixSource | None,
        held: int,
        on_news: Callable[[PrefillResponse], Awaitable[bool]],
        scoring: Scoring | None = None,
    ) -> None:
        """Has the prompt computed past the `held` tokens, until `on_news` returns true."""
        start = PrefillRequest.Start(
            ticket=self._ticket, plan=self._plan, source=source, scoring=scoring
        )
        with (
            self._route.prefilling(member, held),
            closing(self._calls.prefill(await self._contacts.approach(member), start)) as prefill,
        ):
            reserved = (await prefill.receive()).reserved
            self._contacts.answered(member)
            self._emit_hits(member, reserved.tier_hits)
            needed = tuple(reserved.needed_units)
            self._emit(events.PrefillReserved(member.worker.id, reserved.cached_tokens, needed))
            async with task_group() as group:
                encodes = {
                    k: group.create_task(self._encode(k, len(needed), prefill)) for k in needed
                }
                while True:
                    response = await prefill.receive()
                    if response.HasField("unit_pulled"):
                        encodes.pop(response.unit_pulled).cancel()
                        continue
                    self._emit(events.PrefillAdvanced(awaits_units=bool(encodes)))
                    if await on_news(response):
                        return

    def _emit_hits(self, member: Member, hits: Iterable[TierHit]) -> None:
        for hit in hits:
            self._emit(events.TierRead(member.worker.id, hit.tier, hit.seconds))

    async def _encode(self, key: bytes, request_units: int, prefill: PrefillCall) -> None:
        """Has the unit encoded, and holds its pin until cancelled."""
        unit = self._planned.units[key]
        start = EncodeRequest.Start(
            ticket=self._ticket,
            fingerprint=self._planned.group.vision,
            cache_salt=self._plan.cache_salt,
            key=key,
            shape=unit.shape,
            request_units=request_units,
        )
        with ExitStack() as pin:
            with unit.keep_pixels():
                member = await self._route.encoder(key)
                encode = self._calls.encode(await self._contacts.approach(member), start)
                response = await pin.enter_context(closing(encode)).receive()
                self._contacts.answered(member)
                self._emit(events.EncodeStarted(member.worker.id, key))
                if response.HasField("send_pixels"):
                    for data in wire.chunks((await unit.pixels()).reshape(-1).data):
                        encode.send(EncodeRequest(pixels=data))
            if not response.HasField("ready"):
                response = await encode.receive()
            self._emit(events.UnitReady(key, response.ready.encoded))
            ready = PrefillRequest.UnitReady(key=key, address=member.address)
            prefill.send(PrefillRequest(unit_ready=ready))
            await encode.receive()


class Attempt(PrefillAttempt):
    """Every call ends with `run`, however that ends."""

    async def run(self, sampling: Sampling, generated: int, on_token: OnToken) -> None:
        decoder = await self._route.decode()
        start = DecodeRequest.Start(
            ticket=self._ticket,
            plan=self._plan,
            source=self._route.source_for(decoder),
            sampling=wire.sampling_to_proto(sampling),
            generated_tokens=generated,
        )
        with (
            self._route.decoding(decoder),
            closing(self._calls.decode(await self._contacts.approach(decoder), start)) as decode,
        ):
            reserved = (await decode.receive()).reserved
            self._contacts.answered(decoder)
            self._emit_hits(decoder, reserved.tier_hits)
            self._emit(events.DecodeReserved(reserved.cached_tokens, reserved.needs_prefill))
            if reserved.needs_prefill:
                # Decode's next word is `running`, and then prefill's blocks are no longer needed.
                await race(self._prefill(decoder, decode, reserved.cached_tokens), decode.receive())
            else:
                await decode.receive()
            self._emit(events.DecodeRunning(decoder.worker.id))
            while not await on_token(await decode.next_token(), decoder):
                pass

    async def _prefill(self, decoder: Member, decode: DecodeCall, held: int) -> None:
        """Tells decode what it can pull, and keeps the blocks pinned until cancelled."""
        member = await self._route.prefill(decoder, held)

        async def on_news(news: PrefillResponse) -> bool:
            # Its decode worker may have turned to prefill since, and then fills its own blocks.
            if member.address != decoder.address and news.finished_tokens > held:
                pull = PrefixSource(address=member.address, tokens=news.finished_tokens)
                decode.send(DecodeRequest(pull=pull))
                self._emit(events.PullRequested(decoder.worker.id))
            return False

        source = PrefixSource(address=decoder.address, tokens=held)
        await self.prefill(member, source, held, on_news)
