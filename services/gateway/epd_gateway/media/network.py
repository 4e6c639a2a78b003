"""Opens connections only to addresses that the host policy permits."""

import asyncio
import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import httpcore

from epd.errors import InvalidRequest
from epd_gateway.media.guard import HostPolicy

# How long one address may stay silent while the host has others, as with a broken IPv6 route.
_NEXT_ADDRESS_AFTER_S = 2.0


class GuardedNetwork(httpcore.AsyncNetworkBackend):
    """Resolves a name once, checks the answer, and connects to that very address.

    Every connection of the pool starts here, so redirects are covered, and a name server cannot
    give one answer to the check and another to the socket. The layers above still see the name,
    and use it for `Host`, SNI, the certificate check and the reuse of connections.
    """

    def __init__(self, policy: HostPolicy) -> None:
        self._policy = policy
        self._backend: httpcore.AsyncNetworkBackend = httpcore.AnyIOBackend()

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[httpcore.SOCKET_OPTION] | None = None,
    ) -> httpcore.AsyncNetworkStream:
        self._policy.check_host(host)
        *others, last = self._policy.permitted_addresses(host, await resolve(host))
        for address in others:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return _Stream(
                    await self._backend.connect_tcp(address, port, _NEXT_ADDRESS_AFTER_S)
                )
        return _Stream(await self._backend.connect_tcp(last, port, timeout))


async def resolve(host: str) -> list[str]:
    loop = asyncio.get_running_loop()
    try:
        answers = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InvalidRequest(f"The media host {host} cannot be resolved.") from None
    return list(dict.fromkeys(str(address[0]) for *_, address in answers))


class _Stream(httpcore.AsyncNetworkStream):
    """Closes its socket when a TLS handshake is cancelled, which httpcore's own stream does not."""

    def __init__(self, stream: httpcore.AsyncNetworkStream) -> None:
        self._stream = stream

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.AsyncNetworkStream:
        try:
            return await self._stream.start_tls(ssl_context, server_hostname, timeout)
        except asyncio.CancelledError:
            await self._stream.aclose()
            raise

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        return await self._stream.read(max_bytes, timeout)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        await self._stream.write(buffer, timeout)

    async def aclose(self) -> None:
        await self._stream.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._stream.get_extra_info(info)
