"""Workers that speak the real protocol and compute nothing."""

import asyncio
import math
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection
from typing import Any

import uvloop

from epd.engine.reservation import Reservation
from epd.engine.sequence import Sequence
from epd.engine.step import Sample
from epd.fleet.credentials import cluster_token
from epd.fleet.server import Server, expect
from epd.plan import Plan, Sampling, Ticket, text_positions
from epd.settings import FleetSettings
from epd.v1 import decode_pb2, encoder_pb2, prefill_pb2, worker_pb2
from epd.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest
from epd.v1.encoder_pb2 import EncodeRequest, EncodeResponse
from epd.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from epd_decode.feed import Feeds
from epd_decode.servicer import send_tokens

_BLOCK_SIZE = 16


class InstantEngine:
    """A step gives each sequence one token, the next of its prompt, and takes no time."""

    def __init__(self) -> None:
        self._running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        if not self._running:
            asyncio.get_running_loop().call_soon(self._step)
        self._running.append(sequence)

    def _step(self) -> None:
        for sequence in self._running:
            assert sequence.sampling is not None
            prompt, samples = sequence.plan.tokens, sequence.samples
            samples.append(Sample(prompt[len(samples) % len(prompt)]))
            sequence.ended = len(samples) == sequence.sampling.max_tokens
            sequence.on_change()
        self._running = [sequence for sequence in self._running if not sequence.ended]
        if self._running:
            asyncio.get_running_loop().call_soon(self._step)


class InstantWorker:
    """Its tokens are sent by the decode worker's own code."""

    def __init__(self, identity: worker_pb2.Worker) -> None:
        self._identity = identity
        self._engine = InstantEngine()
        self._feeds = Feeds()

    async def Describe(self, request: Any, context: Any) -> worker_pb2.DescribeResponse:
        return worker_pb2.DescribeResponse(worker=self._identity)

    async def ResetCaches(self, request: Any, context: Any) -> worker_pb2.ResetCachesResponse:
        return worker_pb2.ResetCachesResponse()

    async def Encode(self, requests: AsyncIterator[EncodeRequest], context: Any) -> None:
        missing = math.prod((await expect(requests, "start")).start.shape)
        await context.write(EncodeResponse(send_pixels=EncodeResponse.SendPixels()))
        while missing:
            missing -= len((await expect(requests, "pixels")).pixels)
        await context.write(EncodeResponse(ready=EncodeResponse.Ready(encoded=True)))
        await anext(requests, None)

    async def Prefill(self, requests: AsyncIterator[PrefillRequest], context: Any) -> None:
        plan = (await expect(requests, "start")).start.plan
        keys = dict.fromkeys(unit.key for span in plan.spans for unit in span.units)
        await context.write(PrefillResponse(reserved=PrefillResponse.Reserved(needed_units=keys)))
        for _ in keys:
            ready = (await expect(requests, "unit_ready")).unit_ready
            await context.write(PrefillResponse(unit_pulled=ready.key))
        await context.write(PrefillResponse(finished_tokens=len(plan.tokens) - 1))
        await anext(requests, None)

    async def Decode(self, requests: AsyncIterator[DecodeRequest], context: Any) -> None:
        start = (await expect(requests, "start")).start
        reserved = DecodeResponse.Reserved(needs_prefill=bool(start.plan.spans))
        await context.write(DecodeResponse(reserved=reserved))
        if reserved.needs_prefill:
            await expect(requests, "pull")
        prompt = tuple(start.plan.tokens)
        plan = Plan(b"", "", prompt, text_positions(len(prompt)))
        sequence = Sequence(Ticket(), plan, _BLOCK_SIZE, Sampling(start.sampling.max_tokens))
        reservation = Reservation(sequence)
        self._engine.add(sequence)
        await send_tokens(start, reservation, self._feeds, context)

    async def Feed(self, request: FeedRequest, context: Any) -> None:
        await self._feeds.serve(request.id, context.write)


async def _start(
    roles: list[worker_pb2.Role.ValueType], model: str, config: str
) -> tuple[Server, str]:
    server = Server(cluster_token(FleetSettings()))
    address = f"127.0.0.1:{server.bind('127.0.0.1', 0)}"
    fields = worker_pb2.Fingerprint(
        fields={"weights": "", "config": config, "block_size": str(_BLOCK_SIZE)}
    )
    identity = worker_pb2.Worker(
        id=address,
        roles=roles,
        address=address,
        state=worker_pb2.WORKER_STATE_READY,
        model=model,
        vision=fields,
        language=fields,
        max_model_len=1 << 20,
    )
    worker = InstantWorker(identity)
    for module in (worker_pb2, encoder_pb2, prefill_pb2, decode_pb2):
        for service in module.DESCRIPTOR.services_by_name.values():
            server.add(service, worker)
    await server.start()
    return server, address


def serve(model: str, config_digest: str, addresses: Connection) -> None:
    """Sends the addresses of an encoder, a prefill and a decode worker, and serves for ever."""

    async def run() -> None:
        roles = (worker_pb2.ROLE_ENCODER, worker_pb2.ROLE_PREFILL, worker_pb2.ROLE_DECODE)
        started = [await _start([role], model, config_digest) for role in roles]
        addresses.send([address for _, address in started])
        await asyncio.Event().wait()

    uvloop.run(run())
