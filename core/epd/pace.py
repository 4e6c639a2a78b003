"""Measures how long a stage's steps take, so that a gateway can compare a worker with its peers."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from epd.v1 import worker_pb2

_RUN_S = 1.0
"""Steps are averaged over this much computing, since a throttled worker is slow only in bursts."""

_RUNS = 3
"""The quickest of these is reported: one hiccup changes nothing, and a recovery shows at once."""

_STALE_S = 20.0
"""A worker that is passed over takes no steps, so it has to be tried again after a while."""

_DOUBLING_CONTEXT = 4096
"""About where attention costs a small model as much as its weights do."""


def work_of(rows: int, attended: int) -> float:
    """Of a step, from its tokens or patches, and the sum of the numbers that they attend to."""
    return rows + attended / _DOUBLING_CONTEXT


@dataclass
class _Run:
    steps: int = 0
    elapsed_s: float = 0.0
    work: float = 0.0


class PaceMeter:
    def __init__(self, stage: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.stage = stage
        self._clock = clock
        self._runs: deque[_Run] = deque(maxlen=_RUNS)
        self._open = _Run()
        self._stale_at_s = 0.0

    def add(self, elapsed_s: float, work: float) -> None:
        run = self._open
        run.steps += 1
        run.elapsed_s += elapsed_s
        run.work += work
        if run.elapsed_s >= _RUN_S:
            self._runs.append(run)
            self._open = _Run()
            self._stale_at_s = self._clock() + _STALE_S + run.elapsed_s  # the next may take as long

    def report(self) -> worker_pb2.Pace | None:
        if not self._runs and not self._open.steps:
            return None
        run = min(self._runs or [self._open], key=lambda run: run.elapsed_s / run.work)
        sustained = len(self._runs) == _RUNS and self._clock() < self._stale_at_s
        return worker_pb2.Pace(
            step_s=run.elapsed_s / run.steps, step_work=run.work / run.steps, sustained=sustained
        )
