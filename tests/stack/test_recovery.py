"""Whatever happens to a worker, the client gets the bits that it would have got anyway."""

import signal
import sys
import time

import psutil
import pytest

from epd.fleet.channels import KEEPALIVE_OPTIONS
from tests.support.client import eventually
from tests.support.hooks import Poison
from tests.support.relay import Relay
from tests.support.requests import chat, completion, letters, picture
from tests.support.stack import reserve_port
from tests.support.stubs import describe

SAMPLED = chat(
    picture(1),
    "Describe the image.",
    max_tokens=30,
    n=2,
    seed=11,
    temperature=0.9,
    top_p=0.95,
    presence_penalty=0.5,
    frequency_penalty=0.4,
    repetition_penalty=1.2,
    stream=True,
)
SMALL_STEPS = {"max_num_batched_tokens": 16, "max_batched_patches": 36}


@pytest.fixture
def caught_in(new_fleet, new_gate, background):
    """Starts SAMPLED, and returns once the only worker of a kind is a few steps into it."""

    def start(kind, topology="e/p/d", **flags):
        gate = new_gate().shut(after_steps=4)
        fleet = new_fleet(topology, hooks={kind: gate}, **SMALL_STEPS, **flags)
        reply = background(fleet.ask, SAMPLED)
        eventually(gate.is_holding)
        return fleet, gate, reply

    return start


def assert_recovered(fleet, reply, cold):
    assert reply.result().bits == cold(SAMPLED).bits
    assert reply.result().stats["recoveries"] > 0
    fleet.assert_drains()


@pytest.mark.parametrize(
    ("topology", "kind"),
    [
        ("e/p/d", "e"),
        ("e/p/d", "p"),
        ("e/p/d", "d"),
        ("e/pd", "pd"),
        ("ep/d", "ep"),
        ("epd", "epd"),
    ],
)
def test_a_killed_worker_changes_nothing(caught_in, cold, topology, kind):
    fleet, _, reply = caught_in(kind, topology)
    fleet.add(kind)
    fleet.one(kind).kill()
    assert_recovered(fleet, reply, cold)


def test_a_frozen_worker_is_left_behind_in_any_stage(caught_in, cold):
    cases = {kind: caught_in(kind) for kind in "epd"}
    for kind, (fleet, _, _) in cases.items():
        fleet.add(kind)
        fleet.one(kind).pause()
    for kind, (fleet, gate, reply) in cases.items():
        assert_recovered(fleet, reply, cold)
        gate.open()
        fleet.one(kind).resume()
        fleet.admit(fleet.one(kind))
        fleet.assert_drains()


@pytest.mark.parametrize("kind", "epd")
def test_a_worker_that_runs_out_of_drain_time_hands_its_requests_on(caught_in, cold, kind):
    fleet, gate, reply = caught_in(kind, drain_timeout_s=0.2)
    fleet.add(kind)
    fleet.one(kind).signal(signal.SIGTERM)
    assert_recovered(fleet, reply, cold)
    gate.open()
    eventually(lambda: fleet.one(kind).exit_code == 0)


def test_a_draining_worker_finishes_what_it_has_and_takes_nothing_new(
    new_fleet, new_gate, background, cold
):
    gate = new_gate().shut(after_steps=4)
    fleet = new_fleet(hooks={"d": gate}, drain_timeout_s=200)
    body = chat("Go on", max_tokens=30)
    reply = background(fleet.ask, body)
    eventually(gate.is_holding)
    fleet.one("d").signal(signal.SIGTERM)
    eventually(lambda: fleet.workers("decode")[0]["state"] == "draining")
    assert not fleet.is_healthy()

    fleet.add("d")
    assert fleet.ask(body).bits == cold(body).bits
    gate.open()
    assert (reply.result().bits, reply.result().stats["recoveries"]) == (cold(body).bits, 0)
    eventually(lambda: fleet.one("d").exit_code == 0)


def test_a_draining_gateway_finishes_its_streams(new_fleet, new_gate, background, cold):
    gate = new_gate().shut(after_steps=4)
    fleet = new_fleet(hooks={"d": gate}, drain_timeout_s=200)
    reply = background(fleet.ask, SAMPLED)
    eventually(gate.is_holding)
    fleet.gateway.signal(signal.SIGTERM)
    eventually(lambda: not fleet.is_healthy())
    gate.open()
    assert reply.result().bits == cold(SAMPLED).bits
    eventually(lambda: fleet.gateway.exit_code == 0)


