"""A prompt's scoring, against workers that the test plays."""

import asyncio

import pytest

from epd.errors import Preempted, RequestError
from epd.plan import Ticket
from epd.scoring import Scoring
from epd.v1.prefill_pb2 import PrefillResponse
from epd_gateway.dispatch.scoring import score
from epd_gateway.output import LEAST_LOGPROB, PromptScores
from tests.gateway.dispatch.fakes import PROMPT_LEN, fleet_of

RESERVED = PrefillResponse(reserved={})


def scored(start, end, logprob):
    count = end - start
    columns = {"indexes": range(start, end), "logprobs": [logprob] * count, "ranks": [2] * count}
    return PrefillResponse(scores=columns)


def begin(fleet, start):
    planned = fleet.planned()
    scores = PromptScores(0, "", planned.plan.tokens, Scoring(start, 0))
    work = score(fleet.dispatcher, planned, Ticket("t"), scores, fleet.events.append)
    return scores, asyncio.create_task(work)


async def test_it_goes_on_from_the_first_token_without_a_logprob_and_asks_no_decoder():
    fleet = await fleet_of("p1", "d1", "pd1")
    scores, task = begin(fleet, 10)
    first = await fleet.next_call()
    await first.answer(RESERVED, scored(10, 25, -1.0), Preempted("full"))
    second = await fleet.next_call()
    assert [(c.address, c.start.scoring.start) for c in (first, second)] == [("p1", 10), ("p1", 25)]

    await second.answer(RESERVED, scored(25, PROMPT_LEN, -float("inf")))
    assert await task == {"p1": PROMPT_LEN - 1}
    assert [each.logprob for each in scores] == [None] * 10 + [-1.0] * 15 + [LEAST_LOGPROB] * 15
    assert second.closed and not fleet.has_new_call()


async def test_a_worker_that_ignores_scoring_is_an_error_and_no_endless_wait():
    fleet = await fleet_of("pd1")
    _, task = begin(fleet, 1)
    await (await fleet.next_call()).answer(
        RESERVED, PrefillResponse(finished_tokens=PROMPT_LEN - 1)
    )
    with pytest.raises(RequestError, match="older than the gateway"):
        await task
