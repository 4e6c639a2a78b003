"""Workers that speak the real protocol and compute nothing."""

import asyncio
import math
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection
from typing import Any

import uvloop

from epd.fleet.credentials import cluster_token
from epd.fleet.server import Server, expect
from epd.settings import FleetSettings
from epd.v1 import decode_pb2, encoder_pb2, prefill_pb2, worker_pb2
from epd.v1.decode_pb2 import DecodeRequest, DecodeResponse
from epd.v1.encoder_pb2 import EncodeRequest, EncodeResponse
from epd.v1.prefill_pb2 import PrefillRequest, PrefillResponse


class InstantWorker:
    def __init__(self, identity: worker_pb2.Worker) -> None:
        self._identity = identity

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
        await context.write(DecodeResponse(running=DecodeResponse.Running()))
        prompt, count = start.plan.tokens, start.sampling.max_tokens
        for index in range(count):
            token = DecodeResponse.Token(index=index, token=prompt[index % len(prompt)])
            if index == count - 1:
                token.finish_reason = decode_pb2.FINISH_REASON_LENGTH
            await context.write(DecodeResponse(token=token))


async def _start(
    roles: list[worker_pb2.Role.ValueType], model: str, config: str
) -> tuple[Server, str]:
    server = Server(cluster_token(FleetSettings()))
    address = f"127.0.0.1:{server.bind('127.0.0.1', 0)}"
    fields = worker_pb2.Fingerprint(fields={"weights": "", "config": config, "block_size": "16"})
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
    for module in (worker_pb2, encoder_pb2, prefill_pb2, decode_pb2):
        for service in module.DESCRIPTOR.services_by_name.values():
            server.add(service, InstantWorker(identity))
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