@pytest.mark.parametrize("kind", "epd")
def test_a_request_waits_for_a_worker_that_restarts_empty_at_its_address(caught_in, cold, kind):
    fleet, gate, reply = caught_in(kind)
    fleet.one(kind).kill()
    eventually(lambda: not fleet.is_healthy())
    gate.open()
    fleet.one(kind).start()
    assert_recovered(fleet, reply, cold)


def test_stale_index_entries_are_misses(new_fleet, cold):
    fleet = new_fleet()
    fleet.ask(SAMPLED)
    fleet.await_index()
    redis = fleet.redis.client
    stale = redis.keys("epd:1:k:*")
    fleet.admit(*(fleet.one(kind).restart() for kind in "epd"))
    for key in stale:  # and worse: they name a worker that is alive
        redis.append(key, " " + fleet.workers("prefill")[0]["id"])

    reply = fleet.ask(SAMPLED)
    assert (reply.bits, reply.cached, reply.stats["recoveries"]) == (cold(SAMPLED).bits, 0, 0)


def test_a_stream_survives_a_death_after_every_few_tokens(new_fleet, new_gate, background, cold):
    gate = new_gate().shut(after_steps=3)
    fleet = new_fleet(hooks={"d": gate})
    body = {**SAMPLED, "n": 1, "max_tokens": 14}
    reply = background(fleet.ask, body)
    for _ in range(4):
        eventually(gate.is_holding)
        fleet.one("d").kill()
        gate.allow(3)
        fleet.one("d").start()
    gate.open()
    assert reply.result().bits == cold(body).bits
    assert reply.result().stats["recoveries"] >= 4


def test_a_request_survives_a_death_in_each_role_before_its_first_token(
    new_fleet, new_gate, background, cold
):
    gate = new_gate().shut()
    fleet = new_fleet(hooks={"e": gate})
    body = {**SAMPLED, "n": 1}
    reply = background(fleet.ask, body)
    for kind in "dpe":
        eventually(lambda: gate.is_holding() and fleet.load("pinned_embedding_bytes", "prefill"))
        fleet.one(kind).kill()
        eventually(lambda: not fleet.is_healthy())
        fleet.admit(fleet.one(kind).start())
    gate.open()
    assert reply.result().bits == cold(body).bits
    assert reply.result().stats["recoveries"] >= 3


def test_with_no_worker_left_a_request_gets_a_503_or_an_error_event(new_fleet, new_gate):
    gate = new_gate().shut(after_steps=2)
    fleet = new_fleet(hooks={"d": gate}, worker_wait_s=0.5)
    events = fleet.events(chat("Go on"))
    assert next(events)["choices"]
    fleet.one("d").kill()
    assert "no decode worker" in list(events)[-1]["error"]["message"]
    assert "--worker-wait-s" in fleet.refusal(chat("Hello"), 503)["message"]
    fleet.assert_drains()


def test_text_is_served_while_there_is_no_encoder(new_fleet, cold):
    fleet = new_fleet("p/d", worker_wait_s=0.2)
    assert fleet.ask(chat(letters(1, 200))).bits == cold(chat(letters(1, 200))).bits
    assert "no encoder worker" in fleet.refusal(chat(picture(1), "?"), 503)["message"]


def test_a_paused_decode_never_gets_another_requests_kv(new_fleet, new_gate, background, cold):
    """It wakes with a pull to make, after prefill's pool has turned over."""
    gate = new_gate().shut()
    flags = {"max_model_len": 320, "kv_cache_memory_bytes": 320 * 512}
    fleet = new_fleet(hooks={"p": gate}, **flags)
    body = completion(letters(0, 280))
    reply = background(fleet.ask, body)
    eventually(gate.is_holding)
    paused = fleet.one("d")
    other = fleet.add("d")
    paused.pause()
    gate.open()
    others = [completion(letters(seed, 280)) for seed in range(1, 5)]
    assert [r.bits for r in fleet.ask_together(others)] == [cold(b).bits for b in others]

    other.kill()
    paused.resume()
    assert reply.result().bits == cold(body).bits
    assert fleet.ask(body).bits == cold(body).bits
    fleet.assert_drains()


