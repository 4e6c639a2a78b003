import asyncio

import pytest

from epd.errors import (
    InvalidRequest,
    Miss,
    Overloaded,
    Preempted,
    Refused,
    RequestError,
    Unavailable,
)
from epd.v1.decode_pb2 import FINISH_REASON_LENGTH as LENGTH
from epd.v1.decode_pb2 import FINISH_REASON_STOP as STOP
from epd.v1.decode_pb2 import DecodeResponse
from epd_gateway.dispatch import recovery
from epd_gateway.telemetry import events
from tests.gateway.dispatch.fakes import PROMPT_LEN, FakeFleet, fleet_of, settle

DECODERS = [f"d{number}" for number in range(8)]


async def die_under(fleet, *tokens):
    call = await fleet.next_call()
    await fleet.compute(call)
    await call.run(*tokens)
    await fleet.kill(call.address, call)
    return call


async def test_a_choice_resumes_elsewhere_with_its_tokens_appended():
    fleet = await fleet_of("p", "d1", "d2")
    reply = fleet.ask()
    first = await die_under(fleet, 3, 4)
    second = await fleet.next_call()
    assert second.address != first.address
    assert (second.start.plan.tokens[PROMPT_LEN:], second.start.generated_tokens) == ([3, 4], 2)
    assert (first.start.ticket.resumed, second.start.ticket.resumed) == (False, True)
    assert second.start.sampling == first.start.sampling
    await second.run(5, finish_reason=STOP)
    assert await reply == [(3, 0), (4, 0), (5, STOP)]
    assert sum(isinstance(event, events.Resuming) for event in fleet.events) == 1


@pytest.mark.parametrize("kind", [Preempted, Miss, Refused])
async def test_a_preemption_a_miss_or_a_refusal_is_no_death(kind):
    fleet = await fleet_of("pd")
    reply = fleet.ask()
    for _ in range(3):
        await (await fleet.next_call()).answer(kind("again"))
    call = await fleet.next_call()
    await call.run(1, finish_reason=STOP)
    assert (await reply, call.start.ticket.alone) == ([(1, STOP)], False)


async def test_a_stream_pulls_its_kv_from_the_worker_that_left_it_for_another_role():
    fleet = await fleet_of("p")
    await fleet.join("auto", roles="epd", accepting="d")
    reply = fleet.ask()
    await (first := await fleet.next_call()).run(3)
    await fleet.join("d")
    await fleet.join("auto", roles="epd", accepting="e")

    async def holders(keys):
        return {key: ["auto"] for key in keys}

    fleet.holders = holders
    await first.answer(Refused("the server has left this role"))
    second = await fleet.next_call()
    assert (second.address, second.start.source.address) == ("d", "auto")
    await second.run(5, finish_reason=STOP)
    assert await reply == [(3, 0), (5, STOP)]


@pytest.mark.parametrize("kind", [InvalidRequest, Overloaded, RequestError])
async def test_an_error_that_would_come_again_is_the_clients_at_once(kind):
    fleet = await fleet_of("p", *DECODERS)
    reply = fleet.ask()
    await (await fleet.next_call()).answer(kind("no"))
    with pytest.raises(kind, match="no"):
        await reply
    assert not fleet.has_new_call()


async def test_after_two_deaths_it_runs_alone_and_a_third_fails_it():
    fleet = await fleet_of("p", *DECODERS)
    reply = fleet.ask()
    calls = [await die_under(fleet) for _ in range(3)]
    assert [call.start.ticket.alone for call in calls] == [False, False, True]
    with pytest.raises(RequestError, match="3 workers died"):
        await reply


@pytest.mark.parametrize("had_a_step", [False, True])
async def test_deaths_under_which_it_only_waits_make_it_no_suspect(had_a_step):
    fleet = await fleet_of("p", *DECODERS)
    reply = fleet.ask()
    for _ in range(5):
        call = await fleet.next_call()
        assert not call.start.ticket.alone
        await call.run()
        if had_a_step:
            await fleet.compute(call)
            await fleet.compute(call, at_work=False)
        await fleet.kill(call.address, call)
    await (await fleet.next_call()).run(1, finish_reason=STOP)
    assert await reply == [(1, STOP)]


