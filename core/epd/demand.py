"""Measures how much a worker has to do in each role, where 1 is all that one worker can do."""

import asyncio
import math
import random
from collections.abc import Callable, Mapping

from epd.roles import Roles

_SAMPLE_S = 0.1
_CATCH_UP_S = 2.0
"""A queue asks for as many more workers as would clear it in this time."""

_MOST = 3.0
"""A queue stays with its worker, so a long one is no reason to send all the others to its role."""

Gauge = Callable[[], Mapping[Roles, float]]


def demand_of_queue(backlog_s: float) -> float:
    """Of a stage that is computing now. A mean of such samples is its busy share, and more."""
    return 1 + backlog_s / _CATCH_UP_S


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
                for role, sample in gauge().items():
                    mean = self.means.get(role, 0.0)
                    self.means[role] = mean + weight * (min(sample, _MOST) - mean)
            # At even times it could fall into step with requests that come at even times.
            await asyncio.sleep(_SAMPLE_S * random.uniform(0.5, 1.5))
