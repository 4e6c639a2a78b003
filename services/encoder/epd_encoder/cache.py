"""The encoder's memory: embeddings by key, bounded in bytes, the least recently used evicted."""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass, field

from torch import Tensor

from epd.errors import RequestError
from epd.fleet.announcer import HeldKeys


@dataclass(eq=False)
class Entry:
    """Room for an embedding, from before it is computed."""

    key: bytes
    size: int
    pins: int = 1
    result: Tensor | RequestError | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait(self) -> None:
        await self.settled.wait()
        if isinstance(self.result, RequestError):
            raise RequestError(str(self.result))


class EmbeddingCache:
    def __init__(self, capacity_bytes: int, held: HeldKeys) -> None:
        self.capacity_bytes = capacity_bytes
        self.pinned_bytes = 0
        self._stored_bytes = 0
        self._held = held
        self._entries: dict[bytes, Entry] = {}
        self._unpinned: OrderedDict[bytes, Entry] = OrderedDict()
        self._room_made = asyncio.Event()

    def find(self, key: bytes) -> Tensor | None:
        entry = self._entries.get(key)
        return entry.result if entry and isinstance(entry.result, Tensor) else None

    def pin(self, key: bytes) -> Entry | None:
        """The entry for `key`, whether it is settled or still being computed."""
        if entry := self._entries.get(key):
            if self._unpinned.pop(key, None):
                self.pinned_bytes += entry.size
            entry.pins += 1
        return entry

    async def create(self, key: bytes, size: int) -> Entry:
        """Wait for room and return a pinned, empty entry. `key` must have none."""
        while self.pinned_bytes + size > self.capacity_bytes:
            self._room_made.clear()
            await self._room_made.wait()
        while self._stored_bytes + size > self.capacity_bytes:
            self._remove(next(iter(self._unpinned.values())))
        self._entries[key] = entry = Entry(key, size)
        self.pinned_bytes += size
        self._stored_bytes += size
        return entry

    def settle(self, entry: Entry, result: Tensor | RequestError) -> None:
        entry.result = result
        entry.settled.set()
        if isinstance(result, Tensor):
            self._held.add(entry.key)

    def unpin(self, entry: Entry) -> None:
        entry.pins -= 1
        if entry.pins > 0:
            return
        self.pinned_bytes -= entry.size
        self._unpinned[entry.key] = entry
        if not isinstance(entry.result, Tensor):
            self._remove(entry)
        self._room_made.set()

    def clear(self) -> None:
        for entry in list(self._unpinned.values()):
            self._remove(entry)

    def _remove(self, entry: Entry) -> None:
        del self._entries[entry.key], self._unpinned[entry.key]
        self._stored_bytes -= entry.size
        self._held.remove(entry.key)
