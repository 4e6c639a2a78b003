import asyncio

import pytest

from epd import tracking
from epd.errors import InvalidRequest
from epd.plan import Ticket
from epd.tracking import Tracker, track
from epd.v1.worker_pb2 import TrackRequest
from tests.gateway.dispatch.fakes import settle

TRACKED, OTHER = Ticket("tracked"), Ticket("other")


class Caller:
    def __init__(self, *trackers):
        self.heard, self._outbox = [], asyncio.Queue()
        self._outbox.put_nowait(TrackRequest(ticket_id=TRACKED.id))
        self.call = asyncio.create_task(track(trackers, self._requests(), self._hear))

    def acknowledge(self):
        self._outbox.put_nowait(TrackRequest())

    async def _requests(self):
        while True:
            yield await self._outbox.get()

    async def _hear(self, response):
        self.heard.append(response.at_work)


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(tracking, "_ACKNOWLEDGE_S", 600)


async def begin(tracker, *tickets):
    await settle()
    step = asyncio.create_task(tracker.begin(tickets))
    await settle()
    return step


async def test_a_step_waits_until_the_caller_has_heard_and_the_last_to_end_says_so():
    engine, encoder = Tracker(), Tracker()
    caller = Caller(engine, encoder)
    assert (await begin(engine, OTHER)).done()
    steps = [await begin(engine, OTHER, TRACKED), await begin(encoder, TRACKED)]
    assert (caller.heard, any(step.done() for step in steps)) == ([False, True], False)
    caller.acknowledge()
    await asyncio.gather(*steps)

    for tracker, heard in ((engine, [False, True]), (encoder, [False, True, False])):
        tracker.end([TRACKED])
        await settle()
        assert caller.heard == heard
    step = await begin(engine, TRACKED)
    assert not step.done()
    caller.call.cancel()
    await step
    assert engine.tracks == encoder.tracks == {}


async def test_a_caller_that_is_stuck_is_waited_for_only_once(monkeypatch):
    caller = Caller(tracker := Tracker())
    with monkeypatch.context() as patch:
        patch.setattr(tracking, "_ACKNOWLEDGE_S", 0)
        await (await begin(tracker, TRACKED))
    tracker.end([TRACKED])
    assert (await begin(tracker, TRACKED)).done()
    assert caller.heard == [False, True, False, True]


async def test_a_ticket_is_tracked_by_one_call():
    first = Caller(tracker := Tracker())
    with pytest.raises(InvalidRequest, match="not tracked yet"):
        await Caller(tracker).call
    assert not first.call.done()
