"""How the connections share each turn of the event loop.

Small writes wait for the turn's end. A step's tokens are then all turned into events, and then all
sent: a system call between every two would leave the processor's caches cold for the next.

Requests with a body begin a few at a time, and large ones are read a few at a time. A turn would
otherwise last longer the more there are, and /health and the streams would wait for all of them.
"""

import asyncio
import itertools
from functools import partial
from typing import Any

_MOST_WAITING_BYTES = 64 << 10
"""More goes out at once, so that a slow reader holds its writer back."""
_READERS_PER_TURN = 2
_STARTS_PER_TURN = 8


class Turns:
    """It serves one event loop."""

    def __init__(self) -> None:
        self._writes: dict[asyncio.Transport, bytes] = {}
        self._readers: dict[asyncio.Transport, None] = {}  # paused, the longest first
        self._next_readers: asyncio.Handle | None = None
        self._starts = asyncio.Semaphore(_STARTS_PER_TURN)

    async def start(self) -> None:
        """Returns in a turn in which few other callers do."""
        await self._starts.acquire()
        asyncio.get_running_loop().call_soon(self._starts.release)

    def write(self, transport: asyncio.Transport, data: bytes) -> None:
        writes = self._writes
        if not writes:
            asyncio.get_running_loop().call_soon(self._send_all)
        writes[transport] = data = writes.get(transport, b"") + data
        if len(data) > _MOST_WAITING_BYTES:
            self.send(transport)

    def send(self, transport: asyncio.Transport) -> None:
        if (data := self._writes.pop(transport, None)) and not transport.is_closing():
            transport.write(data)

    def _send_all(self) -> None:
        for transport in list(self._writes):
            self.send(transport)

    def pause_reading(self, transport: asyncio.Transport) -> None:
        self._readers.pop(transport, None)
        transport.pause_reading()

    def resume_reading(self, transport: asyncio.Transport) -> None:
        self._readers[transport] = None
        self._resume_soon()

    def _resume_soon(self) -> None:
        if self._readers and not self._next_readers:
            self._next_readers = asyncio.get_running_loop().call_soon(self._resume_some)

    def _resume_some(self) -> None:
        for transport in list(itertools.islice(self._readers, _READERS_PER_TURN)):
            del self._readers[transport]
            if not transport.is_closing():
                transport.resume_reading()
        self._next_readers = None
        self._resume_soon()


class TurnTakingTransport:
    def __init__(self, transport: asyncio.Transport, turns: Turns) -> None:
        self.write = partial(turns.write, transport)
        self.pause_reading = partial(turns.pause_reading, transport)
        self.resume_reading = partial(turns.resume_reading, transport)
        self._transport = transport
        self._turns = turns

    def close(self) -> None:
        self._turns.send(self._transport)
        self._transport.close()

    def write_eof(self) -> None:
        self._turns.send(self._transport)
        self._transport.write_eof()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
