"""Bounds the memory of gRPC messages that are still on their way.

Once asked for a message, gRPC gathers all of it, and only then tells its size. It limits each
message, but Python cannot set its quota for all. So the process's own growth stands in for the
bytes that have come.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
import psutil

from epd.errors import Overloaded, RequestError
from epd.status import TooSlow

_LOOK_S = 0.01
_MOST_WAITING = 2048


@dataclass(eq=False)
class _Arrival:
    deadline: asyncio.Timeout
    lowest_bytes: int
    """The least that the process has held since the wait began."""
    error: RequestError | None = None


class Arrivals:
    """Together they may take `room()` bytes. The oldest has `lead_bytes` more, so one gets in."""

    def __init__(self, timeout_s: float, room: Callable[[], int], lead_bytes: int = 0) -> None:
        self._timeout_s = timeout_s
        self._room = room
        self._lead_bytes = lead_bytes
        self._waiting: dict[_Arrival, None] = {}  # the oldest first
        self._process = psutil.Process()
        self._next_look: asyncio.TimerHandle | None = None

    async def read(self, context: Any) -> bytes | None:
        """None if the caller has no more to send."""
        arrival = _Arrival(asyncio.timeout(self._timeout_s), self._process.memory_info().rss)
        self._waiting[arrival] = None
        self._look_soon()
        try:
            async with arrival.deadline:
                data = await context.read()
        except TimeoutError:
            late = f"the message did not come within {self._timeout_s:g} s (--client-timeout-s)"
            raise arrival.error or TooSlow(late) from None
        finally:
            self._waiting.pop(arrival, None)
        return None if data is grpc.aio.EOF else bytes(data)

    def _look_soon(self) -> None:
        if self._waiting and not self._next_look:
            self._next_look = asyncio.get_running_loop().call_later(_LOOK_S, self._look)

    def _look(self) -> None:
        resident, room = self._process.memory_info().rss, self._room()
        surplus = len(self._waiting) - _MOST_WAITING
        for place, arrival in enumerate(list(self._waiting)):
            arrival.lowest_bytes = min(arrival.lowest_bytes, resident)
            if resident - arrival.lowest_bytes > room + (0 if place else self._lead_bytes):
                self._refuse(arrival, "messages on their way fill --request-memory-bytes")
            elif place < surplus:
                self._refuse(arrival, f"{_MOST_WAITING} newer messages are on their way")
        self._next_look = None
        self._look_soon()

    def _refuse(self, arrival: _Arrival, reason: str) -> None:
        del self._waiting[arrival]
        if not arrival.deadline.expired():
            arrival.error = Overloaded(reason)
            arrival.deadline.reschedule(0)
