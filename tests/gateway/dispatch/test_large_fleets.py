"""A choice looks at a few workers, and still spreads the load and keeps keys in their places."""

import contextlib
import random
from collections import Counter

import pytest

from epd_gateway.dispatch.members import Member
from tests.gateway.dispatch.fakes import fleet_of
from tests.gateway.dispatch.test_routing import decoder_of, route_of
from tests.gateway.dispatch.test_slowness import pace, shares

KEYS = [b"%d" % number for number in range(3000)]


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def names(roles, count):
    return [f"{role}{number}" for role in roles for number in range(count)]


async def places(fleet):
    route = await route_of(fleet, units=1)
    return [(await route.encoder(key)).address for key in KEYS]


@pytest.mark.parametrize("each_role", [30, 1000])
async def test_a_request_looks_at_few_members_even_after_heartbeats(each_role, monkeypatch):
    fleet = await fleet_of(*names("epd", each_role))

    async def request():
        route = await route_of(fleet, units=1, known={"d3": 16, "p5": 32})
        decoder = await route.decode()
        assert route.source_for(decoder).address == "p5"
        await route.prefill(decoder, 0)
        await route.encoder(b"unit0")
        await fleet.cluster.will_hold(route.group, 100)
        assert fleet.cluster.problem() is None

    await fleet.kill("d0")  # so that those that have just left are consulted too
    await request()
    await fleet.report("d1", load={"running": 3})
    await pace(fleet, "p1", 0.1)
    seen = set()

    def spy(member, name):
        seen.add(id(member))
        return object.__getattribute__(member, name)

    monkeypatch.setattr(Member, "__getattribute__", spy)
    await request()
    assert 24 <= len(seen) <= 17 + 17 + 8


@pytest.mark.parametrize("role", ["p", "d", "pd"])
async def test_requests_with_one_prefix_spread_over_the_whole_fleet(role):
    fleet = await fleet_of(*names([role], 200), *(set("epd") - set(role)))
    counts = await shares(fleet, role, requests=2000)
    assert len(counts) == 200
    assert max(counts.values()) <= 12


async def test_an_idle_fleet_keeps_a_prefix_in_one_place_without_the_index():
    fleet = await fleet_of("p", *names("d", 200))
    assert len({await decoder_of(fleet) for _ in range(100)}) == 1


async def test_the_holder_of_a_prefix_or_a_unit_is_found_among_many():
    fleet = await fleet_of("p", *names("ed", 200))
    for number in range(0, 200, 10):
        known = {f"p{n}": 39 for n in range(20)} | {f"d{number}": 32, "d1": 16}
        assert await decoder_of(fleet, known=known) == f"d{number}"
        fleet.index = {b"unit0": [f"e{number}"]}
        assert (await (await route_of(fleet, units=1)).encoder(b"unit0")).address == f"e{number}"


async def test_a_slow_or_failed_worker_is_passed_over_among_many():
    fleet = await fleet_of("p", *names("d", 100))
    home = await decoder_of(fleet)
    assert await decoder_of(fleet, avoid={home}) != home
    for address in names("d", 100):
        await pace(fleet, address, 1 if address == home else 0.1)
    route, chosen = await route_of(fleet), Counter()
    with contextlib.ExitStack() as running:
        for _ in range(500):
            running.enter_context(route.decoding(member := await route.decode()))
            chosen[member.address] += 1
    assert (chosen[home], len(chosen)) == (0, 99)


async def test_gateways_agree_on_a_units_encoder_and_share_the_units_out():
    encoders = names("e", 30)
    first = await places(await fleet_of("pd", *encoders))
    assert first == await places(await fleet_of(*reversed(encoders), "pd"))
    counts = Counter(first)
    assert len(counts) == 30
    assert 60 <= min(counts.values()) <= max(counts.values()) <= 140


@pytest.mark.parametrize("count", [8, 9, 100])
async def test_few_units_move_when_an_encoder_comes_and_all_return_when_it_goes(count):
    fleet = await fleet_of("pd", *names("e", count))
    before = await places(fleet)
    await fleet.join("e-new", roles="e")
    moved = sum(a != b for a, b in zip(before, await places(fleet), strict=True))
    assert 0 < moved <= 2.5 * len(KEYS) / count
    await fleet.kill("e-new")
    assert await places(fleet) == before


async def test_a_worker_that_changes_its_roles_changes_its_pool():
    fleet = await fleet_of("p", "d1", "epd")
    await fleet.report("d1", load={"running": 9})
    assert await decoder_of(fleet) == "epd"
    await fleet.report("epd", accepting=["ROLE_PREFILL"])
    await fleet.kill("p")
    route = await route_of(fleet)
    decoder = await route.decode()
    assert (decoder.address, (await route.prefill(decoder, 0)).address) == ("d1", "epd")
    assert (await route.scorer()).address == "epd"
    assert fleet.cluster.group(media=True) is None
