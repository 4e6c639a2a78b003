"""A worker that is much slower than its peers gets less work, in each role."""

import contextlib
from collections import Counter

import pytest

from tests.gateway.dispatch.fakes import fleet_of
from tests.gateway.dispatch.test_routing import decoder_of, route_of


async def pace(fleet, address, step_s, step_work=8, sustained=True):
    stage = "vision" if address.startswith("e") else "language"
    fields = {"step_s": step_s, "step_work": step_work, "sustained": sustained}
    await fleet.report(address, paces={stage: fields})


async def shares(fleet, role, requests=1100):
    """Of requests that come together."""
    route, chosen = await route_of(fleet, units=1), Counter()
    with contextlib.ExitStack() as running:
        for number in range(requests):
            if role == "e":
                member = await route.encoder(b"%d" % number)
            elif role == "p":
                member = await route.prefill(await route.decode(), 0)
                running.enter_context(route.prefilling(member, 0))
            else:
                member = await route.decode()
                running.enter_context(route.decoding(member))
            chosen[member.address] += 1
    return chosen


@pytest.mark.parametrize("role", ["e", "p", "d", "pd"])
@pytest.mark.parametrize("recovery", [{"step_s": 0.1}, {"step_s": 1, "sustained": False}])
async def test_one_that_is_ten_times_slower_gets_a_tenth_and_later_its_share_again(role, recovery):
    quick, slow = f"{role}1", f"{role}2"
    fleet = await fleet_of(quick, slow, *(set("epd") - set(role)))
    before = await shares(fleet, role)
    await pace(fleet, quick, 0.1, sustained=False)
    await pace(fleet, slow, 1)
    assert before[slow] >= 500
    assert 75 <= (await shares(fleet, role))[slow] <= 125
    await pace(fleet, slow, **recovery)
    assert await shares(fleet, role) == before


@pytest.mark.parametrize(
    ("step_s", "step_work", "keeps"),
    [(0.29, 8, True), (0.2, 1, True), (3.2, 256, True), (1, 8, False), (0.5, 1, False)],
)
async def test_a_prefix_keeps_its_requests_unless_its_holder_is_slow_for_its_steps_size(
    step_s, step_work, keeps
):
    fleet = await fleet_of("p", "d1", "d2")
    await pace(fleet, "d1", 0.1)
    await pace(fleet, "d2", step_s, step_work)
    assert await decoder_of(fleet, known={"d2": 32}) == ("d2" if keeps else "d1")


async def test_only_a_slow_encoders_units_move_and_not_those_that_it_holds():
    fleet = await fleet_of("pd", "e1", "e2", "e3")
    keys = fleet.planned(19).units

    async def places():
        route = await route_of(fleet, units=19)
        return {key: (await route.encoder(key)).address for key in keys}

    before = await places()
    for address, step_s in (("e1", 0.1), ("e2", 0.2), ("e3", 1)):
        await pace(fleet, address, step_s)
    assert {before[key] for key, place in (await places()).items() if place != before[key]} == {
        "e3"
    }
    fleet.index = dict.fromkeys(keys, ("e3",))
    assert set((await places()).values()) == {"e3"}
