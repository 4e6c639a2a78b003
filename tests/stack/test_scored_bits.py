"""An answer is scored with the logprobs that it was generated with, whatever has happened."""

import signal

import pytest

from epd.models.registry import open_model
from epd.pool_size import PoolNeeds
from tests.support import families
from tests.support.client import eventually
from tests.support.hooks import AsOnGpu
from tests.support.requests import chat, completion, letters, picture
from tests.support.scoring import Answer, cached, posted
from tests.support.stack import Fleet

SAMPLED = {"temperature": 1.3, "top_k": 40, "frequency_penalty": 0.4, "logit_bias": {"40": 3}}
GPU_WAYS = {"async_scheduling": True, "enforce_eager": False, "max_num_seqs": 6}


def bodies():
    pattern = {"structured_outputs": {"regex": "[a-f]{9}"}, "ignore_eos": False, "max_tokens": 12}
    return [
        chat(letters(0, 70), picture(1, 64, 64), "?", seed=1, max_tokens=70, **SAMPLED),
        chat(letters(1, 150), seed=2, max_tokens=90, **SAMPLED),
        chat("A grammar", **pattern),
        chat("One token", max_tokens=1),
    ]


def least_pool(folder, max_model_len, step_tokens):
    language = open_model(str(folder)).language
    needs = PoolNeeds.of(language, 4, 16, max_model_len=max_model_len, step_tokens=step_tokens)
    flags = {"max_model_len": max_model_len, "max_num_batched_tokens": step_tokens}
    return flags | {"kv_cache_memory_bytes": needs.least_bytes}


@pytest.fixture(scope="module", params=["qwen3_vl", "qwen3_5", "gemma4"])
def fleets(request, tmp_path_factory):
    """A dense, a hybrid and a sliding model, split, and in one worker that steps as a GPU's."""
    folder = families.MAKERS[request.param](tmp_path_factory.mktemp(request.param))
    flags = least_pool(folder, 512, 40) | GPU_WAYS
    with (
        Fleet(folder).with_workers("e/p/d", max_model_len=512, max_num_batched_tokens=23) as split,
        Fleet(folder).with_workers("epd", hooks={"epd": AsOnGpu()}, **flags) as joined,
    ):
        yield split, joined
        split.assert_drains()
        joined.assert_drains()


def test_in_any_batch_cache_state_and_topology(fleets, background):
    split, joined = fleets
    answers = [Answer.generated(split, body) for body in bodies()]
    whole = [a.assert_scores_alike(split, prompt_logprobs_from=0) for a in answers]
    assert {cached(reply) for reply in whole} == {0}
    for fleet in (split, joined, joined):
        others = background(fleet.ask_together, bodies())
        only_answers = [background(a.assert_scores_alike, fleet) for a in answers]
        again = [background(a.assert_scores_alike, fleet, prompt_logprobs_from=0) for a in answers]
        assert [each.result()["prompt_logprobs"] for each in again] == [
            each["prompt_logprobs"] for each in whole
        ]
        for each in (others, *only_answers):
            each.result()
    assert AsOnGpu.LOOKED_AHEAD in joined.one("epd").log()


def test_from_any_token_of_a_prompt_that_is_cached_whole(fleets):
    split, _ = fleets
    body = chat(letters(3, 20), picture(3, 64, 64), letters(4, 40), prompt_logprobs=1, max_tokens=2)
    whole = posted(split, body)
    entries = whole["prompt_logprobs"]
    span = [index for index, entry in enumerate(entries) if index and entry is None]
    for start in (2, 17, span[0], span[-1], span[-1] + 1, len(entries) - 9, len(entries) - 1):
        reply = posted(split, body | {"prompt_logprobs_from": start})
        assert reply["prompt_logprobs"] == [None] * start + entries[start:]
        assert reply["choices"] == whole["choices"]


