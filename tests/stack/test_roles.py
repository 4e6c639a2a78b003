"""Workers that choose their own roles lose no request, and change no bit."""

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from epd_cli.main import app
from tests.support.client import eventually
from tests.support.requests import chat, completion, letters, picture
from tests.support.stack import Served, reserve_port

QUICK = {"role_window_s": 0.25, "drain_timeout_s": 0.2, "max_num_seqs": 8}
"""Two streams leave room to spare in one decode worker, and ten do not."""


def sampled(*parts, **options):
    return chat(*parts, seed=7, temperature=0.9, presence_penalty=0.5, stream=True, **options)


def layout(fleet):
    return sorted("".join(role[0] for role in worker["accepting"]) for worker in fleet.workers())


def await_layout(fleet, kinds):
    eventually(lambda: layout(fleet) == sorted(kinds.split("/")), kinds, 60)


def accepting(fleet, role):
    return [fleet.service_of(w) for w in fleet.workers() if role in w["accepting"]]


@pytest.fixture
def gated(new_fleet, new_gate):
    """Four workers in the layout e/p/d/d, and the gate of each."""
    fleet = new_fleet("auto", hooks={"auto": (first := new_gate())}, **QUICK)
    gates = {fleet.one("auto"): first}
    assert layout(fleet) == ["epd"]
    for kinds in ("ep/d", "e/p/d", "e/p/d/d"):
        gate = new_gate()
        gates[fleet.add("auto", prepare=gate)] = gate
        await_layout(fleet, kinds)
    return fleet, gates


def test_workers_follow_the_load_and_refill_a_role_with_or_without_redis(gated, cold, background):
    fleet, gates = gated

    # Each decode worker is in the middle of a stream when pictures pile up.
    for decoder in accepting(fleet, "decode"):
        gates[decoder].shut(after_steps=5)
    streams = []
    for number in range(2):
        body = sampled(f"Story {number}", max_tokens=40)
        streams.append((body, background(fleet.ask, body)))
        eventually(lambda n=number: sum(gate.is_holding() for gate in gates.values()) > n)
    gates[accepting(fleet, "encoder")[0]].shut()
    pictures = [sampled(picture(seed), "What is it?") for seed in range(2)]
    replies = [background(fleet.ask, body) for body in pictures]
    await_layout(fleet, "e/e/p/d")
    eventually(lambda: "has left this role" in fleet.gateway.log())

    # Now answers pile up, while no worker can reach Redis. Decode is held throughout, since
    # between two loads a slow machine would move workers too.
    fleet.redis.kill()
    (decoder,) = accepting(fleet, "decode")
    answers = [sampled(letters(seed, 100), max_tokens=20) for seed in range(8)]
    replies += [background(fleet.ask, body) for body in answers]
    for worker in gates.keys() - {decoder}:
        gates[worker].open()
    await_layout(fleet, "e/p/d/d")
    gates[decoder].open()
    for body, reply in [*streams, *zip(pictures + answers, replies, strict=True)]:
        assert reply.result().bits == cold(body).bits
    assert sum(reply.result().stats["recoveries"] for _, reply in streams) > 0
    fleet.assert_drains()

    for seed, (role, left) in enumerate([("encoder", "e/p/d"), ("prefill", "ep/d")], start=10):
        accepting(fleet, role)[0].kill()
        body = sampled(picture(seed), letters(seed, 100))
        assert fleet.ask(body).bits == cold(body).bits
        await_layout(fleet, left)
    fleet.assert_drains()
    assert "may kill workers" not in fleet.gateway.log()


def test_what_a_worker_computed_in_one_role_is_pulled_from_it_in_the_next(new_fleet, cold):
    fleet = new_fleet("", link_bytes_per_second=1e15, **QUICK)
    port, _holder = reserve_port()
    fleet.add("auto", metrics_port=port)
    body = completion(letters(0, 200))
    assert fleet.ask(body).bits == cold(body).bits
    fleet.add("p"), fleet.add("d")
    await_layout(fleet, "e/p/d")
    fleet.await_index()
    with fleet.counting() as counted:
        reply = fleet.ask(body)
    assert reply.bits == cold(body).bits
    assert reply.cached > 150 and counted["served_blocks"] > 0

    text = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    samples = [sample for each in text_string_to_metric_families(text) for sample in each.samples]
    by_role = {(s.name, s.labels.get("for_role")): s.value for s in samples}
    roles = ("encoder", "prefill", "decode")
    assert [by_role["epd:role_accepting", role] for role in roles] == [1, 0, 0]
    assert by_role["epd:role_moves_total", "encoder"] >= 1
    assert by_role["epd:role_moves_total", "decode"] == 0


def test_serve_starts_them_without_redis_and_status_shows_each_move(tiny_llama, tmp_path):
    arguments = (tiny_llama, "--workers-auto", 2, "--device", "cpu")
    with Served(*arguments, env={"PATH": str(tmp_path)}) as served:
        await_layout(served, "p/d")
        workers = served.workers()
        status = CliRunner().invoke(app, ["status", "--url", served.url]).stdout
        for worker in workers:
            assert f"{worker['id']}  prefill+decode to {worker['moves'][-1]['to'][0]}" in status
        assert len(served.ask(completion(letters(0, 100))).tokens) == 8
