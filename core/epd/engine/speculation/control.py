"""Measures what proposed tokens add to a step's time, and chooses those that are worth it."""

import math
import statistics
from collections import deque
from typing import NamedTuple

_LEAST_GAIN = 1.05

_SAMPLES = 9
"""A cost is the median of this many, so that a busy machine's hiccups change nothing."""

_FREE_ROWS = 10
"""Until it is measured, reading the weights is taken to cost as much as this many rows."""

_STALE_STEPS = 32
"""A plain step's time is trusted for this long."""

_HOPE = 0.9
"""What is left of a cost after as many steps without a proposal, so that it is measured again."""

_LEAST_COST = 0.001


class _Cost(NamedTuple):
    """Of a proposed token."""

    samples: list[float]
    median: float
    step: float  # at which it last changed


class Control:
    """Costs are in plain steps: those of the same sequences with nothing proposed.

    Each proposed token costs the same, and a step that has any costs one more. How much depends on
    the size of the batch, so each power of two has its own measurement.
    """

    def __init__(self) -> None:
        self._costs: dict[int, _Cost] = {}
        self._steps = 0
        self._plain_times_s: deque[float] = deque(maxlen=3)
        self._plain_sequences = self._plain_at = 0  # of the latest of those

    def measure(self, sequences: int, proposed: int, elapsed_s: float) -> None:
        """A step in which all sequences decoded."""
        self._steps += 1
        if not proposed:
            if not self._knows_plain(sequences):
                self._plain_times_s.clear()
            self._plain_times_s.append(elapsed_s)
            self._plain_sequences, self._plain_at = sequences, self._steps
            if self._age(sequences) > _STALE_STEPS:
                self._grow_hopeful(sequences)
        elif self._knows_plain(sequences):
            added = elapsed_s / statistics.median(self._plain_times_s) - 1
            self._update(sequences, [*self._cost(sequences).samples, added / (proposed + 1)])

    def token_cost(self, sequences: int) -> float:
        return self._cost(sequences).median

    def choose(self, sequences: int, chances: list[list[float]], most: int) -> list[int]:
        """How many tokens of each proposal give the most tokens a second, up to `most` in all."""
        if self._age(sequences) > _STALE_STEPS and not self._knows_plain(sequences):
            most = 0  # so that there is a plain step to compare with
        cost = self.token_cost(sequences)
        ranked = [(p, n) for n, each in enumerate(chances) for p in each if p > cost * sequences]
        ranked.sort(reverse=True)
        expected, best_rate, best = float(sequences), _LEAST_GAIN * sequences, 0
        for count, (chance, _) in enumerate(ranked[:most], start=1):
            expected += chance
            if (rate := expected / (1 + cost * (count + 1))) > best_rate:
                best_rate, best = rate, count
        counts = [0] * len(chances)
        for _, number in ranked[:best]:
            counts[number] += 1
        return counts

    def depth(self, sequences: int, chances: list[list[float]], token_s: float) -> int:
        """How many tokens to ask of a proposer that takes `token_s` to add one to each proposal."""
        cost = self.token_cost(sequences)
        plain_s = statistics.median(self._plain_times_s or [math.inf])
        per_depth = cost * len(chances) + token_s / plain_s
        expected, best_rate, best = float(sequences), _LEAST_GAIN * sequences, 0
        for depth, column in enumerate(zip(*chances, strict=True), start=1):
            expected += sum(column)
            if (rate := expected / (1 + cost + per_depth * depth)) > best_rate:
                best_rate, best = rate, depth
        return best

    def _knows_plain(self, sequences: int) -> bool:
        return sequences == self._plain_sequences and self._steps - self._plain_at <= _STALE_STEPS

    def _age(self, sequences: int) -> float:
        """In steps, since the costs for such a batch last changed."""
        return self._steps - self._cost(sequences).step

    def _grow_hopeful(self, sequences: int) -> None:
        """By small steps, so that it is next tried where being wrong loses least."""
        samples, floor = self._cost(sequences).samples, _guessed_cost(sequences) / 2
        self._update(sequences, [min(each, max(_HOPE * each, floor)) for each in samples])

    def _cost(self, sequences: int) -> _Cost:
        if known := self._costs.get(sequences.bit_length()):
            return known
        return _Cost([guess := _guessed_cost(sequences)] * 2, guess, -math.inf)

    def _update(self, sequences: int, samples: list[float]) -> None:
        samples = samples[-_SAMPLES:]
        median = max(statistics.median(samples), _LEAST_COST)
        self._costs[sequences.bit_length()] = _Cost(samples, median, self._steps)


def _guessed_cost(sequences: int) -> float:
    return 1 / (sequences + _FREE_ROWS)
