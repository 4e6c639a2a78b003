"""Measures what proposed tokens add to a step's time, and chooses those that are worth it."""

import statistics
from collections import deque

_LEAST_GAIN = 1.03

_SAMPLES = 15
"""A cost is the median of this many, so that a busy machine's hiccups change nothing."""

_FREE_ROWS = 10
"""Until it is measured, reading the weights is taken to cost as much as this many rows."""

_STALE_STEPS = 32
"""A measurement is trusted for this long, and then gives way to that guess, to be made again."""

_LEAST_COST = 0.001


class Control:
    """Costs are in plain steps: those of the same sequences with nothing proposed.

    Each proposed token costs the same, and a step that has any costs one more. How much depends on
    the size of the batch, so each power of two has its own measurement.
    """

    def __init__(self) -> None:
        self.plain_s = 0.0  # about what a plain step takes now
        self._costs: dict[int, deque[float]] = {}
        self._sequences = 0
        self._plain_times_s: deque[float] = deque(maxlen=3)
        self._steps_since_plain = self._steps_since_measured = 0

    def measure(self, sequences: int, proposed: int, elapsed_s: float) -> None:
        """A step in which all sequences decoded."""
        if sequences != self._sequences or self._steps_since_plain > _STALE_STEPS:
            self._sequences = sequences
            self._plain_times_s.clear()
        self._steps_since_plain = self._steps_since_plain + 1 if proposed else 0
        self._steps_since_measured += 1
        if not proposed:
            self._plain_times_s.append(elapsed_s)
        if proposed and self._plain_times_s:
            added = elapsed_s / statistics.median(self._plain_times_s) - 1
            self._note(sequences, added / (proposed + 1))
        elif not proposed and self._steps_since_measured > _STALE_STEPS:
            self._note(sequences, _guessed_cost(sequences))
        self.plain_s = elapsed_s / self._step_cost(sequences, proposed)

    def token_cost(self, sequences: int) -> float:
        if costs := self._costs.get(sequences.bit_length()):
            return max(statistics.median(costs), _LEAST_COST)
        return _guessed_cost(sequences)

    def choose(self, sequences: int, chances: list[list[float]], most: int) -> list[int]:
        """How many tokens of each proposal give the most tokens a second, up to `most` in all."""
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
        per_depth = cost * len(chances) + (token_s / self.plain_s if self.plain_s else 0)
        expected, best_rate, best = float(sequences), _LEAST_GAIN * sequences, 0
        for depth, column in enumerate(zip(*chances, strict=True), start=1):
            expected += sum(column)
            if (rate := expected / (1 + cost + per_depth * depth)) > best_rate:
                best_rate, best = rate, depth
        return best

    def _step_cost(self, sequences: int, proposed: int) -> float:
        return 1 + self.token_cost(sequences) * (proposed + 1) if proposed else 1

    def _note(self, sequences: int, cost: float) -> None:
        guessed = deque([_guessed_cost(sequences)] * 3, _SAMPLES)
        self._costs.setdefault(sequences.bit_length(), guessed).append(cost)
        self._steps_since_measured = 0


def _guessed_cost(sequences: int) -> float:
    return 1 / (sequences + _FREE_ROWS)
