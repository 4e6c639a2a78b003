"""One try at one choice: decode reserves, prefill reserves, the encoders encode, tokens flow."""

from collections.abc import Awaitable, Callable
from contextlib import closing

import grpc

from epd import wire
from epd.fleet.channels import Conversation
from epd.plan import Sampling, Ticket
from epd.tasks import race, task_group
from epd.v1.decode_pb2 import DecodeRequest, DecodeResponse
from epd.v1.decode_pb2_grpc import DecodeServiceStub
from epd.v1.encoder_pb2 import EncodeRequest
from epd.v1.encoder_pb2_grpc import EncoderServiceStub
from epd.v1.plan_pb2 import PrefixSource
from epd.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from epd.v1.prefill_pb2_grpc import PrefillServiceStub
from epd_gateway.cluster import Member
from epd_gateway.planner import Planned
from epd_gateway.routing import Route, charging
from epd_gateway.trace import Event, Trace

OnToken = Callable[[DecodeResponse.Token, Member], Awaitable[bool]]
"""Takes a token and the worker that made it, and returns whether the choice is over."""


class Attempt:
    """Every pin belongs to a call, and every call ends with `run`, however that ends."""

    def __init__(self, planned: Planned, ticket: Ticket, route: Route, trace: Trace) -> None:
        self.engaged: dict[str, Member] = {}
        """By address, the workers that were alive when the attempt reached them."""
        self._planned = planned
        self._plan = wire.plan_to_proto(planned.plan)
        self._ticket = wire.ticket_to_proto(ticket)
        self._route = route
        self._trace = trace
        self._transfer: Event | None = None
        self._channels = route.router.cluster.channels

    async def run(self, sampling: Sampling, generated: int, on_token: OnToken) -> None:
        member = await self._route.decode()
        start = DecodeRequest.Start(
            ticket=self._ticket,
            plan=self._plan,
            source=self._route.source_for(member),
            sampling=wire.sampling_to_proto(sampling),
            generated_tokens=generated,
        )
        method = DecodeServiceStub(self._channel_to(member)).Decode
        decode = Conversation(member.address, method, self._channels, DecodeRequest(start=start))
        with closing(decode), charging(self._route.router.sequences, member, 1):
            reserved = (await decode.receive()).reserved
            self._engage(member)
            self._trace.stopwatch.lap("queue")
            if reserved.needs_prefill:
                # Decode's next word is `running`, and then prefill's blocks are no longer needed.
                await race(self._prefill(member, decode, reserved.cached_tokens), decode.receive())
                self._trace.stopwatch.lap("transfer")
                if self._transfer:
                    self._trace.extend(self._transfer)
            else:
                self._trace.found_cached(reserved.cached_tokens)
                await decode.receive()
            event = self._trace.begin("decode", member.worker.id)
            try:
                while not await on_token((await decode.receive()).token, member):
                    pass
            finally:
                self._trace.stopwatch.lap("decode")
                self._trace.extend(event)

    async def _prefill(
        self, decoder: Member, decode: Conversation[DecodeRequest, DecodeResponse], held: int
    ) -> None:
        member = await self._route.prefill(decoder, held)
        source = PrefixSource(address=decoder.address, tokens=held)
        start = PrefillRequest.Start(ticket=self._ticket, plan=self._plan, source=source)
        method = PrefillServiceStub(self._channel_to(member)).Prefill
        prefill = Conversation(member.address, method, self._channels, PrefillRequest(start=start))
        work = self._route.tokens - held
        with closing(prefill), charging(self._route.router.prefill_tokens, member, work):
            reserved = (await prefill.receive()).reserved
            self._engage(member)
            self._trace.found_cached(reserved.cached_tokens)
            self._trace.stopwatch.lap("queue")
            event = self._trace.begin("prefill", member.worker.id)
            async with task_group() as group:
                needed = reserved.needed_units
                encodes = {
                    k: group.create_task(self._encode(k, len(needed), prefill)) for k in needed
                }
                while True:
                    response = await prefill.receive()
                    if response.HasField("unit_pulled"):
                        encodes.pop(response.unit_pulled).cancel()
                        continue
                    self._trace.extend(event)
                    if not encodes:
                        self._trace.stopwatch.lap("prefill")
                    if member is not decoder and response.finished_tokens > held:
                        pull = PrefixSource(address=member.address, tokens=response.finished_tokens)
                        decode.send(DecodeRequest(pull=pull))
                        self._transfer = self._transfer or self._trace.begin(
                            "transfer", decoder.worker.id
                        )

    async def _encode(
        self, key: bytes, request_units: int, prefill: Conversation[PrefillRequest, PrefillResponse]
    ) -> None:
        """Has the unit encoded, and holds its pin until cancelled."""
        member, unit = await self._route.encoder(key), self._planned.units[key]
        start = EncodeRequest.Start(
            ticket=self._ticket,
            fingerprint=self._planned.group.vision,
            cache_salt=self._plan.cache_salt,
            key=key,
            shape=unit.shape,
            request_units=request_units,
        )
        method = EncoderServiceStub(self._channel_to(member)).Encode
        encode = Conversation(member.address, method, self._channels, EncodeRequest(start=start))
        with closing(encode):
            response = await encode.receive()
            self._engage(member)
            event = self._trace.begin("encode", member.worker.id, "reused")
            if response.HasField("send_pixels"):
                for data in wire.chunks((await unit.pixels()).tobytes()):
                    encode.send(EncodeRequest(pixels=data))
                response = await encode.receive()
            if response.ready.encoded:
                self._trace.encoded_units.add(key)
                event.note = "encoded"
            self._trace.extend(event)
            self._trace.stopwatch.lap("encode")
            ready = PrefillRequest.UnitReady(key=key, address=member.address)
            prefill.send(PrefillRequest(unit_ready=ready))
            await encode.receive()

    def _channel_to(self, member: Member) -> grpc.aio.Channel:
        """A worker that is connected now is alive, and may die before its first answer is out."""
        channel = self._channels.to(member.address)
        if channel.get_state() is grpc.ChannelConnectivity.READY:
            self._engage(member)
        return channel

    def _engage(self, member: Member) -> None:
        self.engaged[member.address] = member
