"""Runs one role's steps on the device, in order, on a thread of their own."""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

from epd.device.base import Device
from epd.errors import RequestError
from epd.status import reportable

log = logging.getLogger(__name__)

_LONGEST_LAUNCH_S = 0.002


class Batch(Protocol):
    def halves(self) -> Sequence[Self]:
        """Its items as two batches, or nothing if it has only one."""


Step = TypeVar("Step", bound=Batch)
Output = TypeVar("Output")


@dataclass(frozen=True)
class StepResult(Generic[Output]):
    outputs: tuple[Output | RequestError, ...]  # one for each of the step's items
    elapsed_s: float


class Executor(Generic[Step, Output]):
    """An item that makes its step fail gets an error as its output, and the others go on.

    `start` does the first part of a step, which needs the GIL, and returns a call that does the
    rest. Neither need wait for the device: the outputs are iterated once it has caught up, and by
    then the next step may have been started. After a failure `probe` runs. If it raises too, the
    device is broken, and so does `collect`.
    """

    def __init__(
        self,
        name: str,
        device: Device,
        start: Callable[[Step], Callable[[], Iterable[Output]]],
        probe: Callable[[], object],
    ) -> None:
        self._device = device
        self._start = start
        self._probe = probe
        self._thread = ThreadPoolExecutor(1, name, initializer=device.bind_thread)
        self._waiter = ThreadPoolExecutor(1, f"{name}-wait")
        self._launched: deque[asyncio.Future[StepResult[Output]]] = deque()
        self._landed_s = 0.0
        self._collected = 0

    @property
    def running_step(self) -> int | None:
        """The number of the oldest step that has not been collected."""
        return self._collected if self._launched else None

    def launch(self, step: Step) -> None:
        """Queue `step` behind those that were launched before.

        An idle device gets a moment to start it. Both that and the sending of the last step's
        tokens need the GIL: in this order the sending overlaps the step, and does not delay it.
        """
        started = threading.Lock()  # which is lighter than an Event
        started.acquire()
        result: Future[StepResult[Output]] = Future()
        self._launched.append(asyncio.wrap_future(result))
        self._thread.submit(self._run, step, started.release, result)
        if len(self._launched) == 1:
            started.acquire(timeout=_LONGEST_LAUNCH_S)

    async def collect(self) -> StepResult[Output]:
        """The result of the oldest step, once all that it wrote has landed."""
        try:
            return await self._launched[0]
        finally:
            self._launched.popleft()
            self._collected += 1

    def _run(
        self, step: Step, on_started: Callable[[], None], result: "Future[StepResult[Output]]"
    ) -> None:
        if not result.set_running_or_notify_cancel():
            return
        began_s = time.perf_counter()
        with _failing(result):
            outputs = self._isolating_failures(step, on_started)
            if wait := self._device.fence():
                self._waiter.submit(self._land, wait, outputs, began_s, result)
            else:
                self._land(lambda: None, outputs, began_s, result)

    def _land(
        self,
        wait: Callable[[], None],
        outputs: Iterable[Output | RequestError],
        began_s: float,
        result: "Future[StepResult[Output]]",
    ) -> None:
        with _failing(result):
            wait()
            began_s, self._landed_s = max(began_s, self._landed_s), time.perf_counter()
            result.set_result(StepResult(tuple(outputs), self._landed_s - began_s))

    def _isolating_failures(
        self, step: Step, on_started: Callable[[], None] = lambda: None
    ) -> Iterable[Output | RequestError]:
        try:
            return self._compute(step, on_started)
        except Exception as error:
            self._device.synchronize()  # so that the memory of what it had launched is free again
            halves = step.halves()
            if not halves and isinstance(error, RequestError):
                return (error,)
            if not halves:
                log.exception("A request failed on the device")
                failure = reportable(error, "computing the request")
        # Outside the handler, whose traceback would keep the failed step's memory alive.
        if halves:
            return itertools.chain(*map(self._isolating_failures, halves))
        self._probe()
        return (failure,)

    def _compute(self, step: Step, on_started: Callable[[], None]) -> Iterable[Output]:
        finish = self._start(step)
        on_started()
        return finish()


@contextlib.contextmanager
def _failing(result: "Future[Any]") -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        result.set_exception(error)