async def test_a_request_is_tracked_from_a_death_to_its_next_token():
    fleet = await fleet_of("p", *DECODERS)
    reply = fleet.ask()
    await die_under(fleet)
    call = await fleet.next_call()
    (track,) = fleet.tracks.values()
    await fleet.compute(call)
    await fleet.compute(call, at_work=False)
    assert (len(track.sent), track.closed) == (1, False)
    await call.run(1)
    assert track.closed

    await fleet.kill(call.address, call)
    await die_under(fleet)
    last = await fleet.next_call()
    await last.run(2, finish_reason=STOP)
    assert (await reply, last.start.ticket.alone) == ([(1, 0), (2, STOP)], True)


async def test_in_a_worker_that_cannot_track_every_death_counts():
    fleet = await fleet_of("p", *DECODERS)
    for address in DECODERS:
        await fleet.report(address, tracks=False)
    reply = fleet.ask()
    for _ in range(3):
        await die_under(fleet)
    with pytest.raises(RequestError, match="3 workers died"):
        await reply
    assert not fleet.tracks


async def test_a_token_clears_it_and_lets_the_next_suspect_run():
    fleet = await fleet_of("p", *DECODERS)
    replies = [fleet.ask()]
    await die_under(fleet), await die_under(fleet)
    suspect = await fleet.next_call()
    await fleet.join(suspect.address, running=50)  # so that the second goes elsewhere
    replies.append(fleet.ask())
    await die_under(fleet), await die_under(fleet)
    await settle()
    assert not fleet.has_new_call()

    await suspect.run(1)
    await (await fleet.next_call()).run(2, finish_reason=STOP)
    await fleet.kill(suspect.address, suspect)
    cleared = await fleet.next_call()
    await cleared.run(3, finish_reason=STOP)
    assert not cleared.start.ticket.alone
    assert await asyncio.gather(*replies) == [[(1, 0), (3, STOP)], [(2, STOP)]]


async def test_refusals_that_never_end_do_not_hang_the_request(monkeypatch):
    monkeypatch.setattr(recovery, "_RETRIES_BEFORE_GIVING_UP", 3)
    fleet = await fleet_of("pd", wait_s=0.01)
    reply = fleet.ask()
    for _ in range(3):
        await (await fleet.next_call()).answer(Refused("draining"))
    with pytest.raises(Unavailable, match=r"keep failing.*draining"):
        await reply


async def test_a_token_out_of_turn_is_never_passed_on():
    fleet = await fleet_of("pd")
    reply = fleet.ask()
    call = await fleet.next_call()
    await call.run(1)
    await call.answer(DecodeResponse(token={"index": 0, "token": 1}))
    with pytest.raises(RequestError, match="expected token 1"):
        await reply


async def begun_on_a_small_worker(large, **options):
    fleet = FakeFleet()
    await fleet.join("pd1", max_len=PROMPT_LEN + 2)
    if large:
        await fleet.join("pd2", running=50)
    return fleet, fleet.ask(**options), await fleet.next_call()


@pytest.mark.parametrize("restarts", [False, True])
async def test_an_answer_that_outgrows_its_worker_goes_on_in_a_larger_one(restarts):
    fleet, reply, small = await begun_on_a_small_worker(large=True)
    if restarts:
        await fleet.kill("pd2")
    await small.run(1, 2, finish_reason=LENGTH)
    await fleet.join("pd2", running=50)
    large = await fleet.next_call()
    await large.run(3, finish_reason=STOP)
    assert (small.address, large.address) == ("pd1", "pd2")
    assert await reply == [(1, 0), (2, 0), (3, STOP)]


@pytest.mark.parametrize(("large", "max_tokens"), [(False, 100), (True, 2)])
async def test_it_ends_there_if_none_is_larger_or_the_limit_is_its_own(large, max_tokens):
    _, reply, small = await begun_on_a_small_worker(large, max_tokens=max_tokens)
    await small.run(1, 2, finish_reason=LENGTH)
    assert await reply == [(1, 0), (2, LENGTH)]


async def test_an_answer_grows_no_longer_than_some_worker_could_prefill_it_again():
    fleet = await fleet_of("d")
    await fleet.join("p1", max_len=PROMPT_LEN + 2)
    reply = fleet.ask(max_tokens=100)
    first = await fleet.next_call()
    await fleet.join("p2", max_len=PROMPT_LEN + 3)
    await first.run(1, 2, finish_reason=LENGTH)
    second = await fleet.next_call()
    await second.run(3, finish_reason=LENGTH)
    assert [call.start.sampling.max_tokens for call in (first, second)] == [2, 3]
    assert await reply == [(1, 0), (2, 0), (3, LENGTH)]
