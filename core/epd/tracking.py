"""Tells a gateway when a worker computes for a request, before it does.

A dead worker cannot say what it was doing, so it says so beforehand and waits until it has been
heard. That costs a round trip a step, and a gateway asks for it only after a death.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence

from epd.errors import InvalidRequest
from epd.plan import Ticket
from epd.tasks import race
from epd.v1.worker_pb2 import TrackRequest, TrackResponse

_ACKNOWLEDGE_S = 1.0
"""A gateway that is stuck holds up the others in the step no longer than this, and only once."""


class _Track:
    """One call of WorkerService.Track."""

    def __init__(self) -> None:
        self.outbox: asyncio.Queue[bool] = asyncio.Queue()
        self.heard = asyncio.Event()
        self._jobs = 0  # steps overlap, and a worker may have two stages
        self._unacknowledged = 0

    def begin(self) -> None:
        self._jobs += 1
        if self._jobs == 1:
            self.outbox.put_nowait(True)
            self._unacknowledged += 1
            if self._unacknowledged == 1:
                self.heard.clear()

    def end(self) -> None:
        if self._jobs == 1:
            self.outbox.put_nowait(False)
        self._jobs = max(self._jobs - 1, 0)  # a caller may have begun to track in mid-step

    def acknowledge(self) -> None:
        self._unacknowledged -= 1
        if not self._unacknowledged:
            self.heard.set()


class Tracker:
    """One stage's tracked tickets. While there are none, it looks at no ticket and never waits."""

    def __init__(self) -> None:
        self.tracks: dict[str, _Track] = {}  # by ticket id

    async def begin(self, tickets: Iterable[Ticket]) -> None:
        if not (tracks := self._tracks_of(tickets)):
            return
        for each in tracks:
            each.begin()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ACKNOWLEDGE_S):
                for each in tracks:
                    await each.heard.wait()
        for each in tracks:
            each.heard.set()

    def end(self, tickets: Iterable[Ticket]) -> None:
        for each in self._tracks_of(tickets):
            each.end()

    @contextlib.asynccontextmanager
    async def working(self, *tickets: Ticket) -> AsyncIterator[None]:
        try:
            await self.begin(tickets)
            yield
        finally:
            self.end(tickets)

    def _tracks_of(self, tickets: Iterable[Ticket]) -> list[_Track]:
        return [self.tracks[t.id] for t in tickets if t.id in self.tracks] if self.tracks else []


async def track(
    trackers: Sequence[Tracker],
    requests: AsyncIterator[TrackRequest],
    write: Callable[[TrackResponse], Awaitable[None]],
) -> None:
    """Serves WorkerService.Track for a worker with these stages."""
    ticket_id = (await anext(requests, TrackRequest())).ticket_id
    if not ticket_id or any(ticket_id in tracker.tracks for tracker in trackers):
        raise InvalidRequest("the first message must name a ticket that is not tracked yet")
    this = _Track()

    async def send() -> None:
        await write(TrackResponse(at_work=False))
        while True:
            await write(TrackResponse(at_work=await this.outbox.get()))

    async def listen() -> None:
        async for _ in requests:
            this.acknowledge()

    for tracker in trackers:
        tracker.tracks[ticket_id] = this
    try:
        await race(send(), listen())
    finally:
        this.heard.set()
        for tracker in trackers:
            del tracker.tracks[ticket_id]
