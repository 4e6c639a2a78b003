"""The watchdog and the supervisor, on real processes that do nothing else."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from epd_cli.process import LISTENING
from epd_cli.supervisor import Child, process_group
from tests.support.client import eventually
from tests.support.stack import all_gone

TIMEOUT_S = 2

SERVICE = f"""
import asyncio, ctypes, sys, threading
from epd_cli import process

def deadlock():
    threading.Event().wait()

def spin():
    while True:
        pass

def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)

def idle():
    pass

async def main():
    stop = process.listening("nowhere", {TIMEOUT_S})
    globals()[sys.argv[1]]()
    await stop.wait()

asyncio.run(main())
"""


@pytest.fixture
def start():
    """Starts a service in a process group of its own, which it shares with its watchdog."""
    with contextlib.ExitStack() as stack:

        def start(behaviour):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            command = [sys.executable, "-c", SERVICE, behaviour]
            service = stack.enter_context(subprocess.Popen(command, process_group=0, **pipes))
            stack.callback(service.kill)
            assert service.stdout.readline().startswith(LISTENING)
            return service

        yield start


def test_a_service_that_is_wedged_or_frozen_is_killed_and_says_where(start):
    wedged = {name: start(name) for name in ("deadlock", "spin", "hold_the_gil")}
    (frozen := start("idle")).send_signal(signal.SIGSTOP)
    for name, service in (*wedged.items(), (None, frozen)):
        _, errors = service.communicate(timeout=60)
        assert service.returncode == -signal.SIGKILL
        assert "--watchdog-timeout-s" in errors
        assert name is None or f"in {name}" in errors


def test_a_service_outlives_a_suspension_and_its_watchdog_does_not_outlive_it(start):
    service = start("idle")
    watchdog = psutil.Process(service.pid).children()
    time.sleep(1)
    os.killpg(service.pid, signal.SIGSTOP)
    time.sleep(TIMEOUT_S + 1)
    os.killpg(service.pid, signal.SIGCONT)
    time.sleep(1)
    assert not all_gone(watchdog)
    os.killpg(service.pid, signal.SIGINT)
    assert (service.communicate(timeout=60)[1], service.returncode) == ("", 0)
    eventually(lambda: all_gone(watchdog))


async def test_a_child_is_replaced_if_it_freezes_while_loading_and_not_if_it_is_slow():
    loading, throttled, frozen = children = [
        Child(name, ["sleep", "600"], os.environ, "never") for name in "abc"
    ]
    with process_group() as group:
        tasks = [asyncio.create_task(child.keep_running(group.id, TIMEOUT_S)) for child in children]
        async with asyncio.timeout(60):
            while not all(child.pid for child in children):
                await asyncio.sleep(0.01)
            pids = [child.pid for child in children]
            for _ in range(2):
                os.kill(stopped := frozen.pid, signal.SIGSTOP)
                while frozen.pid == stopped:
                    run_for_a_moment(psutil.Process(throttled.pid))
                    await asyncio.sleep(0.1)
        assert [loading.pid, throttled.pid] == pids[:2]
        assert not any(task.done() for task in tasks)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def run_for_a_moment(process):
    """The supervisor shares this thread, so it only ever finds the process stopped."""
    process.resume()
    eventually(lambda: process.status() == psutil.STATUS_SLEEPING)
    process.suspend()
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
