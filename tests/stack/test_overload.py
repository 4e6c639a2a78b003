"""Memory and queues are bounded, and whatever a request held is given back."""

import re
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import checkpoints
from tests.support.client import Reply, eventually
from tests.support.requests import chat, completion, file_of, image_part, letters, picture
from tests.support.stubs import describe

TOKEN_BYTES = 512  # of the tiny model's KV
UNIT_BYTES = 9 * 72 * 4


@pytest.fixture(scope="module")
def large_tiles(tmp_path_factory):
    """Tiles of SmolVLM's size, so that pixels weigh what they really do."""
    return checkpoints.idefics3(tmp_path_factory.mktemp("large"), tile=512, patch=32, shuffle=4)


def test_work_stops_when_the_client_leaves_in_any_stage(new_fleet, new_gate):
    gates = {kind: new_gate() for kind in "epd"}
    fleet = new_fleet(hooks=gates, max_num_batched_tokens=16, max_batched_patches=36)
    for kind, role, counter in (
        ("e", "encoder", "encoder_steps"),
        ("p", "prefill", "steps"),
        ("d", "decode", "steps"),
    ):
        for stream in (False, True):
            body = chat(
                picture(1), "?", max_tokens=500, stream=stream, cache_salt=f"{kind}{stream}"
            )
            gate = gates[kind].shut(after_steps=2)
            with fleet.counting(role) as work:
                with fleet.open_request(body):
                    eventually(gate.is_holding)
                eventually(lambda: fleet.load("running") + fleet.load("queued_units") == 0)
                gate.open()
                fleet.assert_drains()
            assert work[counter] == 3  # the two, and the one that was already running


def test_prefill_lets_go_at_once_when_decode_drops_a_finished_prompt(
    new_fleet, new_gate, background
):
    gate = new_gate().shut()
    fleet = new_fleet(hooks={"p": gate}, worker_wait_s=0.2)
    refusal = background(fleet.refusal, completion(letters(1, 300)), 503)
    eventually(gate.is_holding)
    prefill, decode = fleet.one("p"), fleet.one("d")
    decode.pause()
    gate.open()
    eventually(lambda: (load := describe(prefill).load).pinned_blocks and not load.queued_tokens)
    decode.kill()
    assert "no decode worker" in refusal.result()["message"]
    fleet.assert_drains()


@pytest.mark.parametrize("topology", ["e/p/d", "e/pd"])
def test_a_tiny_pool_preempts_and_resumes(new_fleet, cold, topology):
    fleet = new_fleet(topology, max_model_len=400, kv_cache_memory_bytes=400 * TOKEN_BYTES)
    sampled = {"temperature": 1, "frequency_penalty": 0.5, "max_tokens": 200}
    bodies = [chat(picture(seed), "Tell all.", seed=seed, **sampled) for seed in range(8)]
    replies = fleet.ask_together(bodies)
    assert [reply.bits for reply in replies] == [cold(body).bits for body in bodies]
    assert fleet.counters()["preemptions"] > 0
    fleet.assert_drains()


@pytest.mark.parametrize(
    ("flags", "flag"),
    [
        ({"max_concurrent_requests": 20}, "--max-concurrent-requests"),
        ({"max_queued_requests": 10}, "--max-queued-requests"),
        ({"max_queued_units": 3}, "--max-queued-units"),
    ],
)
def test_two_hundred_requests_are_each_answered_or_refused(new_fleet, new_gate, cold, flags, flag):
    gate = new_gate().shut()
    pool = {"max_model_len": 400, "kv_cache_memory_bytes": 400 * TOKEN_BYTES}
    fleet = new_fleet(hooks={"e": gate}, **pool, **flags)
    bodies = [chat(image_part(picture(seed), "low"), "?") for seed in range(4)]
    references = [cold(body).bits for body in bodies]
    with ThreadPoolExecutor(200) as threads:
        pending = [threads.submit(fleet.post, bodies[number % 4]) for number in range(200)]
        # Refusals and health checks do not wait for the work, which is held up.
        eventually(lambda: sum(response.done() for response in pending) >= 150, timeout_s=90)
        assert fleet.is_healthy()
        gate.open()
    statuses = [response.result().status_code for response in pending]
    assert set(statuses) == {200, 429}
    for number, response in enumerate(future.result() for future in pending):
        if response.status_code == 200:
            assert Reply().add(response.json()).bits == references[number % 4]
        else:
            assert int(response.headers["Retry-After"]) > 0
            assert flag in response.json()["error"]["message"]
    fleet.assert_drains()


def test_a_reader_that_stalls_holds_up_nobody(fleet, cold):
    flood = chat("Go on", stream=True, n=4, max_tokens=1500, top_logprobs=20)
    with fleet.open_request(flood):
        eventually(lambda: fleet.load("running") > 0)
        assert fleet.ask(chat("Hello")).bits == cold(chat("Hello")).bits
        eventually(lambda: fleet.held() == {"requests": 1}, "only the stalled reply is left", 120)
        assert fleet.ask(chat("Hello")).bits == cold(chat("Hello")).bits
    fleet.assert_drains()


