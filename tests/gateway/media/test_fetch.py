"""Every URL here leads to a server of the test's own, on loopback."""

import asyncio
import gzip
import logging
import socket
import traceback
import tracemalloc
import zlib

import pytest

from epd.errors import InvalidRequest
from epd_gateway.media import guard, network
from tests.gateway.media.server import FileServer, make_certificate

LOOPBACK = ("127.0.0.1", "localhost")
TOO_LARGE = r"limit of 100000 bytes \(--max-media-bytes\)"
TOO_SLOW = r"limit of 0.2 s \(--media-fetch-timeout-s\)"


@pytest.fixture
def server():
    with FileServer() as server:
        server.add("/cat", b"cat")
        yield server


@pytest.fixture
def sources(make_sources):
    return make_sources(allowed_media_domains=LOOPBACK, max_media_bytes=100_000)


@pytest.fixture
def impatient(make_sources):
    return make_sources(allowed_media_domains=LOOPBACK, media_fetch_timeout_s=0.2)


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.fixture
def certificate(tmp_path):
    return make_certificate(tmp_path)


async def test_sends_the_name_the_query_and_a_user_agent(sources, server):
    assert await sources.read(server.url("/cat?sig=a%2Fb+c#top", "localhost")) == b"cat"
    [request] = server.requests
    assert request.path == "/cat?sig=a%2Fb+c"
    assert request.headers["Host"] == f"localhost:{server.port}"
    assert request.headers["User-Agent"].startswith("epd")


async def test_the_current_content_is_read_every_time(sources, server):
    url = server.add("/pet", b"cat", headers={"Cache-Control": "max-age=3600"})
    assert await sources.read(url) == b"cat"
    server.add("/pet", b"dog")
    assert await sources.read(url) == b"dog"
    assert await sources.read(server.add("/PET", b"fish")) == b"fish"


async def test_connections_are_reused_and_cookies_are_not(sources, server):
    url = server.add("/login", b"cat", headers={"Set-Cookie": "user=alice"})
    await sources.read(url)
    await sources.read(url)
    first, second = server.requests
    assert first.client_port == second.client_port
    assert "Cookie" not in second.headers


async def test_a_connection_closed_at_reuse_is_replaced(sources, server):
    def hang_up_once(handler):
        server.add("/flaky", b"dog")
        handler.close_connection = True

    await sources.read(server.url("/cat"))
    assert await sources.read(server.add_handler("/flaky", hang_up_once)) == b"dog"


async def test_proxy_variables_are_ignored(make_sources, server, closed_port, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port}")
    monkeypatch.setenv("no_proxy", "")
    assert await make_sources(allowed_media_domains=LOOPBACK).read(server.url("/cat")) == b"cat"


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_redirects_are_followed(sources, server, status):
    server.add_redirect("/a/second", "../cat", status)
    url = server.add_redirect("/first", server.url("/a/second", "localhost"), status)
    assert await sources.read(url) == b"cat"


async def test_credentials_do_not_follow_a_redirect_to_another_host(sources, server):
    server.add_redirect("/away", server.url("/cat", "localhost"))
    await sources.read(server.url("/away", "user:p%40ss@127.0.0.1"))
    sent = [request.headers["Authorization"] for request in server.requests]
    assert sent == ["Basic dXNlcjpwQHNz", None]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("/start", "redirected more than 10 times"),
        ("/missing", "answered 404 Not Found"),
        ("file:///cat.jpg", "must start with http"),
        ("data:,cat", "must start with http"),
        ("http://[::1", "malformed"),
    ],
)
async def test_a_redirect_that_leads_nowhere_is_refused(sources, server, location, message):
    with pytest.raises(InvalidRequest, match=message):
        await sources.read(server.add_redirect("/start", location))


@pytest.mark.parametrize("status", [302, 403, 404, 500])
async def test_an_error_status_is_named(sources, server, status):
    with pytest.raises(InvalidRequest, match=f"from 127.0.0.1 failed: it answered {status}"):
        await sources.read(server.add("/error", b"cat", status))


@pytest.mark.parametrize(
    "url", ["http://", "http:cat", "http://localhost:99999/", "http://localhost:x/", "http://[::1"]
)
async def test_a_malformed_url_is_refused(sources, url):
    with pytest.raises(InvalidRequest, match="malformed"):
        await sources.read(url)


async def test_a_closed_port_is_refused(sources, closed_port):
    with pytest.raises(InvalidRequest, match="the connection failed"):
        await sources.read(f"http://127.0.0.1:{closed_port}/")


async def test_a_body_cut_short_is_refused(sources, server):
    url = server.add("/short", b"cat", headers={"Content-Length": 9, "Connection": "close"})
    with pytest.raises(InvalidRequest, match="cut short"):
        await sources.read(url)


