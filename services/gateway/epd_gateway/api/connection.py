"""An HTTP connection whose writes wait for the end of the event loop's turn.

A step's tokens are then all turned into events, and then all sent. A system call between every
two would leave the processor's caches cold for the next.
"""

import asyncio
from functools import partial
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class _Writes:
    """Those of all connections that wait."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Transport, bytes] = {}

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        waiting = self._waiting
        if not waiting:
            asyncio.get_running_loop().call_soon(self._send_all)
        waiting[transport] = waiting.get(transport, b"") + data

    def send(self, transport: asyncio.Transport) -> None:
        if (data := self._waiting.pop(transport, None)) and not transport.is_closing():
            transport.write(data)

    def _send_all(self) -> None:
        for transport in list(self._waiting):
            self.send(transport)


class _Transport:
    def __init__(self, transport: asyncio.Transport, writes: _Writes) -> None:
        self.write = partial(writes.add, transport)
        self._transport = transport
        self._writes = writes

    def close(self) -> None:
        self._writes.send(self._transport)
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def http_protocol() -> type[asyncio.Protocol]:
    """For uvicorn's `http` setting. It serves one event loop."""
    writes = _Writes()

    class Protocol(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(cast(asyncio.Transport, _Transport(transport, writes)))

    return Protocol
