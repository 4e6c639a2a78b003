"""KV that outlives a worker's pool, and the worker."""

import os
import re
import shutil
import signal
from functools import partial

import httpx
import pytest

from epd.models.registry import open_model
from epd.pool_size import PoolNeeds
from tests.support import families, mounts
from tests.support.client import eventually
from tests.support.gemma4 import gemma4
from tests.support.requests import chat, letters, picture, user
from tests.support.scoring import Answer
from tests.support.stack import Fleet, reserve_port

SEEN = chat(picture(1), "What is in this picture?")
NEW_QUESTION = chat(picture(1), "And what colour is it?")


def drain(fleet):
    for service in fleet.services:
        service.signal(signal.SIGTERM)
    eventually(lambda: not any(service.is_alive() for service in fleet.services), timeout_s=120)
    assert {service.exit_code for service in fleet.services} == {0}


def tiers_of(reply):
    return [event["note"] for event in reply.stats["timeline"] if event["stage"] == "transfer"]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("kv-v1/*/*")}


def small_pool(model):
    """Flags for a pool that holds one sequence of 512 tokens."""
    needs = PoolNeeds.of(open_model(str(model)).language, 4, 16, max_model_len=512, step_tokens=512)
    return {"max_model_len": 512, "kv_cache_memory_bytes": needs.least_bytes}


def flood(fleet):
    """Leaves nothing earlier in a small pool."""
    for seed in range(6):
        fleet.ask(chat(letters(seed, 450)))


@pytest.fixture(scope="module")
def written(tiny_vlm, tmp_path_factory):
    """The folder of a stack that has seen a picture and stopped, and its pool's hit on that."""
    folder = tmp_path_factory.mktemp("kv")
    with Fleet(tiny_vlm).with_workers("e/p/d", kv_cache_dir=folder) as fleet:
        fleet.ask(SEEN)
        cached = fleet.ask(chat(picture(1), "Is it?")).cached
        drain(fleet)
    assert cached % 16, "the hit ends within a block"
    return folder, cached


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "kv")


@pytest.mark.parametrize("topology", ["e/p/d", "e/pd", "ep/d", "epd"])
def test_after_a_restart_a_seen_picture_is_neither_encoded_nor_prefilled(
    new_fleet, cold, written, folder, topology
):
    fleet, cached = new_fleet(topology, kv_cache_dir=folder), written[1]
    with fleet.counting() as work:
        reply = fleet.ask(NEW_QUESTION)
    assert reply.bits == cold(NEW_QUESTION).bits
    assert reply.cached == work["folder_cached_tokens"] == cached
    assert work["computed_tokens"] == reply.usage["prompt_tokens"] - cached + 7
    assert (work["admitted_units"], work["admitted_sequences"]) == (0, 1)
    assert tiers_of(reply) == ["folder"]

    other = chat(picture(2), "What is in this picture?")
    reply = fleet.ask(other)
    assert (reply.bits, reply.encoded) == (cold(other).bits, 9)
    assert reply.cached <= 16
    assert reply.bits != cold(SEEN).bits
    fleet.assert_drains()


def test_prefill_reads_the_folder_before_it_names_its_units(new_fleet, cold, written, folder):
    port, _holder = reserve_port()
    fleet = new_fleet("e/d")
    fleet.add("p", kv_cache_dir=folder, metrics_port=port)
    body = chat(picture(1), letters(0, 100), picture(2), "Compare them.")
    reply = fleet.ask(body)
    assert (reply.bits, reply.cached, reply.encoded) == (cold(body).bits, written[1], 9)
    assert tiers_of(reply) == ["folder", ""]
    metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    assert f'role="prefill",tier="folder"}} {written[1]}.0' in metrics

    fleet.reset()
    assert not files_in(folder)
    assert fleet.ask(NEW_QUESTION).cached == 0


def test_another_salt_or_block_size_shares_the_folder_and_nothing_in_it(new_fleet, cold, folder):
    before = files_in(folder)
    for flags, body in (({"block_size": 32}, SEEN), ({}, SEEN | {"cache_salt": "another"})):
        fleet = new_fleet("epd", kv_cache_dir=folder, **flags)
        reply = fleet.ask(body)
        assert (reply.bits, reply.cached) == (cold(SEEN).bits, 0)
        drain(fleet)
    assert files_in(folder).items() > before.items()


def test_files_from_a_used_pool_equal_those_from_a_fresh_one(new_fleet, tiny_vlm, folder, tmp_path):
    fleet = new_fleet("epd", kv_cache_dir=tmp_path / "used", **small_pool(tiny_vlm))
    flood(fleet)
    fleet.reset()
    fleet.ask(SEEN)
    drain(fleet)
    used = files_in(tmp_path / "used")
    assert len(used) > 10
    assert used.items() <= files_in(folder).items()


