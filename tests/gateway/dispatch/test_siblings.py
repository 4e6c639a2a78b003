"""Each `Siblings` maps the folder anew, as a process of its own does."""

import asyncio
from unittest.mock import AsyncMock, MagicMock

import pytest

from epd_gateway.dispatch.served_models import ServedModels
from epd_gateway.dispatch.siblings import Siblings
from epd_gateway.pipeline import Pipeline
from epd_gateway.settings import LimitSettings
from tests.gateway.dispatch.fakes import fleet_of, settle


@pytest.fixture
def family(tmp_path):
    return Siblings.create(tmp_path, 2), Siblings(tmp_path, 0), Siblings(tmp_path, 1)


def test_counts_add_up_and_a_dead_processes_are_struck_out(family):
    parent, first, second = family
    with first.counting_request(), second.counting_request(), second.counting_request():
        assert [each.requests for each in family] == [3, 3, 3]
    with first.counting_request(), second.counting_request(), second.sequences.counting("d", 5):
        assert (first.sequences["d"], first.sequences["e"], first.prefill_tokens["d"]) == (5, 0, 0)
        parent.strike_out(1)
        assert (parent.requests, first.requests, first.sequences["d"]) == (1, 1, 0)


async def test_a_process_routes_around_what_another_has_just_sent(family):
    fleets = [await fleet_of("pd1", "pd2", siblings=each) for each in family[1:]]
    replies, addresses = [], set()
    for fleet in fleets:
        replies.append(fleet.ask())
        addresses.add((await fleet.next_call()).address)
    assert addresses == {"pd1", "pd2"}
    for reply in replies:
        reply.cancel()


async def test_one_process_at_a_time_has_the_lock(family):
    _, first, second = family

    async def take():
        async with second.exclusively():
            pass

    async with first.exclusively():
        waiting = asyncio.create_task(take())
        await settle()
        assert not waiting.done()
    async with asyncio.timeout(20):
        await waiting


async def test_a_reset_in_one_process_empties_anothers_media_cache_before_it_plans(family):
    cluster = (await fleet_of("pd")).cluster
    models = ServedModels(["tiny"], cluster)
    planners = [MagicMock(tokenize=AsyncMock(return_value=[])) for _ in range(2)]
    asked, other = (
        Pipeline(
            planner,
            MagicMock(),
            cluster,
            AsyncMock(),
            LimitSettings(),
            models,
            siblings,
            MagicMock(),
        )
        for planner, siblings in zip(planners, family[1:], strict=True)
    )
    planners[1].media.parts_of.return_value = []
    planners[1].media.with_files_read = AsyncMock()
    await other.tokenize(MagicMock(), None)
    asked.reset_caches()
    assert [planner.media.reset.call_count for planner in planners] == [1, 0]
    await other.tokenize(MagicMock(), None), await other.tokenize(MagicMock(), None)
    assert [planner.media.reset.call_count for planner in planners] == [1, 1]