def test_media_that_the_embedding_budget_cannot_hold_never_hangs(new_fleet, cold):
    fleet = new_fleet(embedding_cache_bytes=10 * UNIT_BYTES)
    one_at_a_time = [chat(picture(seed), "?") for seed in range(4)]
    replies = fleet.ask_together(one_at_a_time)
    assert [reply.bits for reply in replies] == [cold(body).bits for body in one_at_a_time]
    error = fleet.refusal(chat(picture(9, 192, 192), "Seventeen tiles"))
    assert "--embedding-cache-bytes" in error["message"]

    fleet.one("e").kill()
    fleet.add("e", embedding_cache_bytes=UNIT_BYTES - 1)
    assert "--embedding-cache-bytes" in fleet.refusal(chat(picture(10), "?"))["message"]
    fleet.assert_drains()


def test_a_picture_that_came_with_too_long_a_text_works_with_a_short_one(fleet, cold):
    assert "--max-model-len" in fleet.refusal(chat(picture(1), letters(0, 2600)))["message"]
    body = chat(picture(1), "Briefly?")
    assert fleet.ask(body).bits == cold(body).bits


def test_the_shortest_answers_are_the_references(fleet, cold):
    parts = (picture(1), "Describe the image.")
    for limit in (1, 2):
        body = chat(*parts, max_tokens=limit, cache_salt=str(limit))
        reply = fleet.ask(body)
        assert reply.bits == cold(body).bits
        assert (reply.choices[0]["finish_reason"], len(reply.tokens)) == ("length", limit)

    end_of_utterance, digit_one = "1", "58"
    for ending in (
        {"logit_bias": {end_of_utterance: 100}, "ignore_eos": False},
        {"logit_bias": {digit_one: 100}, "stop": "1"},
    ):
        body = chat(*parts, cache_salt=secrets.token_hex(4), **ending)
        reply = fleet.ask(body)
        assert reply.bits == cold(body).bits
        assert (reply.text, reply.choices[0]["finish_reason"]) == ("", "stop")
        assert reply.usage["completion_tokens"] == 1
    fleet.assert_drains()


def test_a_large_photo_and_blocks_past_grpcs_default_limit_work(new_fleet, tmp_path):
    wide = {"num_attention_heads": 24, "num_key_value_heads": 24, "head_dim": 128}
    model = checkpoints.idefics3(tmp_path, tile=1200, patch=75, shuffle=4, **wide)
    fleet = new_fleet(model=model, block_size=128, kv_cache_memory_bytes=128 << 20)
    photo = file_of(picture(1, 3200, 2400), "JPEG", quality=95)
    assert len(photo) > 8_000_000
    body = chat(image_part(photo, "low"), letters(0, 600), max_tokens=4)
    reply = fleet.ask(body)
    counters = fleet.counters("decode")
    assert counters["pulled_block_bytes"] / counters["pulled_blocks"] > 4 << 20
    assert reply.bits == new_fleet("epd", model, block_size=128).ask(body).bits


def peak_rss(service):
    status = Path(f"/proc/{service.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_burst_of_pictures_costs_the_encoder_no_more_memory_than_a_trickle(
    new_fleet, large_tiles
):
    smooth = [picture(seed, 64, 16).resize((2048, 512)) for seed in range(32)]
    bodies = [chat(file_of(image, "JPEG"), "?", max_tokens=2) for image in smooth]
    flags = {"max_batched_patches": 512, "pixel_cache_bytes": 16 << 20}
    trickle, burst = (new_fleet(model=large_tiles, **flags) for _ in range(2))
    references = [trickle.ask(body).bits for body in bodies]
    assert [reply.bits for reply in burst.ask_together(bodies)] == references

    assert burst.counters()["largest_step_patches"] == 512
    assert peak_rss(burst.one("e")) < 1.15 * peak_rss(trickle.one("e"))
    assert sum(map(peak_rss, burst.services)) < 1.15 * sum(map(peak_rss, trickle.services))
    burst.assert_drains()


def test_memory_levels_off_under_pictures_worth_ten_times_every_cache(new_fleet, large_tiles):
    caches = {"kv_cache_memory_bytes": 512 * TOKEN_BYTES, "embedding_cache_bytes": 16 * 16 * 72 * 4}
    fleet = new_fleet(model=large_tiles, max_model_len=512, pixel_cache_bytes=12 << 20, **caches)

    def send(seeds):
        for seed in seeds:
            image = file_of(picture(seed, 64, 16).resize((2048, 512)), "JPEG")
            assert fleet.ask(chat(image, "?", max_tokens=2)).encoded == 5
        return [service.rss() for service in fleet.services]

    settled = send(range(15))
    # A process that kept these pictures' pixels would grow by 190 MiB.
    growth = [after - before for before, after in zip(settled, send(range(15, 65)), strict=True)]
    assert max(growth) < 24 << 20
    fleet.await_index()
    assert fleet.redis.client.dbsize() < 200
