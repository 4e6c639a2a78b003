"""Workers of several ranks, as real processes. tests/models/test_ranks.py has every family."""

import ipaddress
import signal

import pytest

from tests.support import families, quantised
from tests.support.client import eventually
from tests.support.ranks import ranks_of
from tests.support.requests import chat, letters, picture
from tests.support.stack import Served, all_gone

SAMPLED = {"max_tokens": 12, "n": 2, "seed": 5, "temperature": 0.9, "repetition_penalty": 1.2}
SIZES = {"encoder": 1, "prefill": 1, "decode": 2}
MODELS = {
    "dense": families.qwen2_5_vl,
    "hybrid": families.qwen3_5,
    "experts and sliding layers": families.gemma4_moe,
    "quantised": quantised.MAKERS["awq"],
}


@pytest.mark.parametrize("kind", MODELS)
def test_any_sizes_and_a_killed_rank_give_the_bits_of_one_device(
    kind, new_fleet, new_gate, background, tmp_path
):
    sees = kind != "quantised"
    body = chat(*[picture(1, 120, 90)] * sees, letters(0, 90), stream=True, **SAMPLED)
    fleet = new_fleet("epd" if sees else "pd", MODELS[kind](tmp_path), max_num_batched_tokens=48)
    gate = new_gate()
    prefill = fleet.start("ep" if sees else "p", tensor_parallel_size=2)
    decode = fleet.start("d", prepare=gate, tensor_parallel_size=3)
    expected = fleet.cold(body)
    fleet.services[0].kill()
    fleet.admit(prefill, decode)

    with fleet.counting("decode") as work:
        assert fleet.ask(body).bits == expected.bits
    assert work["pulled_blocks"] > 0

    gate.shut(after_steps=4)
    reply = background(fleet.ask, body)
    eventually(gate.is_holding)
    fleet.add("d")
    ranks = ranks_of(decode.pid)
    ranks[1].kill()
    assert reply.result().bits == expected.bits and reply.result().stats["recoveries"] > 0
    eventually(lambda: all_gone(ranks))
    assert "Exiting, since rank 1 " in decode.log()
    fleet.assert_drains()


def test_ranks_keep_the_bits_with_two_steps_in_flight_and_drain_together(new_fleet, cold):
    ways = {"async_scheduling": True, "enforce_eager": False, "max_num_batched_tokens": 32}
    fleet = new_fleet("epd", tensor_parallel_size=2, **ways)
    bodies = [chat(picture(n), letters(n, 9 * n), **SAMPLED) for n in range(4)]
    assert [r.bits for r in fleet.ask_together(bodies)] == [cold(body).bits for body in bodies]

    worker = fleet.one("epd")
    ranks = ranks_of(worker.pid)

    def terminate():
        for rank in ranks:  # as a terminal or a container's runtime does
            rank.terminate()

    assert fleet.follow(bodies[0], {2: terminate}).bits == cold(bodies[0]).bits
    eventually(lambda: not worker.is_alive() and all_gone(ranks))
    assert worker.exit_code == 0 and "ERROR" not in worker.log()


def test_serve_sizes_each_role_and_replaces_a_worker_whose_rank_freezes(tiny_vlm, cold):
    flags = ["--device", "cpu", "--grpc-port", 0, "--watchdog-timeout-s", 8]
    flags += ["--tensor-parallel-size", 2, "--prefill-tensor-parallel-size", 1]
    body = chat(picture(1), "Describe the image.", **SAMPLED)
    with Served(tiny_vlm, *flags) as stack:
        ranks = {worker["roles"][0]: ranks_of(worker["pid"]) for worker in stack.workers()}
        assert {role: len(each) for role, each in ranks.items()} == SIZES
        assert stack.ask(body).bits == cold(body).bits
        sockets = [each for rank in ranks["decode"] for each in rank.net_connections("inet")]
        hosts = {ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in sockets}
        assert hosts and all(host.is_loopback for host in hosts)
        assert ranks["decode"][1].cpu_percent(interval=1) < 30, "a rank that waits does not spin"

        ranks["decode"][1].send_signal(signal.SIGSTOP)
        eventually(lambda: all_gone(ranks["decode"]), "the worker ends", 120)
        assert "rank 1 has stood still for 8 s" in stack.log()
        eventually(stack.is_healthy, "another takes its place", 180)
        assert stack.ask(body).bits == cold(body).bits

        leader, follower = ranks_of(stack.workers("decode")[0]["pid"])
        follower.send_signal(signal.SIGSTOP)
        leader.kill()
        eventually(lambda: all_gone([follower]), "even a frozen rank ends with rank 0")
