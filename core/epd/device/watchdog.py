"""Ends a worker whose step hangs."""

import asyncio
import faulthandler
import logging
import os
import time
from collections.abc import Sequence
from typing import Any

from epd.device.base import Device
from epd.device.executor import Executor

log = logging.getLogger(__name__)

_COMPUTING_CORES = 0.1


async def watch(executors: Sequence[Executor[Any, Any]], device: Device, timeout_s: float) -> None:
    """Print all stacks and exit if one step is stuck for `timeout_s`.

    On a CPU a step may rightly take minutes, so there it is stuck only while the process computes
    nothing. Seconds are counted and not read from a clock, which runs on through a suspension.
    """
    seen: list[int | None] = [None] * len(executors)
    ages_s = [0] * len(executors)
    cpu_s = 0.0
    while max(ages_s) < timeout_s:
        await asyncio.sleep(1)
        earlier_cpu_s, cpu_s = cpu_s, time.process_time()
        if device.tuning.computes_on_host and cpu_s - earlier_cpu_s > _COMPUTING_CORES:
            seen = [None] * len(executors)
        for index, executor in enumerate(executors):
            stuck = executor.running_step is not None and executor.running_step == seen[index]
            ages_s[index] = ages_s[index] + 1 if stuck else 0
            seen[index] = executor.running_step
    log.error("A step has made no progress for %g s (--watchdog-timeout-s)", timeout_s)
    faulthandler.dump_traceback()
    os._exit(1)  # a normal exit would wait for that step
