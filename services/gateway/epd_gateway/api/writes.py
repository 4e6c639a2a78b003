"""A transport whose small writes wait for the end of the event loop's turn.

A step's tokens are then all turned into events, and then all sent. A system call between every
two would leave the processor's caches cold for the next.
"""

import asyncio
from functools import partial
from typing import Any

_MOST_WAITING_BYTES = 64 << 10
"""More goes out at once, so that a slow reader holds its writer back."""


class Writes:
    """Those of all connections that wait. It serves one event loop."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Transport, bytes] = {}

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        waiting = self._waiting
        if not waiting:
            asyncio.get_running_loop().call_soon(self._send_all)
        waiting[transport] = data = waiting.get(transport, b"") + data
        if len(data) > _MOST_WAITING_BYTES:
            self.send(transport)

    def send(self, transport: asyncio.Transport) -> None:
        if (data := self._waiting.pop(transport, None)) and not transport.is_closing():
            transport.write(data)

    def _send_all(self) -> None:
        for transport in list(self._waiting):
            self.send(transport)


class BatchingTransport:
    def __init__(self, transport: asyncio.Transport, writes: Writes) -> None:
        self.write = partial(writes.add, transport)
        self._transport = transport
        self._writes = writes

    def close(self) -> None:
        self._writes.send(self._transport)
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
