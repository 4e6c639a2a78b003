"""Every family, through the real services: transformers' numbers, and always the same bits."""

from types import SimpleNamespace

import pytest

from tests.support import families
from tests.support.client import eventually
from tests.support.clips import Footage, footage
from tests.support.requests import chat, letters, picture
from tests.support.stack import Fleet

WITH_VIDEO = [make.__name__ for make in families.WITH_VIDEO]
TEXT_ONLY = [make.__name__ for make in families.TEXT_ONLY]


def messages_for(name):
    """The parts of a few user messages, of which the last has the most kinds."""
    messages = [["What is there to say?"], ["The quick brown fox", letters(0, 300)]]
    if name not in TEXT_ONLY:
        messages += [
            [picture(1, 310, 270), "Describe the image."],
            ["Compare", picture(2, 30, 100), "with", picture(3, 150, 64), "please"],
        ]
    if name in WITH_VIDEO:
        messages += [[footage(1)], ["Is", picture(4, 200, 131), "in", footage(2, 23, 7), "?"]]
    return messages


def body_of(parts, **options):
    sent = (part.part if isinstance(part, Footage) else part for part in parts)
    return chat(*sent, **{"max_tokens": 32, **options})


@pytest.fixture(scope="module", params=families.MAKERS)
def served(request, folder_of):
    name = request.param
    topology = "p/d" if name in TEXT_ONLY else "e/e/p/d"
    flags = {"max_num_batched_tokens": 37, "max_local_prefill_tokens": 0}
    with Fleet(folder_of(name)).with_workers(topology, **flags) as fleet:
        messages = messages_for(name)
        bodies = [body_of(parts) for parts in messages]
        cold = [fleet.cold(body) for body in bodies]
        yield SimpleNamespace(name=name, fleet=fleet, messages=messages, bodies=bodies, cold=cold)


def test_logprobs_agree_with_transformers(served, oracle_of):
    for parts, reply in zip(served.messages, served.cold, strict=True):
        assert len(reply.tokens) == 32
        oracle_of(served.name).assert_agrees(reply, parts)


def test_batched_and_warm_runs_give_the_cold_bits(served):
    batched = served.fleet.ask_together(served.bodies)
    warm = served.fleet.ask_together(served.bodies)
    assert [r.bits for r in batched] == [r.bits for r in warm] == [r.bits for r in served.cold]
    assert all(r.cached == r.usage["prompt_tokens"] - 1 and r.encoded == 0 for r in warm)
    assert served.fleet.counters("decode")["largest_step_sequences"] > 1
    served.fleet.assert_drains()


def test_a_killed_and_resumed_run_gives_the_cold_bits(served):
    fleet = served.fleet
    body = body_of(served.messages[-1], max_tokens=300, stream_options={"include_usage": True})
    expected = fleet.cold(body)
    doomed = [service for service in fleet.services if service.kind != "gateway"]

    def replace_every_worker():
        for service in doomed:
            service.kill()
        for service in doomed:
            service.start()

    reply = fleet.follow(body, at={3: replace_every_worker})
    assert reply.stats["recoveries"] >= 1
    assert reply.bits == expected.bits
    eventually(lambda: len(fleet.workers()) == len(doomed))
