"""A model with recurrent layers: its state is reused, moves between workers, and keeps the bits."""

import pytest

from epd.models.registry import open_model
from tests.support import families
from tests.support.requests import chat, completion, letters, picture, user
from tests.support.stack import Fleet

IMAGE = picture(1, 310, 270)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Like the published ones, its generation prompt is not repeated in the next turn."""
    folder = families.qwen3_5_moe(tmp_path_factory.mktemp("hybrid"))
    template = families.QWEN_TEMPLATE.replace("assistant\n' if", "assistant\nHmm: ' if")
    families.write(folder, "chat_template.json", {"chat_template": template})
    return folder


@pytest.fixture(scope="module")
def _fleet(hybrid):
    with Fleet(hybrid).with_workers("e/p/d", max_num_batched_tokens=50) as fleet:
        yield fleet


@pytest.fixture
def fleet(_fleet):
    _fleet.reset()
    yield _fleet
    _fleet.assert_drains()


def checked(fleet, body):
    with fleet.counting() as work:
        reply = fleet.ask(body)
    assert reply.bits == fleet.cold(body).bits
    return reply, work


def prompt_ids(fleet, body):
    return fleet.http.post("/tokenize", json=body).json()["tokens"]


def test_state_moves_from_prefill_to_decode_which_computes_only_the_answer(fleet):
    with fleet.counting("decode") as decode:
        reply = fleet.ask(chat(IMAGE, "Describe the image."))
    assert (decode["pulled_tail_blocks"], decode["computed_tokens"]) == (1, 8)
    assert decode["pulled_blocks"] == -(-(reply.usage["prompt_tokens"] - 1) // 16)


def test_a_new_question_on_a_seen_picture_goes_on_from_its_last_token(fleet, hybrid):
    fleet.ask(chat(IMAGE, "Describe the image."))
    body = chat(IMAGE, "And what colour is it?", return_token_ids=True)
    reply, work = checked(fleet, body)
    ids = fleet.post(body).json()["prompt_token_ids"]
    image_token = open_model(str(hybrid)).checkpoint.config["image_token_id"]
    assert reply.cached == len(ids) - ids[::-1].index(image_token)
    assert work["encoded_units"] == work["pulled_units"] == 0
    assert work["computed_tokens"] == len(ids) - reply.cached + 7


def test_the_next_turn_goes_on_from_before_the_generation_prompt(fleet):
    first = chat(IMAGE, letters(0, 200))
    fleet.ask(first)
    history = prompt_ids(fleet, {"messages": first["messages"], "add_generation_prompt": False})
    turns = [*first["messages"], {"role": "assistant", "content": "Noise."}, user("Why?")]
    reply, _ = checked(fleet, first | {"messages": turns})
    assert reply.cached == len(history)


@pytest.mark.parametrize("more", [5, 200])
def test_a_prompt_that_repeats_an_answer_goes_on_from_its_end(fleet, more):
    """Decode computes a few more tokens itself. For many, prefill pulls the state from it."""
    prompt = list(range(20, 120))
    answer = fleet.post(completion(prompt, return_token_ids=True)).json()["choices"][0]["token_ids"]
    reply, work = checked(fleet, completion(prompt + answer + [30] * more))
    assert reply.cached == len(prompt) + len(answer) - 1
    assert work["pulled_tail_blocks"] == (2 if more == 200 else 0)


def test_more_requests_than_there_are_states_for_give_the_cold_bits(fleet, hybrid, new_fleet):
    language = open_model(str(hybrid)).language
    least = 4 * (512 * language.kv_values_per_token + 8 * language.state_values)
    tight = new_fleet("epd", hybrid, max_model_len=512, kv_cache_memory_bytes=least)
    assert ", 8 recurrent states" in tight.one("epd").log()
    bodies = [chat(letters(i % 3, 60), letters(i, 10 * i), max_tokens=40) for i in range(12)]
    replies = tight.ask_together(bodies)
    assert [reply.bits for reply in replies] == [r.bits for r in fleet.ask_together(bodies)]
    tight.assert_drains()


def test_a_new_decode_worker_takes_a_seen_picture_from_a_peer(fleet):
    """The index names a later block, which has no snapshot."""
    fleet.ask(chat(IMAGE, letters(0, 30), "Describe the image."))
    fleet.await_index()
    fleet.admit(fleet.one("d").restart())
    reply, work = checked(fleet, chat(IMAGE, letters(0, 30), "Why?"))
    assert work["peer_cached_tokens"] == reply.cached > 50
    assert work["pulled_tail_blocks"] == work["admitted_sequences"] == 1
