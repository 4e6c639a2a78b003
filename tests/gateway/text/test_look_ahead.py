"""What a grammar or a thinking budget proposes, and the masks that go with any proposal."""

import json
import random

import numpy as np
import pytest

from epd.plan import Sampling, Ticket
from epd.thinking import Thinking
from epd_gateway.text.grammar import json_rule

FIELDS = {"name": {"type": "string", "maxLength": 4}, "age": {"enum": [7, 70]}, "ok": {}}
SCHEMA = {"properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}
JSON = f"start: {json_rule(SCHEMA | {'type': 'object'})}"
GRAMMARS = {
    "none": "",
    "json": JSON,
    "choice": 'start: "the quick fox" | "the quick dog" | "then"',
    "may end": 'start: ("about it" | "7")+',
    "no rollback": 'start: "the " word " dog" word\nword[stop="!", max_tokens=3]: /[a-c]*/',
    "no forcing": f"%llguidance {json.dumps({'no_forcing': True})}\n{JSON}",
}


@pytest.fixture
def compiled(words, grammars):
    async def compile(grammar, budget=None, **fields):
        thinking = None
        if budget is not None:
            markers = (tuple(words.encode(text)) for text in ("<think>\n", "</think>\n\n"))
            thinking = Thinking(*markers, budget)
        ends = (words.special["<|im_end|>"],)
        sampling = Sampling(99, stop_token_ids=ends, grammar=grammar, thinking=thinking, **fields)
        return await grammars.compile(Ticket(), sampling, [])

    return compile


@pytest.fixture
def proposal(words):
    def after(constraint, text, guess="", most=99):
        tokens = [0, *words.encode(text)]
        return words.decode(constraint.look_ahead(tokens, 1, tuple(words.encode(guess)), most)[0])

    return after


async def test_forced_text_is_proposed_up_to_the_models_next_choice(compiled, proposal):
    constraint = await compiled(JSON)
    assert proposal(constraint, "", most=3) == '{"n'
    assert proposal(constraint, "") == '{"name": "'
    assert proposal(constraint, '{"name": "a') == ""
    assert proposal(constraint, '{"name": "ab"') == ', "age": 7'


async def test_a_guess_is_kept_while_it_is_allowed_and_forced_text_goes_on(compiled, proposal):
    constraint = await compiled(JSON)
    assert proposal(constraint, '{"name": "', 'ab", "age": 70, "x') == 'ab", "age": 70, "ok": '
    assert proposal(constraint, '{"name": "', "123456") == '1234", "age": 7'
    assert proposal(await compiled('start: "7"'), "", "7<|im_end|>7") == "7"


async def test_a_spent_budget_proposes_its_marker_and_the_answer(compiled, proposal):
    assert proposal(await compiled("", budget=3), "<think>\n1", "2345") == "23</think>"
    assert proposal(await compiled(JSON, budget=1), "<think>\n1") == '</think>\n\n{"name": "'


@pytest.mark.parametrize(
    ("name", "budget"), [(name, b) for name in GRAMMARS for b in (None, 4) if GRAMMARS[name] or b]
)
async def test_the_masks_are_those_without_proposals(compiled, words, name, budget):
    """On random replies, which accept some proposals, and skip steps as the engine then does."""
    (end,), opening = words.encode("<|im_end|>"), words.encode("<think>")
    compared = 0
    for seed in range(20):
        draw = random.Random(seed)
        plain, ahead = [await compiled(GRAMMARS[name], budget, min_tokens=9) for _ in range(2)]
        reply, masks = [], []
        while end not in reply and len(reply) < 60:
            masks.append(mask := plain.allowed(reply, 0))
            allowed = (
                range(400) if mask is None else np.unpackbits(mask, bitorder="little").nonzero()[0]
            )
            reply += opening if budget and not reply and seed % 4 else [int(draw.choice(allowed))]

        length = 0
        while length < len(reply):
            assert np.array_equal(ahead.allowed(reply[:length], 0), masks[length])
            guess = (
                *reply[length : length + draw.randrange(4)],
                *draw.choices(range(400), k=seed % 3),
            )
            for token, mask in zip(*ahead.look_ahead(reply[:length], 0, guess, 6), strict=True):
                if token != reply[length] or length + 1 == len(reply):
                    break
                length, compared = length + 1, compared + 1
                assert np.array_equal(mask, masks[length])
            length += 1
    assert compared > 20
