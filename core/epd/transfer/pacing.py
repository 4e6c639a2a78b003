"""Keeps bulk messages from holding up the event loop.

protobuf and gRPC copy a message several times, on the loop and with the GIL. So messages are
small, and few are handled in one turn of the loop however many pulls are running.
"""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator

MESSAGE_BYTES = 256 << 10
_READS_PER_PEER = 2


class Turns:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def take(self) -> None:
        """Returns in a turn of the loop in which no other caller does."""
        async with self._lock:
            await asyncio.sleep(0)


class Sending:
    def __init__(self) -> None:
        self._turns = Turns()

    async def chunks(self, data: memoryview) -> AsyncIterator[bytes]:
        for start in range(0, len(data), MESSAGE_BYTES):
            await self._turns.take()
            yield bytes(data[start : start + MESSAGE_BYTES])


class Receiving:
    """Reads that wait together may all end together. A frozen peer holds up only its own."""

    def __init__(self) -> None:
        self._peers = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    def turn(self, address: str) -> contextlib.AbstractAsyncContextManager[None]:
        """For reading one message."""
        return self._peers.setdefault(address, asyncio.Semaphore(_READS_PER_PEER))
