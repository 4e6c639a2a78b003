"""A prediction, a grammar and a draft model each save steps, and none changes a bit."""

import string
from functools import partial

from tests.api.gateways import token
from tests.support.client import eventually
from tests.support.requests import chat, letters, picture
from tests.support.speculating import always_speculate

SAMPLED = {"temperature": 1, "seed": 5, "frequency_penalty": 0.3, "stream": True}
FIELDS = {f"answer_to_{word}": {"enum": [1, 2, "three"]} for word in ("a", "quick", "fox", "dog")}
SCHEMA = {"properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}
FORM = {"structured_outputs": {"json": {"type": "object", **SCHEMA}}, "ignore_eos": False}


def speculate_behind(gate):
    always_speculate()
    gate()


def after_a_death(fleet, gate, background, bodies, steps):
    """The replies, whose decode worker is killed a few steps into them."""
    gate.shut()
    replies = [background(fleet.ask, body) for body in bodies]
    eventually(lambda: fleet.load("running", "decode") == len(bodies))
    gate.allow(steps)
    eventually(gate.is_holding)
    fleet.add("d", prepare=always_speculate)
    fleet.one("d").kill()
    assert all(reply.result().stats["recoveries"] for reply in replies)
    fleet.assert_drains()
    return [reply.result() for reply in replies]


def share_speculated(reply):
    return reply.stats["speculated_tokens"] / reply.usage["completion_tokens"]


def test_a_prediction_and_a_grammar_propose_before_and_after_a_death(
    new_fleet, new_gate, background, cold
):
    fleet = new_fleet("ep/d", hooks={"d": partial(speculate_behind, gate := new_gate())})
    # Each capital is a token, so that the reply's text is tokenised as it was made.
    capitals = {token(fleet, letter): 100 for letter in string.ascii_uppercase}
    free = chat(picture(1), "Spell it.", max_tokens=200, logit_bias=capitals, **SAMPLED)
    text = cold(free).text
    predicted = free | {"prediction": {"content": f"{text[:60]}12{text[61:120]}{text[125:]}"}}
    form = chat(picture(2), "Fill it in.", max_tokens=200, **FORM, **SAMPLED)
    bodies, expected = [predicted, form], [cold(free).bits, cold(form).bits]

    assert share_speculated(fleet.ask(free)) < 0.2
    undisturbed = [fleet.ask(body) for body in bodies]
    for replies in (undisturbed, after_a_death(fleet, gate, background, bodies, steps=4)):
        assert [reply.bits for reply in replies] == expected
        assert min(map(share_speculated, replies)) > 0.6
        counts = replies[0].usage["completion_tokens_details"]
        assert counts == cold(predicted).usage["completion_tokens_details"]
        assert counts["accepted_prediction_tokens"] > 185


def test_a_draft_model_proposes_before_and_after_a_death(
    new_fleet, new_gate, background, cold, tiny_vlm
):
    """It is the served model, and so is wrong only for lack of the picture."""
    hooks = {"d": partial(speculate_behind, gate := new_gate())}
    fleet = new_fleet("ep/d", hooks=hooks, speculative_model=tiny_vlm)
    text = chat(letters(1, 300), max_tokens=80, **SAMPLED)
    bodies = [text, chat(picture(1), "Describe it.", max_tokens=80, **SAMPLED)]

    undisturbed = [fleet.ask(body) for body in bodies]
    for replies in (undisturbed, after_a_death(fleet, gate, background, bodies, steps=14)):
        assert [reply.bits for reply in replies] == [cold(body).bits for body in bodies]
        assert share_speculated(replies[0]) > 0.4
