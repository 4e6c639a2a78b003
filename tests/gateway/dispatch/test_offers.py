"""Which group serves a request, under which `system_fingerprint`, and why a worker is unused."""

import asyncio
import copy
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from epd.errors import Unavailable
from epd.status import NotOnOffer
from epd.v1.worker_pb2 import WORKER_STATE_DRAINING
from epd_gateway.dispatch.offers import GroupGone, Need, Offers
from tests.gateway.dispatch.fakes import fleet_of, settle

TEXT, MEDIA = Need(media=False), Need(media=True)


async def offering(*addresses, **options):
    fleet = await fleet_of(*addresses, **options)
    fleet.cluster._has_listed = True  # as its first refresh would have it
    return fleet, Offers(fleet.cluster, SimpleNamespace(now=lambda: {"rules": "1"}))


async def join_new(fleet, *addresses):
    for address in addresses:
        await fleet.join(address, weights="new")


async def served_by(offers, need=MEDIA):
    return offers.fingerprint(await offers.group(need))


async def test_the_value_is_the_same_with_and_without_media_or_encoders_in_any_topology():
    fleet, offers = await offering("e", "p", "d")
    value = await served_by(offers)
    await fleet.kill("e")
    assert await served_by(offers, TEXT) == value
    assert await served_by((await offering("pd"))[1], TEXT) == value
    other, other_offers = await offering("epd")
    await other.report("epd", id="2", language={"fields": {"weights": "w", "block_size": "64"}})
    assert await served_by(other_offers) == value


async def test_encoders_with_other_kernels_are_named_in_it_even_while_they_are_down():
    fleet, offers = await offering("e", "pd")
    usual = await served_by(offers)
    await fleet.report("e", vision={"fields": {"weights": "w", "kernels": "other"}})
    value = await served_by(offers)
    assert value != usual
    assert offers.describe()[0].parts["encoder_kernels"] == "other"
    await fleet.kill("e")
    assert await served_by(offers, TEXT) == value


async def test_the_older_of_equal_groups_is_preferred_and_then_the_larger_or_the_complete():
    fleet, offers = await offering("e1", "p1", "d1")
    old = await served_by(offers)
    await join_new(fleet, "e2", "p2", "d2")
    assert await served_by(offers) == old
    await join_new(fleet, "d3")
    new = await served_by(offers)
    assert new != old
    assert await served_by(offers, Need(media=True, pin=old)) == old
    await fleet.kill("e2")
    await join_new(fleet, "d4")
    assert [await served_by(offers, need) for need in (TEXT, MEDIA)] == [old, old]
    assert await served_by(offers, Need(media=False, pin=new)) == new


async def test_a_pin_that_is_unknown_is_refused_at_once_with_those_on_offer():
    fleet, offers = await offering("epd1")
    await join_new(fleet, "epd2")
    with pytest.raises(NotOnOffer) as error:
        await offers.group(Need(media=False, pin="fp_0"))
    assert error.value.offered == [offer.system_fingerprint for offer in offers.describe()]
    assert len(error.value.offered) == 2


async def test_a_pin_waits_for_a_restart_and_is_refused_if_none_comes():
    fleet, offers = await offering("epd1", wait_s=0.3)
    pinned = Need(media=True, pin=await served_by(offers))
    await join_new(fleet, "epd2")
    await fleet.kill("epd1")
    assert [offer.state for offer in offers.describe()] == ["preferred", "gone"]
    waiting = asyncio.create_task(served_by(offers, pinned))
    await settle()
    await fleet.join("epd3")
    assert await waiting == pinned.pin
    await fleet.kill("epd3")
    with pytest.raises(NotOnOffer):
        await offers.group(pinned)
    await fleet.kill("epd2")
    with pytest.raises(Unavailable):  # with nothing on offer, the pin is not at fault
        await offers.group(pinned)


async def test_a_request_may_leave_only_a_group_that_lacks_a_role_for_one_that_has_it():
    fleet, offers = await offering("e", "p", "d")
    group = await offers.group(MEDIA)
    await fleet.report("e", state=WORKER_STATE_DRAINING)
    offers.leave_if_gone(MEDIA, group)
    await join_new(fleet, "epd")
    offers.leave_if_gone(TEXT, group)
    with pytest.raises(GroupGone):
        offers.leave_if_gone(MEDIA, group)


async def test_a_heartbeat_from_before_a_drain_does_not_bring_a_group_back():
    fleet, offers = await offering("epd1")
    await join_new(fleet, "epd2")
    listed = [copy.deepcopy(member.worker) for member in fleet.cluster.members.values()]
    fleet.members = AsyncMock(return_value=listed)
    await fleet.report("epd1", state=WORKER_STATE_DRAINING)
    new = await served_by(offers)
    await fleet.cluster._refresh()
    assert await served_by(offers) == new


async def test_an_adapters_digest_is_in_the_value_and_only_its_holders_are_routed_to():
    fleet, offers = await offering("p", "d1", "d2", "d3")
    base = await served_by(offers, TEXT)
    for address, digest in (("p", "aa"), ("d2", "aa"), ("d3", "bb")):
        await fleet.report(address, adapters={"pirate": digest})
    await fleet.report("d2", load={"running": 50})
    group = await offers.group(Need(media=False, adapter="pirate"))
    assert (group.adapter, await served_by(offers, TEXT)) == ("aa", base)
    assert offers.fingerprint(group) != base
    route = await fleet.dispatcher.router.route(fleet.planned().plan, group, 0, (), {})
    assert (await route.decode()).address == "d2"
    assert fleet.cluster.group(media=False, adapter="other") is None


async def test_decode_workers_with_another_llguidance_are_a_group_that_shares_the_rest():
    fleet, offers = await offering("e", "p", "d1", "d2")
    await fleet.report("d2", id="d2-new", llguidance="0.1")
    first, second = offers.describe()
    assert first.system_fingerprint != second.system_fingerprint
    assert {tuple(first.workers), tuple(second.workers)} == {("d1", "e", "p"), ("d2-new", "e", "p")}


async def test_each_unused_worker_has_its_reason():
    fleet, offers = await offering("e1", "p1", "d1", "d-draining")
    await fleet.report("d-draining", state=WORKER_STATE_DRAINING)
    await join_new(fleet, "e2", "d2")
    weights = "; it differs from the preferred workers in: weights"
    assert offers.unused() == {
        "e2": f"no prefill+decode worker is like it{weights}",
        "d2": f"no prefill worker is like it{weights}",
    }
    await join_new(fleet, "p2")
    pin = offers.describe()[1].system_fingerprint
    standby = f"it stands by, for requests pinned to {pin}{weights}"
    assert offers.unused() == dict.fromkeys(["e2", "p2", "d2"], standby)