def test_a_folder_that_hangs_is_a_miss_and_the_workers_still_exit(new_fleet, cold, folder):
    for path in folder.glob("kv-v1/*/*"):
        path.unlink()
        os.mkfifo(path)
    fleet = new_fleet("epd", kv_cache_dir=folder)
    for body in (NEW_QUESTION, chat(picture(2), "And this?")):
        assert fleet.ask(body).bits == cold(body).bits
    counters = fleet.counters()
    assert (counters["folder_timeout_faults"], counters["folder_cached_tokens"]) == (2, 0)
    fleet.assert_drains()
    drain(fleet)
    assert fleet.one("epd").log().count("the folder does not answer") == 1


def test_a_path_that_is_no_folder_costs_one_warning(new_fleet, cold, tmp_path):
    (tmp_path / "file").touch()
    fleet = new_fleet("epd", kv_cache_dir=tmp_path / "file" / "kv")
    for body in (SEEN, NEW_QUESTION):
        assert fleet.ask(body).bits == cold(body).bits
    drain(fleet)
    assert fleet.one("epd").log().count("--kv-cache-dir") == 1


def test_a_host_cache_too_small_for_a_block_is_refused(tiny_vlm):
    with Fleet(tiny_vlm, redis=False) as fleet:
        worker = fleet.start("d", kv_host_cache_bytes=16, redis=None)
        eventually(lambda: not worker.is_alive(), timeout_s=120)
        assert "--kv-host-cache-bytes must be from" in worker.log()


def test_a_drain_writes_what_was_waiting(new_fleet, written, tmp_path):
    hooks = {"epd": mounts.write_only_when_drained}
    fleet = new_fleet("epd", hooks=hooks, kv_cache_dir=tmp_path)
    fleet.ask(SEEN)
    assert not files_in(tmp_path)
    drain(fleet)
    assert len(files_in(tmp_path).items() & files_in(written[0]).items()) > 10


def test_writes_that_hang_hold_up_no_request_and_no_exit(new_fleet, cold, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    hooks = {"epd": partial(mounts.hang_writes, fifo)}
    fleet = new_fleet("epd", hooks=hooks, kv_cache_dir=tmp_path, cache_dir=tmp_path)
    for body in (SEEN, NEW_QUESTION):
        assert fleet.ask(body).bits == cold(body).bits
    fleet.assert_drains()
    drain(fleet)
    assert re.search("Leaving before|does not answer", fleet.one("epd").log())


def test_an_answer_is_scored_alike_after_a_hit_that_stops_short_of_it(new_fleet, written, folder):
    fleet = new_fleet("epd", kv_cache_dir=folder)
    answer = Answer.generated(fleet, SEEN)
    fleet.admit(fleet.one("epd").restart())
    with fleet.counting() as work:
        answer.assert_scores_alike(fleet)
    assert work["folder_cached_tokens"] >= written[1]
    assert work["admitted_units"] == 0


@pytest.mark.parametrize(("family", "ranks"), [("dense", 1), ("recurrent", 2), ("sliding", 1)])
def test_each_tier_gives_back_what_the_pool_lacks(new_fleet, tiny_vlm, tmp_path, family, ranks):
    make = {"dense": lambda _: tiny_vlm, "recurrent": families.qwen3_5_moe, "sliding": gemma4}
    (tmp_path / "model").mkdir()
    model = make[family](tmp_path / "model")
    flags = {"kv_cache_dir": tmp_path / "kv", "max_model_len": 512}
    first = chat(picture(2), "What is in this picture?")
    turns = [*first["messages"], {"role": "assistant", "content": "Noise."}, user("Why?")]
    questions = [chat(letters(9, 100), picture(1), q) for q in ("What?", "Is it?", "And?", "How?")]
    bodies = [first | {"messages": turns}, *questions[2:]]

    fleet = new_fleet("e/p/d", model, **flags)
    first_len = fleet.ask(first).usage["prompt_tokens"]
    picture_end = [fleet.ask(body).cached for body in questions[:2]][1]
    turn_bits, *bits = (fleet.cold(body).bits for body in bodies)
    drain(fleet)

    def hit(body):
        reply = fleet.ask(body)
        return reply.bits, reply.cached, tiers_of(reply)

    flags |= {"kv_host_cache_bytes": 64 << 20, "tensor_parallel_size": ranks}
    fleet = new_fleet("epd", model, **flags | small_pool(model))
    assert hit(bodies[0]) == (turn_bits, first_len - 1, ["folder"])
    assert hit(bodies[1]) == (bits[0], picture_end, ["folder"])
    eventually(lambda: (c := fleet.counters())["host_written_bytes"] > c["folder_read_bytes"])
    flood(fleet)
    assert hit(bodies[2]) == (bits[1], picture_end, ["host"])
    fleet.assert_drains()
