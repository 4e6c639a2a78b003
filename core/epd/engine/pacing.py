"""Slows streams to a reading pace while a picture needs the same cores, and gives it the rest."""

import asyncio
import time
from collections.abc import Callable, Iterable

from epd.device.base import Device
from epd.engine.scheduler import Scheduler
from epd.engine.step import Output, Step
from epd.telemetry.counters import Counters, microseconds_since

_LOOK_AGAIN_S = 0.005

Start = Callable[[Step], Callable[[], Iterable[Output]]]


class Pacer:
    def __init__(
        self, scheduler: Scheduler, device: Device, steps_per_s: float, counters: Counters
    ) -> None:
        """With no `steps_per_s`, streams never rest."""
        self._scheduler = scheduler
        self._device = device
        self._interval_s = 1 / steps_per_s if steps_per_s else 0.0
        self._counters = counters
        self._due_s = 0.0

    async def rest(self) -> None:
        """Call it after a step. It returns when the next is due, or has no reason left to wait."""
        while (left_s := self._due_s - time.perf_counter()) > 0 and self._gives_way():
            began_s = time.perf_counter()
            await asyncio.sleep(min(left_s, _LOOK_AGAIN_S))
            self._counters.paced_us += microseconds_since(began_s)
        self._due_s = time.perf_counter() + self._interval_s

    def _gives_way(self) -> bool:
        """Nobody's first token is put off, nor a stream that is catching up after a failover."""
        if not self._device.shares_cores_with_picture():
            return False
        ready = [s for s in self._scheduler.admitted if s.runnable > 0]
        return bool(ready) and all(s.samples for s in ready)


def announcing_pictures(start: Start, device: Device) -> Start:
    """A step that prefills a picture's tokens has streams make way, as its encoding did."""

    def announced(step: Step) -> Callable[[], Iterable[Output]]:
        finish = start(step)
        if not any(chunk.media for chunk in step.chunks):
            return finish

        def finish_picture() -> Iterable[Output]:
            with device.computing_picture():
                return finish()

        return finish_picture

    return announced
