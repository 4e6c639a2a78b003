"""Real sockets, in front of an application that only echoes."""

import asyncio
import contextlib
import json
import shutil
import socket
import ssl
import sys
import time
from dataclasses import dataclass, field, replace

import httpx
import pytest

from epd_gateway.api.connection import MAX_HEAD_BYTES, MAX_HEADERS
from epd_gateway.api.listener import Listener, fit_connections, listen
from epd_gateway.api.tls import PublicTls
from epd_gateway.settings import GatewaySettings, LimitSettings
from tests.support.certificates import certificate

PATIENCE_S = 120
UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture(scope="module")
def key_pair(tmp_path_factory):
    return certificate(tmp_path_factory.mktemp("tls"), "gateway.test")


def post(length, headers=b"", path=b"/"):
    return b"POST %b HTTP/1.1\r\nHost: x\r\n%bContent-Length: %d\r\n\r\n" % (path, headers, length)


@dataclass
class Door:
    port: int = 0
    trust: ssl.SSLContext | None = None
    serving: asyncio.Task | None = None
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    release: asyncio.Event = field(default_factory=asyncio.Event)
    held: asyncio.Queue = field(default_factory=asyncio.Queue)
    endless_reply_ended: asyncio.Event = field(default_factory=asyncio.Event)
    writers: list = field(default_factory=list)

    async def app(self, scope, receive, send):
        path, body, more = scope["path"], b"", scope["path"] != "/unread"
        if path == "/late":
            await self.hold()
        while more:
            if (message := await receive())["type"] == "http.disconnect":
                return
            body, more = body + message["body"], message["more_body"]
        if path == "/hold":
            await self.hold()
        if path == "/endless":
            await send({"type": "http.response.start", "status": 200})
            leaving = asyncio.create_task(receive())
            while not leaving.done():
                await send({"type": "http.response.body", "body": bytes(10**5), "more_body": True})
                await asyncio.sleep(0)
            self.endless_reply_ended.set()
            return
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def hold(self):
        self.held.put_nowait(None)
        await self.release.wait()

    async def open(self, data=b"", *, handshake=True):
        trust = self.trust if handshake else None
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, ssl=trust)
        self.writers.append(writer)
        writer.write(data)
        return reader, writer


async def reply(reader):
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    length = head.partition(b"content-length: ")[2].partition(b"\r")[0]
    return int(head.split()[1]), await reader.readexactly(int(length or 0))


async def refusal(reader):
    status, body = await reply(reader)
    return status, json.loads(body)["error"]["message"]


async def rest(reader):
    with contextlib.suppress(ConnectionError):
        return await reader.read()
    return b""


@pytest.fixture(params=["plain", "tls"])
async def start(request, key_pair):
    door, tls = Door(), None
    if request.param == "tls":
        key, cert = key_pair
        tls = PublicTls.of(GatewaySettings(ssl_certfile=cert, ssl_keyfile=key)).http
        door.trust = ssl.create_default_context(cafile=cert)

    def start(**limits):
        port = listen("127.0.0.1", 0, shared=False)
        door.port = port.getsockname()[1]
        listener = Listener(door.app, LimitSettings(**limits), tls, drain_s=600)
        door.serving = asyncio.create_task(listener.serve(port, door.stop))
        return door

    # uvloop swallows the exception by which pytest would end a test that hangs.
    asyncio.get_running_loop().call_later(PATIENCE_S, asyncio.get_running_loop().stop)
    yield start
    for writer in door.writers:
        writer.transport.abort()
    door.release.set(), door.stop.set()
    await door.serving


@pytest.mark.parametrize("piece", [1, 10_000])
async def test_an_offer_to_upgrade_is_declined_and_loses_no_body(start, piece):
    chunked = b"POST / HTTP/1.1\r\n%bTransfer-Encoding: chunked\r\n\r\n" % UPGRADE
    websocket = b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    data = post(3, UPGRADE) + b"one" + chunked + b"1\r\nt\r\n2\r\nwo\r\n0\r\n\r\n" + websocket
    reader, writer = await start().open()
    for offset in range(0, len(data), piece):
        writer.write(data[offset : offset + piece])
        await asyncio.sleep(0)
    assert [await reply(reader) for _ in range(3)] == [(200, b"one"), (200, b"two"), (200, b"")]

    writer.write(post(4, UPGRADE + b"Expect: 100-continue\r\n"))
    assert await reply(reader) == (100, b"")
    writer.write(b"four")
    assert await reply(reader) == (200, b"four")


@pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl on PATH")
async def test_curl_asking_for_http2_is_answered(start, key_pair):
    door, body = start(), b"0123456789" * 200_000
    url = f"{'https' if door.trust else 'http'}://127.0.0.1:{door.port}/"
    curl = await asyncio.create_subprocess_exec(
        *("curl", "-s", "--http2", "--noproxy", "*", "--cacert", str(key_pair[1])),
        *("--data-binary", "@-", url),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    assert (await curl.communicate(body))[0] == body


async def test_a_request_that_stops_gets_a_408_wherever_it_stops(start):
    door = start(client_timeout_s=1)
    chunked = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"
    for reader, _ in [await door.open(d) for d in (b"P", GET[:-2], post(9) + b"{", chunked)]:
        status, message = await refusal(reader)
        assert (status, "--client-timeout-s" in message, await rest(reader)) == (408, True, b"")


async def test_a_408_has_the_shape_of_the_api_that_was_called(start):
    reader, _ = await start(client_timeout_s=1).open(post(9, path=b"/v1/messages?beta=true"))
    status, body = await reply(reader)
    assert (status, json.loads(body)["error"]["type"]) == (408, "timeout_error")


async def test_a_trickle_is_cut_off_and_a_slow_steady_upload_is_not(start):
    door = start(client_timeout_s=1)
    dripping, drip = await door.open(post(10**6))
    steady, pour = await door.open(post(25 * 2000))
    refused = asyncio.create_task(refusal(dripping))
    for _ in range(25):
        refused.done() or drip.write(b" ")
        pour.write(bytes(2000))
        await asyncio.sleep(0.1)
    assert await reply(steady) == (200, bytes(25 * 2000))
    assert refused.done() and refused.result()[0] == 408


async def test_time_that_the_gateway_takes_is_not_held_against_the_client(start):
    door = start(client_timeout_s=1, keep_alive_timeout_s=1)
    answered, _ = await door.open(post(2, path=b"/hold") + b"ok")
    unread, _ = await door.open(post(10**6, path=b"/late") + bytes(10**6))
    await asyncio.sleep(1.6)
    door.release.set()
    assert (await reply(answered), await reply(unread)) == ((200, b"ok"), (200, bytes(10**6)))


async def test_a_refusal_that_ends_the_connection_reaches_a_client_that_is_still_sending(start):
    door = start()
    url = f"{'https' if door.trust else 'http'}://127.0.0.1:{door.port}/unread"
    async with httpx.AsyncClient(verify=door.trust or True, trust_env=False, timeout=60) as client:
        response = await client.post(url, content=bytes(30 << 20), headers={"Connection": "close"})
    assert response.status_code == 200


async def test_a_refused_body_is_read_for_a_while_and_gets_no_second_reply(start):
    door = start(client_timeout_s=2)
    reader, _ = await door.open(post(10**6, path=b"/unread") + bytes(10**6) + GET)
    assert [await reply(reader) for _ in range(2)] == [(200, b"")] * 2

    reader, writer = await door.open(post(10**12, path=b"/unread"))
    assert await reply(reader) == (200, b"")
    ending = asyncio.create_task(rest(reader))
    while not writer.is_closing() and not ending.done():
        writer.write(bytes(10_000))
        await asyncio.sleep(0.05)
    assert await ending == b""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has TCP_USER_TIMEOUT")
async def test_a_client_that_never_reads_is_cut_off(start):
    door = start(client_timeout_s=1)
    await door.open(post(0, path=b"/endless"))
    await door.endless_reply_ended.wait()


async def test_a_last_reply_is_whole_though_its_reader_is_late(start):
    door, body = start(keep_alive_timeout_s=1), bytes(range(256)) * 50_000

    def read_late():  # uvloop's own TLS client loses the end of what a server sent and closed
        client = socket.create_connection(("127.0.0.1", door.port))
        client = (
            door.trust.wrap_socket(client, server_hostname="127.0.0.1") if door.trust else client
        )
        with client, client.makefile("rb") as file:
            client.sendall(post(len(body), b"Connection: close\r\n") + body)
            time.sleep(0.8)
            return file.read()

    assert (await asyncio.to_thread(read_late)).endswith(b"\r\n\r\n" + body)


async def test_an_idle_connection_outlasts_the_client_timeout_and_ends_at_its_own(start):
    reader, writer = await start(client_timeout_s=0.5, keep_alive_timeout_s=2.5).open(GET)
    assert await reply(reader) == (200, b"")
    await asyncio.sleep(0.8)
    writer.write(GET + b"\r\n")
    assert await reply(reader) == (200, b"")
    writer.write(b"\r\n")  # which begins no request
    assert await rest(reader) == b""


def test_idle_connections_outlast_the_common_pools():
    go, okhttp, google_load_balancer = 90, 300, 600
    assert LimitSettings().keep_alive_timeout_s > max(go, okhttp, google_load_balancer)


async def test_a_head_is_bounded_and_a_bad_one_is_named(start):
    door, line = start(), b"GET / HTTP/1.1\r\n"
    cases = {
        line + b"Cookie: " + b"a" * MAX_HEAD_BYTES: 431,
        line + b"Cookie: " + b"a" * MAX_HEAD_BYTES + b"\r\n\r\n": 431,
        b"GET /" + b"a" * MAX_HEAD_BYTES: 431,
        line + b"a: b\r\n" * (MAX_HEADERS + 1) + b"\r\n": 431,
        b"\x16\x03\x01": 400,
        b"CONNECT / HTTP/1.1\r\n\r\n": 400,
    }
    for data, status in cases.items():
        assert (await refusal((await door.open(data))[0]))[0] == status, data[:30]
    reader, _ = await door.open((line + b"Cookie: " + b"a" * 60_000 + b"\r\n\r\n") * 3)
    assert [await reply(reader) for _ in range(3)] == [(200, b"")] * 3


async def test_requests_cannot_pile_up_on_one_connection(start):
    reader, _ = await start().open(post(0, path=b"/hold") + GET * 100)
    assert await rest(reader) == b""


async def test_idle_connections_make_way_and_those_being_answered_do_not(start, caplog):
    door = start(max_connections=8)
    answered, _ = await door.open(post(2, path=b"/hold") + b"ok")
    await door.held.get()
    idle = [await door.open(handshake=False) for _ in range(10)]
    idle += [await door.open(data) for data in (b"", b"GET", post(9) + b"{") * 10]

    newcomer, _ = await door.open(GET)
    assert await reply(newcomer) == (200, b"")
    assert [await rest(reader) for reader, _ in idle[:30]] == [b""] * 30
    door.release.set()
    assert await reply(answered) == (200, b"ok")
    assert caplog.text.count("--max-connections") == 1


async def test_a_drain_finishes_requests_and_waits_for_no_idle_client(start):
    door = start()
    answered, _ = await door.open(post(2, path=b"/hold") + b"ok")
    await door.held.get()
    idle, writer = await door.open(GET)
    await reply(idle)
    writer.transport.pause_reading()  # as in a pool, where nobody answers TLS's goodbye
    door.stop.set()
    await asyncio.sleep(0.3)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", door.port))
    door.release.set()
    assert await reply(answered) == (200, b"ok")
    async with asyncio.timeout(20):  # TLS would wait for 30 s
        await door.serving


def test_limits_are_lowered_to_the_open_files_with_a_notice(caplog):
    limits = LimitSettings()
    assert fit_connections(limits, 1 << 20) == replace(limits, max_connections=2048)
    many = LimitSettings(max_concurrent_requests=5000)
    assert fit_connections(many, 1 << 20).max_connections == 10_000
    assert not caplog.text
    fitted = fit_connections(limits, 1024)
    assert (fitted.max_connections, fitted.max_concurrent_requests) == (341, 255)
    assert "only 1024 files" in caplog.text