def test_scoring_only_an_answer_reuses_the_prompt_and_its_picture(fleets):
    for fleet in fleets:
        fleet.reset()
        body = chat(picture(2, 64, 64), letters(2, 50), seed=3, max_tokens=30, **SAMPLED)
        answer = Answer.generated(fleet, body)
        with fleet.counting() as work:
            reply = answer.assert_scores_alike(fleet)
        prompt_len = reply["usage"]["prompt_tokens"] - 30
        assert reply["prompt_logprobs"][:prompt_len] == [None] * prompt_len
        assert (cached(reply), work["computed_tokens"]) == (prompt_len - 1, 30)
        assert reply["stats"]["units_encoded"] == 0


def test_a_kv_folder_that_holds_the_answer_gives_only_the_prompt(fleets, new_fleet, tmp_path):
    fleet = new_fleet("epd", fleets[0].model, kv_cache_dir=tmp_path, max_model_len=512)
    body = chat(picture(2, 64, 64), letters(2, 50), seed=3, max_tokens=40, **SAMPLED)
    answer, writer = Answer.generated(fleet, body), fleet.one("epd")
    writer.signal(signal.SIGTERM)
    fleet.add("epd")
    eventually(lambda: not writer.is_alive())
    reply = answer.assert_scores_alike(fleet)
    prompt_len = reply["usage"]["prompt_tokens"] - 40
    assert prompt_len - 16 <= fleet.counters()["folder_cached_tokens"] == cached(reply) < prompt_len


def test_a_prompt_that_only_decode_holds_is_pulled_up_to_the_answer(fleet):
    answer = Answer.generated(fleet, chat(letters(5, 10), max_tokens=60))
    assert all(event["stage"] != "prefill" for event in fleet.ask(answer.body).stats["timeline"])
    fleet.await_index()
    with fleet.counting("prefill") as prefill:
        reply = answer.assert_scores_alike(fleet)
    assert prefill["computed_tokens"] + cached(reply) == reply["usage"]["prompt_tokens"] - 1
    assert prefill["computed_tokens"] >= 60
    assert prefill["peer_cached_tokens"] == cached(reply) > 0


@pytest.mark.parametrize(("topology", "kind"), [("ep/d", "ep"), ("e/pd", "pd")])
def test_a_killed_worker_changes_nothing(fleet, new_fleet, new_gate, background, topology, kind):
    answer = Answer.generated(fleet, chat(picture(1), "?", seed=1, max_tokens=150, **SAMPLED))
    expected = answer.assert_scores_alike(fleet, prompt_logprobs_from=0)["prompt_logprobs"]
    gate = new_gate().shut()
    other = new_fleet(topology, hooks={kind: gate}, max_num_batched_tokens=16)
    reply = background(answer.assert_scores_alike, other, prompt_logprobs_from=0)
    while other.counters()["computed_tokens"] < len(expected) - 100:
        eventually(gate.is_holding)
        gate.allow(1)
    other.add(kind)
    other.one(kind).kill()
    assert reply.result()["prompt_logprobs"] == expected
    assert reply.result()["stats"]["recoveries"] > 0
    other.assert_drains()


def test_nor_does_preemption_and_a_text_may_fill_the_context(
    fleet, tiny_vlm, new_fleet, new_gate, background
):
    gate = new_gate().shut()
    small = new_fleet("epd", hooks={"epd": gate}, **least_pool(tiny_vlm, 256, 2))
    stream = background(small.ask, completion([30, 31], max_tokens=200))
    eventually(gate.is_holding)
    body = completion(list(range(40, 240)), echo=True, max_tokens=0)
    scored = background(small.ask, body)
    eventually(lambda: small.load("running") == 2)
    gate.open()
    assert scored.result().bits == fleet.ask(body).bits
    assert scored.result().stats["recoveries"] > 0
    assert len(stream.result().tokens) == 200

    answer = Answer.generated(small, chat("Hi", max_tokens=None))
    assert answer.assert_scores_alike(small)["usage"]["prompt_tokens"] == 256
    error = small.refusal(answer.body | {"answer_token_ids": [*answer.ids, 30]})
    assert (error["param"], error["code"]) == ("answer_token_ids", "context_length_exceeded")
    assert len(small.ask(body | {"prompt": [30] * 256}).tokens) == 256
    assert small.refusal(body | {"prompt": [30] * 257})["code"] == "context_length_exceeded"
