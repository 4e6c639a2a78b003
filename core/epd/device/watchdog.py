"""Ends a worker whose step hangs."""

import asyncio
import faulthandler
import time
from collections.abc import Sequence
from typing import Any

from epd.device.base import Device
from epd.device.executor import Executor

_COMPUTING_CORES = 0.1


async def watch(executors: Sequence[Executor[Any, Any]], device: Device, timeout_s: float) -> None:
    """Print all stacks and exit if one step, or the event loop, is stuck for `timeout_s`.

    The timer is a C thread, so it fires even while something holds the GIL. On a CPU a step may
    rightly take minutes, so there it is stuck only while the process computes nothing.
    """
    seen: list[int | None] = [None] * len(executors)
    ages_s = [0] * len(executors)
    cpu_s = 0.0
    try:
        while True:
            earlier_cpu_s, cpu_s = cpu_s, time.process_time()
            if device.tuning.computes_on_host and cpu_s - earlier_cpu_s > _COMPUTING_CORES:
                seen = [None] * len(executors)
            for index, executor in enumerate(executors):
                stuck = executor.running_step is not None and executor.running_step == seen[index]
                ages_s[index] = ages_s[index] + 1 if stuck else 0
                seen[index] = executor.running_step
            faulthandler.dump_traceback_later(max(timeout_s - max(ages_s), 0.001), exit=True)
            await asyncio.sleep(1)
    finally:
        faulthandler.cancel_dump_traceback_later()
