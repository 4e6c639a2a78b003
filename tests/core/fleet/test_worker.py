import asyncio

import pytest

from epd import wire
from epd.errors import Refused
from epd.fleet.channels import Channels, StreamCall
from epd.fleet.server import Server
from epd.fleet.worker import Worker
from epd.roles import Roles
from epd.settings import FleetSettings
from epd.telemetry.counters import Counters
from epd.v1 import decode_pb2, worker_pb2
from epd.v1.decode_pb2_grpc import DecodeServiceStub


class Echo:
    async def Decode(self, requests, context):
        async for _ in requests:
            await context.write(decode_pb2.DecodeResponse())


@pytest.fixture
async def served():
    """A worker, and a function that calls it to decode."""
    server, channels = Server(None), Channels(FleetSettings())
    identity = worker_pb2.Worker(roles=wire.roles_to_proto(Roles.LANGUAGE))
    worker = Worker(identity, server, Counters())
    worker.offer(Roles.DECODE, decode_pb2.DESCRIPTOR.services_by_name["DecodeService"], Echo())
    address = f"127.0.0.1:{server.bind('127.0.0.1', 0)}"
    await server.start()

    def call():
        method = DecodeServiceStub(channels.to(address)).Decode
        return StreamCall(address, method, channels, decode_pb2.DecodeRequest())

    yield worker, call
    await server.drain(0)


async def test_a_role_that_is_no_longer_accepted_takes_no_new_call_and_finishes_its_own(served):
    worker, call = served
    await (running := call()).receive()
    worker.accept(Roles.PREFILL, drain_timeout_s=600)
    assert list(worker.describe().accepting) == [worker_pb2.ROLE_PREFILL]
    assert len(worker.describe().roles) == 2
    with pytest.raises(Refused, match="does not accept"):
        await (refused := call()).receive()
    running.send(decode_pb2.DecodeRequest())
    await running.receive()
    running.close(), refused.close()


async def test_a_call_that_outlasts_the_drain_is_sent_elsewhere_unless_its_role_is_back(served):
    worker, call = served
    await (running := call()).receive()
    worker.accept(Roles.PREFILL, drain_timeout_s=0.01)
    worker.accept(Roles.DECODE, drain_timeout_s=0.01)
    await asyncio.sleep(0.05)
    running.send(decode_pb2.DecodeRequest())
    await running.receive()
    worker.accept(Roles.PREFILL, drain_timeout_s=0.01)
    with pytest.raises(Refused, match="has left this role"):
        await running.receive()
    running.close()
