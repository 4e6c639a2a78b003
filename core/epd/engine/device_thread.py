"""The thread that runs a role's steps, and the watchdog that ends a worker whose step hangs."""

import asyncio
import contextlib
import faulthandler
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from epd.engine.head_start import HeadStart
from epd.errors import RequestError

log = logging.getLogger(__name__)

_COMPUTING_CORES = 0.1

Item = TypeVar("Item")
Result = TypeVar("Result")


class DeviceThread(Generic[Item, Result]):
    """Runs `step` on batches. An item that makes it fail gets an error, and the others go on.

    After a failure `probe` runs. If it raises too, the device is broken, and so does `run`.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[list[Item]], list[Result]],
        probe: Callable[[], object],
        bind: Callable[[], None] | None = None,
        head_start: HeadStart | None = None,
    ) -> None:
        self._head_start = head_start or contextlib.nullcontext()
        self._executor = ThreadPoolExecutor(1, name, initializer=bind)
        self._step = step
        self._probe = probe
        self._steps = 0
        self.running_step: int | None = None

    async def run(self, batch: list[Item]) -> list[Result | RequestError]:
        self.running_step = self._steps = self._steps + 1
        try:
            loop = asyncio.get_running_loop()
            with self._head_start:
                results = loop.run_in_executor(self._executor, self._bisect, batch)
            return await results
        finally:
            self.running_step = None

    def _bisect(self, batch: list[Item]) -> list[Result | RequestError]:
        try:
            return list(self._step(batch))
        except Exception as error:
            if len(batch) == 1 and isinstance(error, RequestError):
                return [error]
            if len(batch) == 1:
                log.exception("A request failed on the device")
            kind = type(error).__name__
        # Outside the handler, whose traceback would keep the failed step's memory alive.
        if len(batch) > 1:
            return self._bisect(batch[: len(batch) // 2]) + self._bisect(batch[len(batch) // 2 :])
        self._probe()
        return [RequestError(f"computing the request failed with {kind}")]


async def watch(
    threads: Sequence[DeviceThread[Any, Any]], timeout_s: float, *, on_cpu: bool
) -> None:
    """Print all stacks and exit if one step, or the event loop, is stuck for `timeout_s`.

    The timer is a C thread, so it fires even while something holds the GIL. On a CPU a step may
    rightly take minutes, so there it is stuck only while the process computes nothing.
    """
    seen: list[int | None] = [None] * len(threads)
    ages_s = [0] * len(threads)
    cpu_s = 0.0
    try:
        while True:
            earlier_cpu_s, cpu_s = cpu_s, time.process_time()
            if on_cpu and cpu_s - earlier_cpu_s > _COMPUTING_CORES:
                seen = [None] * len(threads)
            for index, thread in enumerate(threads):
                stuck = thread.running_step is not None and thread.running_step == seen[index]
                ages_s[index] = ages_s[index] + 1 if stuck else 0
                seen[index] = thread.running_step
            faulthandler.dump_traceback_later(max(timeout_s - max(ages_s), 0.001), exit=True)
            await asyncio.sleep(1)
    finally:
        faulthandler.cancel_dump_traceback_later()
