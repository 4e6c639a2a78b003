import asyncio
import threading
import time

from epd.engine import head_start
from epd.engine.device_thread import DeviceThread


async def test_the_loop_runs_after_a_launch_and_before_the_step_ends(monkeypatch):
    monkeypatch.setattr(head_start, "_LONGEST_WAIT_S", 60)
    start, sent, order = head_start.HeadStart(), threading.Event(), []

    def step(batch):
        time.sleep(0.02)
        order.append("launched")
        start.end()
        assert sent.wait(60)
        return batch

    def send():
        order.append("sent")
        sent.set()

    thread = DeviceThread("test", step, lambda: None, None, start)
    for _ in range(2):
        sent.clear()
        asyncio.get_running_loop().call_soon(send)
        assert await thread.run([1]) == [1]
    assert order == ["launched", "sent"] * 2


async def test_a_step_that_never_launches_does_not_hold_the_loop():
    sent = threading.Event()
    thread = DeviceThread("test", lambda _: [sent.wait(60)], bool, None, head_start.HeadStart())
    asyncio.get_running_loop().call_soon(sent.set)
    assert await thread.run([1]) == [True]
