"""One client's choices, grammar or priority cannot keep the others waiting."""

import pytest

from tests.support.client import eventually
from tests.support.requests import chat, picture

SAMPLED = {"temperature": 1, "seed": 3, "frequency_penalty": 0.5}


def sequences(fleet):
    return fleet.load("running", "decode") + fleet.load("waiting", "decode")


@pytest.mark.parametrize("async_scheduling", [False, True], ids=["in_turn", "overlapped"])
def test_a_request_passes_one_whose_choices_fill_the_batch(
    new_fleet, new_gate, background, cold, async_scheduling
):
    gate = new_gate().shut(after_steps=3)
    fleet = new_fleet(hooks={"d": gate}, max_num_seqs=4, async_scheduling=async_scheduling)
    crowd, single = chat("Go on", n=12, max_tokens=60, **SAMPLED), chat(picture(1), "?")
    crowds = background(fleet.ask, crowd)
    eventually(lambda: sequences(fleet) == 12)
    gate.allow(3)
    eventually(gate.is_holding)
    reply = background(fleet.ask, single)
    eventually(lambda: fleet.counters("decode")["pulled_blocks"] > 0)
    eventually(lambda: fleet.load("pinned_blocks", "prefill") == 0)  # so all its KV is at decode
    gate.allow(20)  # after which no choice has ended
    assert reply.result(60).bits == cold(single).bits
    assert fleet.counters("decode")["preemptions"] > 0
    gate.open()
    assert crowds.result().bits == cold(crowd).bits
    fleet.assert_drains()


def test_streams_go_on_while_a_mask_is_late(new_fleet, new_gate, background, cold):
    gate = new_gate().shut(after_steps=4)
    fleet = new_fleet("pd", hooks={"pd": gate.at_masks})
    form = {"structured_outputs": {"regex": "[a-z]{20}"}, "ignore_eos": False}
    held, free = chat("Spell", max_tokens=30, **form, **SAMPLED), chat("Hello", max_tokens=40)
    reply = background(fleet.ask, held)
    eventually(gate.is_holding)
    assert fleet.ask(free).bits == cold(free).bits
    assert not reply.done()
    gate.open()
    assert reply.result().bits == cold(held).bits
    fleet.assert_drains()


def test_a_grammar_that_takes_too_long_for_a_token_is_refused(new_fleet):
    fleet = new_fleet("pd", mask_timeout_s=0.002)
    ambiguous = {"grammar": "start: x\nx: x x x | x x | /(.|\\n)/"}
    body = chat("Go on", structured_outputs=ambiguous, max_tokens=300, min_tokens=300)
    assert "--mask-timeout-s" in fleet.refusal(body | {"ignore_eos": False})["message"]
    fleet.assert_drains()


def test_a_request_that_has_waited_goes_before_a_better_priority(new_fleet, new_gate, background):
    gate = new_gate().shut()
    fleet = new_fleet("pd", hooks={"pd": gate}, max_num_seqs=1, priority_step_s=1e-6)
    replies = []
    for priority in (0, 10, 0):
        replies.append(background(fleet.ask, chat("Hello", max_tokens=1, priority=priority)))
        eventually(lambda: sequences(fleet) == len(replies))
    gate.allow(2)
    replies[1].result(60)
    assert not replies[2].done()
    gate.open()
    replies[2].result(60)
