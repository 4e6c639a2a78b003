"""With --log-format json, whatever a server prints is JSON."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.client import eventually
from tests.support.requests import chat, picture
from tests.support.stack import Served, all_gone


def records(text):
    parsed = [json.loads(line) for line in text.splitlines()]
    assert all({"time", "level", "service", "message"} <= record.keys() for record in parsed)
    return parsed


def python(*arguments, **variables):
    command, env = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, env=env)


def test_a_stack_from_its_notices_to_a_death_and_its_end(tiny_vlm):
    flags = ["--log-format", "json", "--topology", "e/pd", "--grpc-port", "0"]
    flags += ["--trust-remote-code", "--api-key", "first-secret", "second-secret"]
    with Served(tiny_vlm, *flags, env={"EPD_TOPOLOGIE": "epd", "FORCE_COLOR": "1"}) as stack:
        stack.http.headers["Authorization"] = "Bearer second-secret"
        stack.ask(chat(picture(1), "What is this?"))
        [encoder] = [worker for worker in stack.workers() if worker["roles"] == ["encoder"]]
        children = stack.descendants()
        assert not any("secret" in " ".join(child.cmdline()) for child in children)
        os.kill(encoder["pid"], signal.SIGUSR1)  # C code prints its stacks
        eventually(lambda: "most recent call first" in stack.log())
        os.kill(encoder["pid"], signal.SIGKILL)
        eventually(lambda: "restarting it" in stack.log())
        stack.process.terminate()
        assert stack.process.wait() == 0
        eventually(lambda: all_gone(children))
        log = stack.log()

    said = {(record["service"], record["message"]) for record in records(log)}
    for service, words in [
        ("serve", "--trust-remote-code has no effect"),
        ("serve", "The nearest is EPD_TOPOLOGY"),
        ("serve", "gateway is up"),
        ("serve", "epd is ready at"),
        ("serve", "Stopping once"),
        ("gateway", "POST /v1/chat/completions"),
        ("encoder", "most recent call first"),
    ]:
        assert any(service == who and words in what for who, what in said), words
    assert "secret" not in log


@pytest.mark.parametrize(
    ("line", "variables", "code", "words"),
    [
        ("serve m --log_format=json --no-such-flag", {}, 2, "No such option"),
        ("serve m --port x", {"EPD_LOG_FORMAT": "json"}, 2, "--port"),
        ("serve m --config {config}", {}, 2, "No such option: --prot"),
        ("serve /no/model --port 0 --log-format json", {}, 1, "does not exist"),
        ("gateway m --log-format json", {}, 1, "--redis or --workers"),
    ],
)
def test_a_start_that_fails(line, variables, code, words, tmp_path):
    (config := tmp_path / "a.yaml").write_text("{log-format: json, prot: 1}")
    result = python("-m", "epd_cli", *line.format(config=config).split(), **variables)
    last = records(result.stdout + result.stderr)[-1]
    assert (result.returncode, last["level"]) == (code, "error")
    assert words in last["message"]


_NOISY = r"""
import logging, os, sys, threading, warnings
from epd_cli import process

with process.reporting("noisy", "error", "json"):
    process.announce("up")
    print("printed")
    os.write(2, b'{"time": torn \xff\n')
    warnings.warn("warned")
    logging.getLogger("uvicorn.error").error("two\nlines")
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    sys.stdout.flush()
    os.write(1, b"no line feed")
    %s
"""


@pytest.mark.parametrize("ending", ["raise KeyError('gone')", "os.abort()"])
def test_libraries_threads_and_a_crash(ending):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    result = python("-X", "faulthandler", "-c", no_core + _NOISY % ending)
    assert [record["message"] for record in records(result.stdout)] == ["up"]
    logged = records(result.stderr)
    text = " ".join(record["message"] for record in logged)
    for words in ("printed", r"torn \xff", "warned", "two\nlines", "no line feed"):
        assert words in text
    tracebacks = [record["exception"] for record in logged if "exception" in record]
    assert "ZeroDivisionError" in tracebacks[0]
    assert "Aborted" in text if "abort" in ending else "KeyError" in tracebacks[1]
