"""Has the system back the next unused KV blocks with memory, so that no step waits for a page."""

import asyncio
import contextlib
from collections.abc import Callable

from epd.engine.scheduler import Scheduler

_IDLE_AFTER_S = 0.1


class Prefaulter:
    def __init__(self, scheduler: Scheduler, touch: Callable[[int], None], blocks: int) -> None:
        self._scheduler = scheduler
        self._touch = touch
        self._blocks = blocks
        self._first_untouched = 0

    async def run_until(self, wake: asyncio.Event) -> None:
        """Uses the time for which the engine is idle, and returns when `wake` is set."""
        pool = self._scheduler.cache.pool
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_AFTER_S):
                await wake.wait()
        while not wake.is_set() and not self._scheduler.admitted:
            block = max(self._first_untouched, pool.first_unused)
            if block >= min(pool.size, pool.first_unused + self._blocks):
                break
            self._touch(block)
            self._first_untouched = block + 1
            await asyncio.sleep(0)
        await wake.wait()
