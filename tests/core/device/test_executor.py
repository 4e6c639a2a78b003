import asyncio
import threading
import time
from dataclasses import dataclass

import pytest

from epd.device import executor as module
from epd.device.executor import Executor
from epd.errors import InvalidRequest


@dataclass(frozen=True)
class Numbers:
    items: tuple

    def halves(self):
        middle = len(self.items) // 2
        return [Numbers(self.items[:middle]), Numbers(self.items[middle:])] if middle else []


async def outputs_of(executor, *items):
    executor.launch(Numbers(items))
    return (await executor.collect()).outputs


async def test_the_loop_runs_after_a_steps_start_and_before_its_end(cpu, monkeypatch):
    monkeypatch.setattr(module, "_LONGEST_LAUNCH_S", 60)
    sent, order = threading.Event(), []

    def start(step):
        time.sleep(0.02)
        order.append("started")
        return lambda: [sent.wait(60)]

    def send():
        order.append("sent")
        sent.set()

    executor = Executor("test", cpu, start, bool)
    for _ in range(2):
        sent.clear()
        asyncio.get_running_loop().call_soon(send)
        assert await outputs_of(executor, 1) == (True,)
    assert order == ["started", "sent"] * 2


async def test_a_step_that_is_slow_to_start_does_not_hold_the_loop(cpu):
    sent = threading.Event()
    executor = Executor("test", cpu, lambda _: [sent.wait(60)].copy, bool)
    asyncio.get_running_loop().call_soon(sent.set)
    assert await outputs_of(executor, 1) == (True,)


async def test_a_second_step_is_launched_while_the_first_runs(cpu):
    proceed = threading.Event()
    executor = Executor("test", cpu, lambda step: lambda: proceed.wait(60) and step.items, bool)
    executor.launch(Numbers((1,)))
    executor.launch(Numbers((2, 3)))
    assert executor.running_step == 0
    proceed.set()
    assert [(await executor.collect()).outputs for _ in range(2)] == [(1,), (2, 3)]
    assert executor.running_step is None


async def test_a_step_is_started_while_the_last_has_not_landed_and_is_read_after(cpu, monkeypatch):
    landed, both_started, order = threading.Event(), threading.Event(), []
    monkeypatch.setattr(cpu, "fence", lambda: lambda: landed.wait(60))

    def start(step):
        order.append(f"start {step.items[0]}")
        if len(order) == 2:
            both_started.set()
        return lambda: (order.append(f"read {item}") or landed.is_set() for item in step.items)

    executor = Executor("test", cpu, start, bool)
    executor.launch(Numbers((1,)))
    executor.launch(Numbers((2,)))
    assert both_started.wait(60)
    landed.set()
    assert [(await executor.collect()).outputs for _ in range(2)] == [(True,), (True,)]
    assert order == ["start 1", "start 2", "read 1", "read 2"]


async def test_a_device_that_fails_after_the_launch_is_broken(cpu, monkeypatch):
    monkeypatch.setattr(cpu, "fence", lambda: {}.popitem)
    with pytest.raises(KeyError):
        await outputs_of(Executor("test", cpu, reciprocals, bool), 1)


def reciprocals(step):
    if -1 in step.items:
        raise InvalidRequest("negative")
    return lambda: [1 / item for item in step.items]


async def test_an_item_that_fails_its_step_fails_alone(cpu):
    probes = []
    executor = Executor("test", cpu, reciprocals, lambda: probes.append(1))
    one, zero, two, negative, four = await outputs_of(executor, 1, 0, 2, -1, 4)
    assert (one, two, four) == (1, 0.5, 0.25)
    assert str(zero) == "computing the request failed with ZeroDivisionError"
    assert (type(negative), len(probes)) == (InvalidRequest, 1)


async def test_a_device_that_fails_its_probe_too_is_broken(cpu):
    with pytest.raises(KeyError):
        await outputs_of(Executor("test", cpu, reciprocals, {}.popitem), 0)
