"""Real workers and switchers, with a Redis that is as stale as a test likes."""

import asyncio
import itertools
import random
from types import SimpleNamespace

import pytest

from epd import wire
from epd.fleet.directory import DirectoryDown
from epd.fleet.peers import Peers
from epd.fleet.switcher import Switcher
from epd.fleet.worker import Worker
from epd.roles import Roles
from epd.telemetry.counters import Counters
from epd.v1 import worker_pb2

SERVER = SimpleNamespace(add=lambda *service: None, dismiss=lambda timeout_s: None)


class Fleet:
    up = True

    def __init__(self, layout):
        self.workers, self.switchers, self.entries = {}, {}, []
        self.away, self.asked = False, 0
        self.delay = lambda: 1
        for kind in layout.split("/"):
            self.add(kind)

    def add(self, kind, **fields):
        name = f"w{len(self.switchers)}"
        fields = {"roles": wire.roles_to_proto(Roles.ALL), "max_model_len": 100, **fields}
        worker = Worker(worker_pb2.Worker(id=name, address=name, **fields), SERVER, Counters())
        worker.accepting = Roles.from_initials(kind)
        self.workers[name] = worker
        self.switchers[name] = Switcher(worker, Peers((), self, self._describe), 20)
        self.beat()

    def beat(self):
        self.entries = [worker.describe() for worker in self.workers.values()]

    def demand(self, name, **by_role):
        self.workers[name].demand.means = {Roles[k.upper()]: v for k, v in by_role.items()}

    async def look(self, *names):
        await asyncio.gather(*(self.switchers[name].look() for name in names or self.workers))

    @property
    def layout(self):
        return "/".join(worker.accepting.initials for worker in self.workers.values())

    async def members(self):
        if self.away:
            raise DirectoryDown
        return self.entries

    async def _describe(self, address):
        self.asked += 1
        await self._travel()
        answer = self.workers[address].describe() if address in self.workers else None
        await self._travel()
        return answer

    async def _travel(self):
        for _ in range(self.delay()):
            await asyncio.sleep(0)


async def test_one_worker_goes_to_where_requests_wait_and_says_why():
    fleet = Fleet("e/p/d/d/d")
    fleet.demand("w0", encoder=1.2)
    fleet.beat()
    for _ in range(3):  # on a listing that does not show the move
        await fleet.look()
    assert fleet.layout == "e/p/e/d/d"
    state = fleet.workers["w2"].describe().switching
    assert state.resting and dict(state.moves_to) == {"encoder": 1}
    assert state.recent[0].reason == "encoder was at 121% of its capacity, decode at 0%"


async def test_a_quiet_fleet_asks_two_peers_each_however_many_there_are():
    fleet = Fleet("/".join("epd" * 10))
    await fleet.look()
    assert fleet.asked == 2 * 30


async def test_two_that_would_each_leave_a_role_to_the_other_both_stay():
    fleet = Fleet("e/p/d/d")
    fleet.demand("w0", encoder=3)
    fleet.workers["w2"].switching.resting = True
    fleet.beat()  # by which w3 is to go
    fleet.workers["w2"].switching.resting = False
    await fleet.look("w2", "w3")
    assert fleet.layout == "e/p/d/d"
    await fleet.look("w2")
    await fleet.look("w3")
    assert fleet.layout == "e/p/e/d"


@pytest.mark.parametrize("seed", range(10))
async def test_no_role_is_ever_empty_whatever_the_order_of_messages_and_the_state_of_redis(seed):
    draw, fleet = random.Random(seed), Fleet("e/p/d/d/e")
    fleet.delay = lambda: draw.randrange(12)

    async def keep_looking(name):
        for _ in range(100):
            await fleet.look(name)
            assert set(fleet.layout) == set("epd/")

    async def upset():
        for turn in itertools.count():
            fleet.demand("w0", **{draw.choice(Roles.ALL.names): 5})
            for worker in fleet.workers.values():
                worker.switching.resting = draw.random() < 0.5
            fleet.away = turn > 20 and draw.random() < 0.3
            if draw.random() < 0.2:
                fleet.beat()
            for _ in range(draw.randrange(1, 30)):
                await asyncio.sleep(0)

    upsetting = asyncio.create_task(upset())
    await asyncio.gather(*map(keep_looking, fleet.workers))
    upsetting.cancel()
    assert sum(sum(w.switching.moves_to.values()) for w in fleet.workers.values()) > 3


@pytest.mark.parametrize("redis", ["stale", "away", "emptied"])
async def test_a_role_whose_worker_died_is_filled_at_the_next_look_and_no_sooner(redis):
    fleet = Fleet("e/p/d/d")
    await fleet.look()
    fleet.away = redis == "away"
    fleet.entries = [] if redis == "emptied" else fleet.entries
    await fleet.look()
    assert fleet.layout == "e/p/d/d"
    del fleet.workers["w0"]
    await fleet.look()
    assert fleet.layout == "p/e/d"


async def test_a_worker_that_drains_hands_its_role_on_and_takes_no_other():
    fleet = Fleet("e/p/d")
    fleet.workers["w0"].accepting = Roles.NONE
    fleet.beat()
    await fleet.look()
    assert fleet.layout == "/ep/d"


@pytest.mark.parametrize(
    "other",
    [
        {"language": {"fields": {"weights": "new"}}},
        {"vision": {"fields": {"kernels": "other"}}},
        {"adapters": {"sql": "digest"}},
        {"max_model_len": 50},
        {"tokenizer": "other"},
        {"llguidance": "0.1"},
    ],
    ids=lambda other: next(iter(other)),
)
async def test_no_role_is_left_to_a_worker_that_cannot_serve_the_same_requests(other):
    fleet = Fleet("e/p/d")
    fleet.add("epd", **other)
    await fleet.look()
    assert fleet.layout == "e/p/d/epd"
    fleet.add("epd", **other)
    for _ in range(2):
        await fleet.look()
        fleet.beat()
    assert fleet.layout == "e/p/d/d/ep"
