"""The protocol between the gateway and the three roles, message by message."""

import asyncio

import pytest

from epd.v1.decode_pb2 import FINISH_REASON_STOP, DecodeResponse
from epd.v1.encoder_pb2 import EncodeResponse
from epd.v1.prefill_pb2 import PrefillResponse
from epd_gateway.telemetry import events
from tests.gateway.dispatch.fakes import fleet_of, settle

LAST_TOKEN = DecodeResponse(token={"token": 5, "finish_reason": FINISH_REASON_STOP})


async def until_encoding(fleet):
    """Decode holds 16 tokens, and prefill needs the last two of three units."""
    reply = fleet.ask(units=3)
    decode = await fleet.next_call()
    assert not fleet.has_new_call()
    await decode.answer(DecodeResponse(reserved={"cached_tokens": 16, "needs_prefill": True}))
    prefill = await fleet.next_call()
    assert not fleet.has_new_call()
    reserved = {"cached_tokens": 16, "needed_units": [b"unit1", b"unit2"]}
    await prefill.answer(PrefillResponse(reserved=reserved))
    return reply, decode, prefill, await fleet.next_call(), await fleet.next_call()


async def test_a_request_that_decode_can_finish_asks_nobody_else():
    fleet = await fleet_of("e", "p", "d")
    reply = fleet.ask(units=1)
    decode = await fleet.next_call()
    await decode.run(4, 5, finish_reason=FINISH_REASON_STOP)
    assert await reply == [(4, 0), (5, FINISH_REASON_STOP)]
    assert (decode.closed, fleet.has_new_call()) == (True, False)


async def test_each_pin_lasts_until_the_next_role_has_its_copy():
    fleet = await fleet_of("e", "p", "d")
    reply, decode, prefill, fresh, cached = await until_encoding(fleet)
    assert (prefill.start.source.address, prefill.start.source.tokens) == ("d", 16)
    assert [(c.start.key, c.start.request_units) for c in (fresh, cached)] == [
        (b"unit1", 2),
        (b"unit2", 2),
    ]

    await cached.answer(EncodeResponse(ready={}))
    assert (cached.sent, fleet.pixel_holders) == ([], 1)
    await fresh.answer(EncodeResponse(send_pixels={}))
    assert ([m.pixels for m in fresh.sent], fleet.pixel_holders) == ([bytes(range(6))], 0)
    await fresh.answer(EncodeResponse(ready={"encoded": True}))
    ready = [(m.unit_ready.key, m.unit_ready.address) for m in prefill.sent]
    assert ready == [(b"unit2", "e"), (b"unit1", "e")]

    await prefill.answer(PrefillResponse(unit_pulled=b"unit1"), PrefillResponse(finished_tokens=16))
    assert (fresh.closed, cached.closed, decode.sent) == (True, False, [])
    await prefill.answer(PrefillResponse(unit_pulled=b"unit2"), PrefillResponse(finished_tokens=39))
    assert [(m.pull.address, m.pull.tokens) for m in decode.sent] == [("p", 39)]
    assert (cached.closed, prefill.closed) == (True, False)
    await decode.answer(DecodeResponse(running={}))
    assert (prefill.closed, decode.closed) == (True, False)
    await decode.answer(LAST_TOKEN)
    assert (await reply, decode.closed) == ([(5, FINISH_REASON_STOP)], True)

    assert fleet.events == [
        events.DecodeReserved(16, needs_prefill=True),
        events.PrefillReserved("p", 16, (b"unit1", b"unit2")),
        events.EncodeStarted("e", b"unit2"),
        events.UnitReady(b"unit2", encoded=False),
        events.EncodeStarted("e", b"unit1"),
        events.UnitReady(b"unit1", encoded=True),
        events.PrefillAdvanced(awaits_units=True),
        events.PrefillAdvanced(awaits_units=False),
        events.PullRequested("d"),
        events.DecodeRunning("d"),
        events.AttemptEnded(),
    ]


async def test_a_worker_with_both_roles_gets_one_ticket_and_no_pull():
    fleet = await fleet_of("e", "pd")
    reply, decode, prefill, *_ = await until_encoding(fleet)
    await prefill.answer(PrefillResponse(finished_tokens=39))
    await decode.answer(DecodeResponse(running={}), LAST_TOKEN)
    await reply
    assert (prefill.address, prefill.start.ticket, decode.sent) == ("pd", decode.start.ticket, [])


async def test_a_client_that_leaves_closes_every_call_and_counts_in_no_load():
    fleet = await fleet_of("e", "p", "d")
    reply, *calls = await until_encoding(fleet)
    router = fleet.dispatcher.router
    assert (router.sequences.own, router.prefill_tokens.own) == ({"d": 1}, {"p": 39 - 16})
    reply.cancel()
    with pytest.raises(asyncio.CancelledError):
        await reply
    await settle()
    assert all(call.closed for call in calls)
    assert (router.sequences.own, router.prefill_tokens.own, fleet.pixel_holders) == ({}, {}, 0)
