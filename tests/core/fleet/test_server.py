"""What a caller who is not trusted can cost a gRPC server."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from epd.errors import Overloaded, Unauthenticated
from epd.fleet import arrivals
from epd.fleet.arrivals import Arrivals
from epd.fleet.server import CallerLimits, Server, reads_its_request
from epd.status import TooSlow
from epd.v1 import gateway_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["GatewayService"]
TOKEN = [("authorization", "Bearer secret")]
MIB = 1 << 20


class Servicer:
    def __init__(self):
        self.errors = asyncio.Queue()

    async def GetModel(self, request, context):
        return pb.GetModelResponse(id=type(request).__name__)

    @reads_its_request
    async def Tokenize(self, read, context):
        if "refuse" in dict(context.invocation_metadata()):
            raise Unauthenticated("refused")
        return pb.TokenizeResponse(tokens=[len(await read())])

    @reads_its_request
    async def Chat(self, read, context):
        try:
            while True:
                await context.write(pb.ChatResponse(prompt=pb.Prompt(tokens=range(10_000))))
        except TooSlow as error:
            self.errors.put_nowait(error)
            raise


@contextlib.asynccontextmanager
async def serving(**limits):
    server, servicer = Server("secret", CallerLimits(**limits)), Servicer()
    server.add(SERVICE, servicer)
    port = server.bind("127.0.0.1", 0)
    await server.start()
    options = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        yield channel, servicer
    await server.drain(0)


def path(method):
    return f"/{SERVICE.full_name}/{method}"


async def test_a_caller_is_refused_before_its_message_is_read():
    async with serving() as (channel, _):
        # These never send one, so an answer shows that nothing waited for it.
        for method, metadata in (("GetModel", []), ("Tokenize", [*TOKEN, ("refuse", "1")])):
            call = channel.stream_unary(path(method))(metadata=metadata)
            assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
        model = await channel.unary_unary(path("GetModel"))(b"", metadata=TOKEN)
        assert pb.GetModelResponse.FromString(model).id == "GetModelRequest"
        answer = await channel.unary_unary(path("Tokenize"))(bytes(5 * MIB), metadata=TOKEN)
        assert pb.TokenizeResponse.FromString(answer).tokens == [5 * MIB]


async def test_a_message_that_never_comes_and_a_reply_that_is_never_read_have_deadlines():
    async with serving(timeout_s=0.2) as (channel, servicer):
        unread = channel.unary_stream(path("Chat"))(b"", metadata=TOKEN)
        for name in (path("Tokenize"), "/grpc.health.v1.Health/Check"):
            call = channel.stream_unary(name)(metadata=TOKEN)
            assert await call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            assert "--client-timeout-s" in await call.details()
        assert "--client-timeout-s" in str(await servicer.errors.get())
        unread.cancel()


async def test_connections_are_counted_and_a_silent_one_is_closed():
    server = Server(None, CallerLimits(max_connections=1, timeout_s=2))
    port = server.bind("127.0.0.1", 0)
    await server.start()
    first, first_writer = await asyncio.open_connection("127.0.0.1", port)
    assert await first.read(1)  # the server's settings
    second, second_writer = await asyncio.open_connection("127.0.0.1", port)
    assert await second.read() == b""
    async with asyncio.timeout(60):  # gRPC's own limit is 120 s
        await first.read()
    first_writer.close(), second_writer.close()
    await server.drain(0)


async def test_health_is_open_to_small_messages_only():
    async with serving() as (channel, _):
        health = health_pb2_grpc.HealthStub(channel)
        request = health_pb2.HealthCheckRequest
        assert (await health.Check(request())).status == health_pb2.HealthCheckResponse.SERVING
        assert (await health.Watch(request()).read()).status == 1
        assert await health.Check(request(service="other")).code() == grpc.StatusCode.NOT_FOUND
        for call in (
            health.Check(request(service="x" * 5000)),
            channel.unary_unary("/grpc.health.v1.Health/Check")(b"\xff"),
        ):
            assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture
def memory(monkeypatch):
    memory = SimpleNamespace(rss=1000 * MIB)
    process = SimpleNamespace(memory_info=lambda: memory)
    monkeypatch.setattr(arrivals.psutil, "Process", lambda: process)
    return memory


async def waiting(watch, count):
    messages = [asyncio.Queue() for _ in range(count)]
    reads = [asyncio.create_task(watch.read(SimpleNamespace(read=m.get))) for m in messages]
    await asyncio.sleep(0)
    return messages, reads


async def test_messages_that_outgrow_their_room_are_refused_and_the_oldest_last(memory):
    watch = Arrivals(600, lambda: 100 * MIB, lead_bytes=50 * MIB)
    messages, (oldest, second, third) = await waiting(watch, 3)
    memory.rss += 100 * MIB
    await asyncio.sleep(0.05)
    messages[1].put_nowait(b"fits")
    assert await second == b"fits"

    memory.rss += MIB
    with pytest.raises(Overloaded, match="--request-memory-bytes"):
        await third
    assert not oldest.done()
    memory.rss += 50 * MIB
    with pytest.raises(Overloaded):
        await oldest


async def test_calls_that_send_nothing_cannot_keep_a_new_one_out(memory, monkeypatch):
    monkeypatch.setattr(arrivals, "_MOST_WAITING", 2)
    messages, (oldest, *newer) = await waiting(Arrivals(600, lambda: MIB), 3)
    with pytest.raises(Overloaded):
        await oldest
    for message in messages:
        message.put_nowait(b"m")
    assert await asyncio.gather(*newer) == [b"m", b"m"]