def test_an_error_in_a_step_fails_its_request_alone(new_fleet, background, cold):
    fleet = new_fleet(hooks={"p": Poison("raise"), "d": Poison("raise")})
    bodies = [chat(letters(seed, 20), max_tokens=200) for seed in range(6)]
    healthy = background(fleet.ask_together, bodies)
    for length in (10, 200, 10, 200):  # in decode, and in prefill
        error = fleet.refusal(chat(letters(0, length), cache_salt="poison"), 500)
        assert "MemoryError" in error["message"]
    assert [reply.bits for reply in healthy.result()] == [cold(body).bits for body in bodies]
    assert all(reply.stats["recoveries"] == 0 for reply in healthy.result())
    fleet.assert_drains()


def test_a_request_that_kills_workers_fails_after_three_and_takes_no_other_along(
    new_fleet, background, cold
):
    fleet = new_fleet("p/d/d/d/d", hooks={"d": Poison("die")})
    bodies = [chat(letters(seed, 20), max_tokens=600) for seed in range(4)]
    healthy = background(fleet.ask_together, bodies)
    eventually(lambda: fleet.load("running") > 0)
    assert "3 workers died" in fleet.refusal(chat("Boo", cache_salt="poison"), 500)["message"]
    assert [reply.bits for reply in healthy.result()] == [cold(body).bits for body in bodies]
    assert sum(worker.is_alive() for worker in fleet.all("d")) == 1


@pytest.mark.parametrize(
    ("effect", "code"), [("end the thread", 1), ("hang", 1), ("hold the GIL", -signal.SIGKILL)]
)
def test_a_worker_whose_engine_is_dead_or_stuck_exits(new_fleet, background, cold, effect, code):
    fleet = new_fleet("p")
    broken = fleet.add("d", prepare=Poison(effect), watchdog_timeout_s=3)
    body = chat("Boo", cache_salt="poison")
    reply = background(fleet.ask, body)
    assert eventually(lambda: broken.exit_code) == code
    assert "in _check" in broken.log()  # the stack says where
    fleet.add("d")
    assert reply.result().bits == cold(body).bits


def test_a_worker_that_is_busy_with_a_long_step_is_left_alone(new_fleet, cold):
    fleet = new_fleet("p")
    fleet.add("d", prepare=Poison("compute for long"), watchdog_timeout_s=3)
    body = chat("Boo", cache_salt="poison")
    reply = fleet.ask(body)
    assert (reply.bits, reply.stats["recoveries"]) == (cold(body).bits, 0)


def test_calls_that_are_silent_for_ten_keepalive_periods_go_on(caught_in, cold, monkeypatch):
    """The proxy's port is bound and not listening, so a process that used it would fail."""
    port, holder = reserve_port()
    for name in ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "")
    with holder:
        fleet, gate, reply = caught_in("e")
        time.sleep(10 * dict(KEEPALIVE_OPTIONS)["grpc.keepalive_time_ms"] / 1000)
        for service in fleet.services:  # so the size of /dev/shm cannot matter
            maps = psutil.Process(service.pid).memory_maps()
            assert sum(m.size for m in maps if m.path.startswith("/dev/shm")) < 1 << 20
        gate.open()
        assert (reply.result().bits, reply.result().stats["recoveries"]) == (cold(SAMPLED).bits, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_a_partitioned_worker_is_left_behind_and_frees_what_it_held(
    new_fleet, new_gate, background, cold
):
    """It still reaches Redis, so its heartbeats go on."""
    cases = []
    for kind in "epd":
        gate = new_gate().shut(after_steps=4)
        fleet = new_fleet("/".join(set("epd") - {kind}), **SMALL_STEPS)
        worker = fleet.start(kind, prepare=gate, advertise_host="127.0.0.2")
        link = Relay(("127.0.0.2", worker.port), ("127.0.0.1", worker.port))
        fleet.admit(worker)
        reply = background(fleet.ask, SAMPLED)
        eventually(gate.is_holding)
        fleet.add(kind)
        link.cut()
        cases.append((fleet, gate, worker, link, reply))

    for fleet, gate, worker, link, reply in cases:
        assert_recovered(fleet, reply, cold)
        gate.open()
        eventually(
            lambda w=worker: {f.name for f, _ in describe(w).load.ListFields()} <= {"total_blocks"}
        )
        link.mend()
        fleet.admit(worker)
        link.close()
