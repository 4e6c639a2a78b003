"""Every family and format, through the real services: transformers' numbers, and the same bits."""

from types import SimpleNamespace

import pytest

from tests.support import families, quantised
from tests.support.clips import body_of, footage
from tests.support.hooks import Gate
from tests.support.requests import letters, picture
from tests.support.stack import Fleet

WITH_VIDEO = [make.__name__ for make in families.WITH_VIDEO]
TEXT_ONLY = [make.__name__ for make in families.TEXT_ONLY] + list(quantised.MAKERS)


def messages_for(name):
    """The parts of a few user messages, of which the last has the most kinds."""
    messages = [["What is there to say?"], ["The quick brown fox", letters(0, 300)]]
    if name not in TEXT_ONLY:
        messages += [
            [picture(1, 310, 270), "Describe the image."],
            ["Compare", picture(2, 30, 100), "with", picture(3, 150, 64), "please"],
        ]
    if name in WITH_VIDEO:
        messages += [[footage(1)], ["Does", footage(2, 23, 7), "show", picture(4, 200, 131), "?"]]
    return messages


@pytest.fixture(scope="module", params=[*families.MAKERS, *quantised.MAKERS])
def served(request, folder_of, tmp_path_factory):
    name, gate = request.param, Gate(tmp_path_factory.mktemp("gate"))
    topology = "p/d" if name in TEXT_ONLY else "e/p/d"
    flags = {"max_num_batched_tokens": 37, "max_local_prefill_tokens": 0}
    with Fleet(folder_of(name)).with_workers(topology, {"d": gate}, **flags) as fleet:
        messages = messages_for(name)
        bodies = [body_of(parts) for parts in messages]
        cold = [fleet.cold(body) for body in bodies]
        yield SimpleNamespace(
            name=name, fleet=fleet, gate=gate, messages=messages, bodies=bodies, cold=cold
        )


def test_token_ids_and_logprobs_agree_with_transformers(served, oracle_of):
    oracle = oracle_of(served.name)
    for parts, reply in zip(served.messages, served.cold, strict=True):
        prompt = served.fleet.post(body_of(parts, max_tokens=1, return_token_ids=True)).json()
        assert prompt["prompt_token_ids"] == oracle.inputs(parts)["input_ids"][0].tolist()
        assert len(reply.tokens) == 32
        oracle.assert_agrees(reply, parts)


def test_batched_and_warm_runs_give_the_cold_bits(served):
    served.fleet.reset()
    batched = served.fleet.ask_together(served.bodies)
    warm = served.fleet.ask_together(served.bodies)
    assert [r.bits for r in batched] == [r.bits for r in warm] == [r.bits for r in served.cold]
    assert all(r.cached == r.usage["prompt_tokens"] - 1 and r.encoded == 0 for r in warm)
    assert served.fleet.counters("decode")["largest_step_sequences"] > 1
    served.fleet.assert_drains()


def test_a_killed_and_resumed_run_gives_the_cold_bits(served):
    """Nothing cached survives, so the media and its positions must come from the gateway again."""
    fleet, decode = served.fleet, served.fleet.one("d")

    def lose_everything():
        fleet.reset()
        decode.kill()
        served.gate.open()
        decode.start()

    served.gate.shut(after_steps=5)
    body = {**served.bodies[-1], "stream_options": {"include_usage": True}}
    reply = fleet.follow(body, at={5: lose_everything})
    assert reply.stats["recoveries"] >= 1
    assert reply.bits == served.cold[-1].bits
