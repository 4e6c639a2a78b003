"""`epd serve`, run as a user runs it."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.client import Client, eventually
from tests.support.oracle import Oracle
from tests.support.requests import chat, image_part, picture
from tests.support.stack import Served, all_gone

BODY = chat(picture(1), "What is in this picture?")


def failure_of(*arguments):
    command = [sys.executable, "-m", "epd_cli", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


def test_it_serves_restarts_its_children_and_leaves_none_when_it_is_killed(tiny_vlm, cold):
    with Served(tiny_vlm, "--decodes", 2, "--device", "cpu") as stack:
        roles = sorted(role for worker in stack.workers() for role in worker["roles"])
        eventually(lambda: len(stack.workers()) == 4)
        assert set(roles) == {"encoder", "prefill", "decode"}
        pasted = re.search(r"^curl .*^EOF$", stack.log(), re.DOTALL | re.MULTILINE)[0]
        environment = {**os.environ, "no_proxy": "*"}
        answer = json.loads(subprocess.check_output(["sh", "-c", pasted], env=environment))
        assert answer["usage"]["completion_tokens"] > 0

        (prefill,) = stack.workers("prefill")
        (redis,) = (p for p in stack.descendants() if p.name() == "redis-server")
        folder = Path(redis.cwd())
        redis.kill()
        os.kill(prefill["pid"], signal.SIGKILL)
        assert stack.ask(BODY).bits == cold(BODY).bits
        (successor,) = stack.workers("prefill")
        assert successor["address"] == prefill["address"]
        assert "prefill was killed by SIGKILL; restarting it" in stack.log()
        eventually(lambda: stack.http.get("/cluster").json()["redis"] == "up")

        children = stack.descendants()
        os.kill(successor["pid"], signal.SIGSTOP)
        stack.process.kill()
        eventually(lambda: all_gone(children))
        assert not folder.exists()


def test_a_frozen_child_is_replaced_and_a_suspension_of_all_replaces_none(tiny_vlm, cold):
    flags = ["--topology", "epd", "--device", "cpu", "--api-server-count", 2]
    with Served(tiny_vlm, *flags, "--watchdog-timeout-s", 6) as stack:
        everyone = [psutil.Process(stack.process.pid), *stack.descendants()]
        for process in everyone:
            process.suspend()
        time.sleep(7)
        for process in everyone:
            process.resume()
        assert stack.ask(BODY).bits == cold(BODY).bits
        time.sleep(1)  # for whatever would fire on waking
        assert all(process.is_running() for process in everyone)

        (worker,) = stack.workers()
        (redis,) = (p for p in everyone if p.name() == "redis-server")
        gateway = next(
            p for p in everyone if "gateway" in p.cmdline() and "_EPD_GATEWAY_CHILD" in p.environ()
        )
        frozen = [psutil.Process(worker["pid"]), redis, gateway]
        for process in frozen:
            process.suspend()
        eventually(lambda: stack.log().count("was killed by SIGKILL; restarting it") == 3)
        assert all_gone(frozen)
        client = Client(stack.url)
        eventually(client.is_healthy, timeout_s=180)
        assert client.ask(BODY).bits == cold(BODY).bits


def test_two_copies_run_side_by_side_with_redis_and_without(tiny_vlm, cold, tmp_path):
    (tmp_path / "rm").symlink_to(shutil.which("rm"))
    settings = {"EPD_TOPOLOGY": "epd", "EPD_DEVICE": "cpu"}
    first = Served(tiny_vlm, env=settings)
    second = Served(env={**settings, "EPD_MODEL": str(tiny_vlm), "PATH": str(tmp_path)})
    try:
        for stack, redis, number in (
            (first, "up", signal.SIGTERM),
            (second, "none", signal.SIGINT),
        ):
            assert stack.wait().ask(BODY).bits == cold(BODY).bits
            cluster = stack.http.get("/cluster").json()
            assert (cluster["redis"], len(cluster["workers"])) == (redis, 1)
            assert stack.log().count("redis-server is not on PATH") == (redis == "none")
            second.wait()

            children = stack.descendants()
            stack.process.send_signal(number)
            assert stack.process.wait(60) == 0
            eventually(lambda c=children: all_gone(c))
            assert "Traceback" not in stack.log()
    finally:
        first.close()
        second.close()


def test_triton_kernels_serve_in_the_interpreter_and_agree_with_transformers(tiny_vlm):
    pytest.importorskip("triton")
    flags = ["--kernels", "triton", "--device", "cpu", "--no-enforce-eager", "--max-num-seqs", 2]
    with Served(tiny_vlm, *flags, "--max-model-len", 256, env={"TRITON_INTERPRET": "1"}) as stack:
        parts = [picture(1), "What is in this picture?"]
        body = chat(image_part(parts[0], "low"), parts[1], max_tokens=4)
        reply = stack.ask(body)
        Oracle(tiny_vlm).assert_agrees(reply, parts, split=False)
        assert stack.ask(body).bits == reply.bits
        assert [worker["kernels"] for worker in stack.workers()] == ["triton"] * 3


def test_a_start_that_cannot_work_says_why(tiny_vlm, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    assert re.search(
        "'mamba'.*Supported families:.*idefics3", failure_of("serve", tmp_path, "--port", 0)
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1:{port}" in failure_of("serve", tiny_vlm, "--port", port)
    flags = ["--port", 0, "--topology", "epd", "--kv-cache-memory-bytes", 1000]
    assert "raise --kv-cache-memory-bytes" in failure_of("serve", tiny_vlm, *flags)
