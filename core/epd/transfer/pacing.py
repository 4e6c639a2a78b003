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


class Sending:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def chunks(self, data: memoryview) -> AsyncIterator[bytes]:
        """Each comes in a turn of the loop in which no other does."""
        for start in range(0, len(data), MESSAGE_BYTES):
            async with self._turn:
                await asyncio.sleep(0)
            yield bytes(data[start : start + MESSAGE_BYTES])


class Receiving:
    """Reads that wait together may all end together. A frozen peer holds up only its own."""

    def __init__(self) -> None:
        self._peers = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    def turn(self, address: str) -> contextlib.AbstractAsyncContextManager[None]:
        """For reading one message."""
        return self._peers.setdefault(address, asyncio.Semaphore(_READS_PER_PEER))
