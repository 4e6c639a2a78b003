"""Which rows and heads each rank of a worker holds.

Nothing is ever cut along a dimension that is summed, so any number of ranks gives the bits of one.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

_ROW_STEP = 16
"""Large layers are cut at multiples of this, so that each part's rows start on a wide load."""


@dataclass(frozen=True)
class Split:
    """What each rank holds of `total` things, such as rows or heads, as one rank sees it."""

    total: int
    by_rank: tuple[tuple[range, ...], ...]
    rank: int

    @property
    def runs(self) -> tuple[range, ...]:
        return self.by_rank[self.rank]

    @cached_property
    def sizes(self) -> list[int]:
        return [sum(map(len, runs)) for runs in self.by_rank]

    @property
    def own(self) -> int:
        return self.sizes[self.rank]

    def times(self, width: int) -> Self:
        """Each thing becomes `width` of them, as a head does rows."""
        by_rank = (
            tuple(range(run.start * width, run.stop * width) for run in runs)
            for runs in self.by_rank
        )
        return replace(self, total=self.total * width, by_rank=tuple(by_rank))

    def then(self, other: "Split") -> Self:
        """Of these things followed by those."""
        by_rank = (
            (*runs, *(range(self.total + run.start, self.total + run.stop) for run in later))
            for runs, later in zip(self.by_rank, other.by_rank, strict=True)
        )
        return replace(self, total=self.total + other.total, by_rank=tuple(by_rank))


class Heads(NamedTuple):
    queries: Split
    keys: Split


@dataclass(frozen=True)
class Shard:
    """One rank's place among a worker's."""

    rank: int = 0
    size: int = 1

    def whole(self, total: int) -> Split:
        """Every rank holds all."""
        return self._split(total, [range(total)] * self.size)

    def rows(self, total: int) -> Split:
        """Equal runs, in the ranks' order. If there are fewer than ranks, every rank holds all."""
        if total < self.size:
            return self.whole(total)
        step = _ROW_STEP if total >= 8 * _ROW_STEP * self.size else 1
        runs = _deal(-(-total // step), self.size)
        return self._split(total, [range(r.start * step, min(r.stop * step, total)) for r in runs])

    def heads(self, heads: int, key_heads: int) -> Heads:
        """Neighbouring heads share a key head, and kernels need as many for each of a rank's.

        So a rank takes whole groups or, where ranks outnumber those, a part of one group and a copy
        of its key head.
        """
        group = heads // key_heads
        if self.size <= key_heads:
            keys = self._split(key_heads, _deal(key_heads, self.size))
            return Heads(keys.times(group), keys)
        shares = [
            (range(key * group + run.start, key * group + run.stop), range(key, key + 1))
            for key, ranks in enumerate(_deal(self.size, key_heads))
            for run in _deal(group, len(ranks))
        ]
        return Heads(
            self._split(heads, [queries for queries, _ in shares]),
            self._split(key_heads, [key for _, key in shares]),
        )

    def _split(self, total: int, runs: list[range]) -> Split:
        return Split(total, tuple((run,) for run in runs), self.rank)


def _deal(count: int, hands: int) -> list[range]:
    """The first get the fewest, since rank 0 has other work and may hold a vision tower."""
    ends = (count * hand // hands for hand in range(hands + 1))
    return list(itertools.starmap(range, itertools.pairwise(ends)))
