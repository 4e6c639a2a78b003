"""Tells Redis about a worker and its keys, in batches and off every request's path."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable

from epd.fleet.directory import INDEX_TTL_S, Directory, DirectoryDown
from epd.v1 import worker_pb2

_HEARTBEAT_S = 1.0
_BATCH_KEYS = 200
_BATCH_PAUSE_S = 0.02
"""With the batch size, the limit on the rate at which a worker writes to a Redis that is back."""


class HeldKeys:
    """The indexed keys that a worker holds, and the changes that Redis has not heard of."""

    def __init__(self, *, announced: bool) -> None:
        self._announced = announced
        self._keys: set[bytes] = set()
        self._changes: dict[bytes, bool] = {}
        self.changed = asyncio.Event()

    def add(self, key: bytes) -> None:
        if self._announced:
            self._keys.add(key)
            self._changes[key] = True
            self.changed.set()

    def remove(self, key: bytes) -> None:
        if key in self._keys:
            self._keys.remove(key)
            self._changes[key] = False
            self.changed.set()

    def take_changes(self, most: int) -> dict[bytes, bool]:
        keys = list(itertools.islice(self._changes, most))
        changes = {key: self._changes.pop(key) for key in keys}
        if not self._changes:
            self.changed.clear()
        return changes

    def drop_changes(self) -> None:
        self._changes.clear()
        self.changed.clear()

    def repeat_all(self) -> None:
        for key in self._keys:
            self.add(key)


async def announce(
    directory: Directory, describe: Callable[[], worker_pb2.Worker], held: HeldKeys
) -> None:
    repeat_at = 0.0
    while True:
        next_beat = time.monotonic() + _HEARTBEAT_S
        try:
            worker = describe()
            if await directory.heartbeat(worker) or time.monotonic() >= repeat_at:
                held.repeat_all()
                repeat_at = time.monotonic() + INDEX_TTL_S / 2
            while await _is_set_before(held.changed, next_beat):
                await directory.update(worker.id, held.take_changes(_BATCH_KEYS))
                await asyncio.sleep(_BATCH_PAUSE_S)
        except DirectoryDown:
            held.drop_changes()  # or they would pile up for as long as Redis is away
            repeat_at = 0.0
            await asyncio.sleep(_HEARTBEAT_S)


async def _is_set_before(event: asyncio.Event, deadline: float) -> bool:
    remaining_s = deadline - time.monotonic()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(remaining_s):
            await event.wait()
    return remaining_s > 0 and event.is_set()
