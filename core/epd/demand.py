"""Measures how much a worker has to do in each role, where 1 is all that one worker can do."""

import asyncio
import math
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

from epd.roles import Roles

GPU_WINDOW_S, HOST_WINDOW_S = 5.0, 30.0
"""The defaults of --role-window-s: long enough that one large request does not look like a load."""

_SAMPLE_S = 0.1
_CATCH_UP_WINDOWS = 0.4
"""A queue asks for as many more workers as would clear it in this time."""

_MOST = 3.0
"""A queue stays with its worker, so a long one is no reason to send all the others to its role."""


class Work(NamedTuple):
    """Of one role, at one moment."""

    share: float  # of the worker that it takes
    backlog_s: float = 0.0


Gauge = Callable[[], Mapping[Roles, Work]]


class DemandMeter:
    """Samples its gauges by the clock, so a step pays nothing for being measured."""

    def __init__(self, window_s: float) -> None:
        self.window_s = window_s
        self.gauges: list[Gauge] = []
        self.means: dict[Roles, float] = {}

    async def run(self) -> None:
        weight = -math.expm1(-_SAMPLE_S / self.window_s)
        while True:
            for gauge in self.gauges:
                for role, work in gauge().items():
                    sample = work.share + work.backlog_s / (_CATCH_UP_WINDOWS * self.window_s)
                    mean = self.means.get(role, 0.0)
                    self.means[role] = mean + weight * (min(sample, _MOST) - mean)
            # At even times it could fall into step with requests that come at even times.
            await asyncio.sleep(_SAMPLE_S * random.uniform(0.5, 1.5))
