"""A model with sliding layers, whose pool holds far less of them than the prompts are long."""

import pytest

from epd.models.registry import open_model
from epd.pool_size import PoolNeeds
from tests.support.gemma4 import gemma4
from tests.support.requests import chat, completion, letters, picture
from tests.support.stack import Fleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = gemma4(tmp_path_factory.mktemp("gemma4"))
    language = open_model(str(folder)).language
    needs = PoolNeeds.of(language, 4, 16, max_model_len=1024, step_tokens=64)
    assert needs.least_tail_blocks * 16 < 256
    flags = {"max_model_len": 1024, "max_num_batched_tokens": 64}
    with Fleet(folder).with_workers("e/p/d", kv_cache_memory_bytes=needs.least_bytes, **flags) as f:
        yield f
        f.assert_drains()


def test_only_the_last_window_moves_from_prefill_to_decode(fleet):
    with fleet.counting("decode") as decode:
        fleet.ask(completion([30] * 801))
    assert (decode["pulled_blocks"], decode["pulled_tail_blocks"]) == (50, 2)
    assert decode["computed_tokens"] == 8


def test_a_new_question_on_a_seen_picture_is_a_hit_with_the_cold_bits(fleet):
    fleet.ask(chat(letters(0, 300), picture(1), "Describe the image."))
    body = chat(letters(0, 300), picture(1), "And what colour is it?")
    reply = fleet.ask(body)
    assert reply.usage["prompt_tokens"] - reply.cached < 40
    assert reply.bits == fleet.cold(body).bits


def test_more_requests_than_the_pool_holds_give_the_cold_bits(fleet):
    bodies = [chat(letters(i % 2, 90), letters(i, 20 * i), max_tokens=40) for i in range(8)]
    replies = fleet.ask_together(bodies)
    assert [reply.bits for reply in replies] == [fleet.cold(body).bits for body in bodies]
