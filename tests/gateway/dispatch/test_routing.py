import asyncio

import pytest

from epd.errors import Unavailable
from epd.keys import PrefixKeys
from tests.gateway.dispatch.fakes import CONTEXT, PROMPT_LEN, FakeFleet, fleet_of, settle


async def route_of(fleet, least_len=0, avoid=(), known=None, units=0):
    planned = fleet.planned(units)
    router = fleet.dispatcher.router
    return await router.route(planned.plan, planned.group, least_len, avoid, known or {})


async def decoder_of(fleet, **options):
    return (await (await route_of(fleet, **options)).decode()).address


async def test_decode_is_the_least_busy_by_its_heartbeat_or_by_what_was_sent_since():
    fleet = await fleet_of("p")
    await fleet.join("d1", running=1, waiting=1)
    await fleet.join("d2", running=1)
    route = await route_of(fleet)
    quiet = await route.decode()
    assert quiet.address == "d2"
    with route.decoding(quiet), route.decoding(quiet), route.decoding(quiet):
        assert await decoder_of(fleet) == "d1"
    assert await decoder_of(fleet) == "d2"


@pytest.mark.parametrize(("running", "chosen", "source"), [(3, "d1", None), (4, "d2", ("d1", 32))])
async def test_a_prefix_draws_requests_until_its_holder_is_busy_and_then_is_pulled(
    running, chosen, source
):
    fleet = await fleet_of("p", "d2")
    await fleet.join("d1", running=running)
    plan = fleet.planned().plan
    fleet.index[PrefixKeys(plan, plan.tokens, 16).at(32)] = ["d1", "a worker that is gone"]
    route = await route_of(fleet)
    decoder = await route.decode()
    hint = route.source_for(decoder)
    assert (decoder.address, hint and (hint.address, hint.tokens)) == (chosen, source)


async def test_prefill_is_chosen_by_the_tokens_that_it_would_compute():
    fleet = await fleet_of("d", "p1")
    await fleet.join("p2", queued_tokens=20)
    for known, chosen in (({}, "p1"), ({"p2": 32}, "p2")):
        route = await route_of(fleet, known=known)
        assert (await route.prefill(await route.decode(), 0)).address == chosen


async def test_a_worker_that_decodes_prefills_only_for_itself():
    fleet = await fleet_of("d")
    await fleet.join("pd", running=50)
    route = await route_of(fleet)
    decoder = await route.decode()
    assert (decoder.address, await route.prefill(decoder, 0)) == ("pd", decoder)


async def test_only_the_roles_that_a_worker_accepts_now_are_routed_to_it():
    fleet = await fleet_of("d")
    await fleet.join("pd", accepting="p")
    route = await route_of(fleet, avoid={"d"})
    decoder = await route.decode()
    assert (decoder.address, (await route.prefill(decoder, 0)).address) == ("d", "pd")


async def test_a_unit_goes_to_its_holder_or_else_where_every_gateway_would_send_it():
    fleets = [await fleet_of("pd", *order) for order in (("e1", "e2", "e3"), ("e3", "e2", "e1"))]
    routes, keys = (
        [await route_of(fleet, units=12) for fleet in fleets],
        fleets[0].planned(12).units,
    )
    first, second = [[(await route.encoder(key)).address for key in keys] for route in routes]
    assert first == second
    assert set(first) == {"e1", "e2", "e3"}
    fleets[0].index = dict.fromkeys(keys, ("e2",))
    route = await route_of(fleets[0], units=12)
    assert {(await route.encoder(key)).address for key in keys} == {"e2"}


async def test_a_worker_that_failed_the_request_is_used_only_for_lack_of_others():
    fleet = await fleet_of("p", "d1")
    assert await decoder_of(fleet, avoid={"d1"}) == "d1"
    await fleet.join("d2", running=50)
    assert await decoder_of(fleet, avoid={"d1"}) == "d2"


async def test_a_request_stays_with_its_fingerprint_and_waits_for_it():
    fleet = await fleet_of("pd1")
    route = await route_of(fleet)
    await fleet.join("pd2", weights="other")
    await fleet.kill("pd1")
    waiting = asyncio.create_task(route.decode())
    await settle()
    assert not waiting.done()
    await fleet.join("pd3")
    assert (await waiting).address == "pd3"


async def test_a_worker_that_is_too_small_gets_no_request_however_idle_it_is():
    fleet = FakeFleet()
    for address, max_len in (("p1", PROMPT_LEN), ("d1", 100)):
        await fleet.join(address, max_len=max_len)
    await fleet.join("p2", queued_tokens=10**6)
    await fleet.join("d2", running=50)
    assert [await decoder_of(fleet, least_len=n) for n in (100, 101)] == ["d1", "d2"]
    route = await route_of(fleet)
    assert (await route.prefill(await route.decode(), 0)).address == "p2"


@pytest.mark.parametrize(
    ("lengths", "longest"),
    [
        ({"p": 300, "d1": 100, "d2": 500}, 300),
        ({"pd": 200, "d": 500}, 200),
        ({"pd": 200, "p": 400, "d": 500}, 400),
        ({"pd": 2 * CONTEXT}, CONTEXT),
    ],
)
async def test_a_group_serves_the_longest_sequence_that_has_a_way_through(lengths, longest):
    fleet = FakeFleet()
    for address, max_len in lengths.items():
        await fleet.join(address, max_len=max_len)
    group = fleet.cluster.group(media=False)
    assert (group.max_model_len, group.is_limited_by_workers) == (longest, longest < CONTEXT)


async def test_a_large_worker_that_just_died_is_waited_for_and_then_forgotten():
    fleet = await fleet_of("e", "pd1", wait_s=0.3)
    await fleet.join("pd2", max_len=100)
    await fleet.kill("pd1")
    assert fleet.cluster.group(media=False).max_model_len == CONTEXT
    with pytest.raises(Unavailable, match="long enough --max-model-len"):
        await decoder_of(fleet, least_len=101)
    await asyncio.sleep(0.01)
    assert fleet.cluster.group(media=False).max_model_len == 100