async def test_the_deadline_covers_a_trickling_body(impatient, server):
    with pytest.raises(InvalidRequest, match=TOO_SLOW):
        await impatient.read(server.add_endless("/trickle", b"x", pause_s=0.01))


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_host_that_never_answers_is_refused_and_hung_up_on(impatient, scheme):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(InvalidRequest, match=TOO_SLOW):
            await impatient.read(f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/")
        listener.settimeout(10)
        with listener.accept()[0] as peer:
            peer.settimeout(10)
            while await asyncio.to_thread(peer.recv, 65536):
                pass


async def test_silent_hosts_hold_up_nobody_else(sources, server):
    url = server.add_silence("/silent")
    stuck = [asyncio.create_task(sources.read(url)) for _ in range(20)]
    assert await sources.read(server.url("/cat")) == b"cat"
    assert all(task.cancel() for task in stuck)
    await asyncio.wait(stuck)
    assert await sources.read(server.url("/cat")) == b"cat"


async def test_the_size_limit_is_inclusive(sources, server):
    assert await sources.read(server.add("/full", bytes(100_000))) == bytes(100_000)


async def test_a_declared_size_is_refused_without_waiting_for_the_body(sources, server):
    with pytest.raises(InvalidRequest, match=TOO_LARGE):
        await sources.read(server.add("/large", b"", headers={"Content-Length": 100_001}))


async def test_an_endless_body_is_cut_off(sources, server):
    with pytest.raises(InvalidRequest, match=TOO_LARGE):
        await sources.read(server.add_endless("/endless", bytes(4096)))


@pytest.mark.parametrize(
    ("encoding", "body"),
    [("gzip", gzip.compress(b"cat")), ("deflate", zlib.compress(b"cat")), ("utf-8", b"cat")],
    ids=["gzip", "deflate", "mislabelled"],
)
async def test_a_compressed_body_is_inflated(sources, server, encoding, body):
    url = server.add("/packed", body, headers={"Content-Encoding": encoding})
    assert await sources.read(url) == b"cat"


@pytest.mark.parametrize(
    ("encoding", "body", "message"),
    [
        ("gzip", b"not gzip", "damaged"),
        ("gzip", gzip.compress(b"cat")[:-9], "truncated"),
        ("br", b"cat", "br, is unsupported"),
    ],
    ids=["damaged", "truncated", "brotli"],
)
async def test_a_body_that_cannot_be_inflated_is_refused(sources, server, encoding, body, message):
    with pytest.raises(InvalidRequest, match=message):
        await sources.read(server.add("/packed", body, headers={"Content-Encoding": encoding}))


async def test_inflating_stops_at_the_limit(sources, server):
    url = server.add("/bomb", gzip.compress(bytes(30_000_000)), 200, {"Content-Encoding": "gzip"})
    await sources.read(server.url("/cat"))  # keeps first-use imports out of the measurement
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match=TOO_LARGE):
            await sources.read(url)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 5_000_000


@pytest.mark.parametrize("domains", [(), ("*",)])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
async def test_loopback_is_refused_unless_listed(make_sources, server, host, domains):
    with pytest.raises(InvalidRequest, match=r"non-public address.*--allowed-media-domains"):
        await make_sources(allowed_media_domains=domains).read(server.url("/cat", host))
    assert not server.requests


@pytest.mark.parametrize(("others", "message"), [((), "not listed"), (("*",), "non-public")])
async def test_every_redirect_is_guarded(make_sources, server, others, message):
    server.add_redirect("/away", server.url("/cat", "127.0.0.1"))
    sources = make_sources(allowed_media_domains=("localhost", *others))
    with pytest.raises(InvalidRequest, match=message):
        await sources.read(server.url("/away", "localhost"))
    assert [request.path for request in server.requests] == ["/away"]


async def test_the_checked_address_is_the_one_connected_to(make_sources, server, monkeypatch):
    lookups = []

    def answer_once(host, *_, **__):
        lookups.append(host)
        if len(lookups) > 1:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", answer_once)
    monkeypatch.setattr(guard, "is_public", lambda address: address == "127.0.0.1")
    sources = make_sources()
    assert await sources.read(server.url("/cat", "first.test")) == b"cat"
    assert lookups == ["first.test"]
    with pytest.raises(InvalidRequest, match=r"second\.test cannot be resolved"):
        await sources.read(server.url("/cat", "second.test"))


async def test_the_next_address_is_tried_when_one_fails(sources, server, monkeypatch):
    async def resolve(_):
        return ["127.0.0.2", "127.0.0.1"]

    monkeypatch.setattr(network, "resolve", resolve)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.2", server.port))
        assert await sources.read(server.url("/cat", "localhost")) == b"cat"


async def test_https_checks_the_certificate_against_the_name(
    make_sources, certificate, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    sources = make_sources(allowed_media_domains=LOOPBACK)
    with FileServer(certificate) as server:
        server.add("/cat", b"cat")
        assert await sources.read(server.url("/cat", "localhost")) == b"cat"
        assert server.server_names == ["localhost"]
        # The same address under another name must not inherit the verified connection.
        with pytest.raises(InvalidRequest, match=r"certificate was rejected.*mismatch"):
            await sources.read(server.url("/cat", "127.0.0.1"))


async def test_an_untrusted_certificate_is_refused(sources, certificate):
    with FileServer(certificate) as server, pytest.raises(InvalidRequest, match=r"self.signed"):
        await sources.read(server.url("/cat", "localhost"))


@pytest.mark.parametrize("path", ["/missing", "/garbled"])
async def test_no_secret_reaches_a_message_or_a_log(sources, server, caplog, path):
    caplog.set_level(logging.DEBUG)
    server.add_handler("/garbled", lambda handler: handler.wfile.write(b"hunter2\r\n\r\n"))
    server.add_redirect("/signed", f"{path}?signature=hunter2")
    url = server.url("/signed?token=hunter2", "user:hunter2@127.0.0.1")
    with pytest.raises(InvalidRequest) as refusal:
        await sources.read(url)
    assert "hunter2" not in caplog.text + "".join(traceback.format_exception(refusal.value))
