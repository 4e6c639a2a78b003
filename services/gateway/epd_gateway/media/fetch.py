"""Fetches http(s) URLs within a deadline and a size limit.

This uses httpcore, the pool beneath httpx, since it accepts a network backend, and since it has
none of what httpx's client adds: a cookie jar, proxies from the environment, unbounded
decompression, and a log line with every URL.
"""

import asyncio
import base64
import io
import logging
import ssl
import zlib
from collections.abc import AsyncIterator
from contextlib import aclosing

import httpcore
import httpx

from epd.errors import InvalidRequest
from epd_gateway.budget import Account
from epd_gateway.media.guard import HostPolicy
from epd_gateway.media.limits import FILE, check_bytes
from epd_gateway.media.network import GuardedNetwork
from epd_gateway.media.settings import MediaSettings

MAX_REDIRECTS = 10
_MAX_HOST_CHARS = 254
_INFLATED_PIECE_BYTES = 128 << 10  # under a millisecond of the event loop
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "epd (media fetcher)", "Accept": "*/*", "Accept-Encoding": "identity"}
_CONNECTION_LOST = (httpcore.ReadError, httpcore.WriteError, httpcore.RemoteProtocolError)
_FETCH_ERRORS = (httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException, OSError)


class Fetcher:
    def __init__(self, settings: MediaSettings) -> None:
        self._max_bytes = settings.max_media_bytes
        self._timeout_s = settings.media_fetch_timeout_s
        self._pool = httpcore.AsyncConnectionPool(
            ssl_context=httpx.create_ssl_context(),
            network_backend=GuardedNetwork(HostPolicy(settings.allowed_media_domains)),
            # The caller bounds how many fetches run. A cap here would let a slow host stall all.
            max_connections=None,
            max_keepalive_connections=32,
            keepalive_expiry=4.0,
        )
        # Its debug lines hold response headers, and so the signed URLs that redirects lead to.
        logging.getLogger("httpcore.http11").setLevel(logging.INFO)

    async def fetch(self, url: str, account: Account) -> bytes:
        """Refusals name the host alone, since any other part of a URL may be a secret."""
        target = _parse(url)
        try:
            async with asyncio.timeout(self._timeout_s):
                for _ in range(MAX_REDIRECTS + 1):
                    async with aclosing(await self._get(target)) as response:
                        headers = httpx.Headers(response.headers)
                        if response.status in _REDIRECT_STATUSES and "location" in headers:
                            target = _parse(headers["location"], redirected_from=target)
                        elif httpx.codes.is_success(response.status):
                            return await self._read_body(response, headers, account)
                        else:
                            phrase = httpx.codes.get_reason_phrase(response.status)
                            raise _failure(target, f"it answered {response.status} {phrase}")
        except TimeoutError:
            limit = f"the limit of {self._timeout_s:g} s (--media-fetch-timeout-s)"
            raise _failure(target, f"it took longer than {limit}") from None
        except _FETCH_ERRORS as error:
            raise _failure(target, _explain(error)) from None
        raise _failure(target, f"it redirected more than {MAX_REDIRECTS} times")

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _get(self, url: httpx.URL) -> httpcore.Response:
        headers = {"Host": url.netloc.decode(), **_HEADERS}
        if url.userinfo:
            credentials = base64.b64encode(f"{url.username}:{url.password}".encode())
            headers["Authorization"] = f"Basic {credentials.decode()}"
        request = httpcore.Request(
            "GET",
            httpcore.URL(scheme=url.scheme, host=url.raw_host, port=url.port, target=url.raw_path),
            headers=list(headers.items()),
        )
        try:
            return await self._pool.handle_async_request(request)
        except _CONNECTION_LOST:
            # A server may close an idle connection just as it is reused.
            return await self._pool.handle_async_request(request)

    async def _read_body(
        self, response: httpcore.Response, headers: httpx.Headers, account: Account
    ) -> bytes:
        if (declared := headers.get("content-length", "")).isdecimal():
            check_bytes(int(declared), self._max_bytes)
            account.check(int(declared), FILE)
        chunks = response.aiter_stream()
        # Object stores send a file as it was uploaded, whatever `Accept-Encoding` says.
        match encoding := headers.get("content-encoding", "").lower():
            case "gzip" | "x-gzip" | "deflate":
                chunks = _inflated(chunks, self._max_bytes)
            case "br" | "zstd":
                raise InvalidRequest(f"The media's content encoding, {encoding}, is unsupported.")
        body = io.BytesIO()  # which hands its buffer over without a copy
        async for chunk in chunks:
            check_bytes(body.tell() + len(chunk), self._max_bytes)
            account.take(len(chunk), FILE)
            body.write(chunk)
        return body.getvalue()


def _parse(url: str, redirected_from: httpx.URL | None = None) -> httpx.URL:
    subject = "The media URL" if redirected_from is None else "The target of a media redirect"
    try:
        parsed = httpx.URL(url) if redirected_from is None else redirected_from.join(url)
    except (httpx.InvalidURL, ValueError):
        raise InvalidRequest(f"{subject} is malformed.") from None
    if parsed.scheme not in ("http", "https"):
        raise InvalidRequest(f"{subject} must start with http:// or https://.")
    valid_port = parsed.port is None or 0 < parsed.port < 2**16
    if not (valid_port and 0 < len(parsed.raw_host) <= _MAX_HOST_CHARS):
        raise InvalidRequest(f"{subject} is malformed: its host or port is not valid.")
    return parsed


async def _inflated(chunks: AsyncIterator[bytes], max_bytes: int) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either a gzip or a zlib header
    received = 0
    async for chunk in chunks:
        received += len(chunk)
        check_bytes(received, max_bytes)
        try:
            while not inflater.eof and (piece := inflater.decompress(chunk, _INFLATED_PIECE_BYTES)):
                yield piece
                chunk = inflater.unconsumed_tail
                await asyncio.sleep(0)
        except zlib.error:
            raise InvalidRequest("The media's compressed body is damaged.") from None
    if not inflater.eof:
        raise InvalidRequest("The media's compressed body is truncated.")


def _explain(error: Exception) -> str:
    """Never quotes the error's own text, which can hold whatever the peer sent."""
    cause = error.args[0] if error.args else None
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its TLS certificate was rejected ({cause.verify_message.rstrip('.')})"
    if isinstance(cause, ssl.SSLError):
        return "the TLS handshake failed"
    if isinstance(error, httpcore.ConnectError | httpcore.ConnectTimeout):
        return "the connection failed"
    return "its response was cut short or malformed"


def _failure(url: httpx.URL, reason: str) -> InvalidRequest:
    return InvalidRequest(f"Fetching media from {url.raw_host.decode()} failed: {reason.strip()}.")
