"""Does a piece of work once, however many tasks ask for it at the same time."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass
class _Flight(Generic[Value]):
    holders: int = 0
    work: asyncio.Future[Value] | None = None
    over: asyncio.Event = field(default_factory=asyncio.Event)


class SingleFlight(Generic[Key, Value]):
    """A key's work and its outcome last until its last holder leaves, which cancels the work."""

    def __init__(self) -> None:
        self._flights: dict[Key, _Flight[Value]] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._flights

    async def run(self, key: Key, start: Callable[[], Awaitable[Value]]) -> Value:
        """Hold `key` until its work ends, and `start` that work if nobody has."""
        flight = self._flights.setdefault(key, _Flight())
        flight.holders += 1
        try:
            flight.work = flight.work or asyncio.ensure_future(start())
            return await asyncio.shield(flight.work)
        finally:
            flight.holders -= 1
            if flight.holders == 0:
                del self._flights[key]
                flight.over.set()
                if flight.work:
                    flight.work.cancel()
                    flight.work = None  # its error refers to the frames that refer to this

    async def wait(self, key: Key) -> None:
        """Until nobody holds `key`. This keeps no work alive."""
        while flight := self._flights.get(key):
            await flight.over.wait()
