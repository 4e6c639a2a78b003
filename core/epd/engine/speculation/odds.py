"""Learns how often each kind of proposed token is right."""

import itertools
import operator
from collections.abc import Sequence

from epd.engine.sequence import Proposal

ANY_GRADE = -1

_Kind = tuple[str, int, bool]  # the proposer, the grade, and whether it is a proposal's first

_PRIOR_TRIALS = 2
_WORKER_MEMORY, _SEQUENCE_MEMORY = 0.99, 0.95
"""How much of a count is left after the next trial."""


class Odds:
    """A worker's, or a sequence's, which starts from its `worker`'s and teaches it too."""

    def __init__(self, worker: "Odds | None" = None) -> None:
        self._worker = worker
        self._memory = _SEQUENCE_MEMORY if worker else _WORKER_MEMORY
        self._counts: dict[_Kind, tuple[float, float]] = {}  # hits and trials

    def chances(self, proposer: str, grade: int, tokens: int) -> list[float]:
        """For each of so many proposed tokens, that it is accepted."""
        first, later = self._rate((proposer, grade, True)), self._rate((proposer, grade, False))
        rates = itertools.chain([first], itertools.repeat(later))
        return list(itertools.accumulate(itertools.islice(rates, tokens), operator.mul))

    def judge(self, proposal: Proposal, came: Sequence[int]) -> None:
        """By the tokens that came. So a proposal teaches even if no step has scored it."""
        for number, (proposed, token) in enumerate(zip(proposal.tokens, came, strict=False)):
            for grade in (proposal.grade, ANY_GRADE):
                self._count((proposal.proposer, grade, number == 0), proposed == token)
            if proposed != token:
                break

    def _rate(self, kind: _Kind) -> float:
        prior = self._worker._rate(kind) if self._worker else 0.5
        hits, trials = self._counts.get(kind, (0.0, 0.0))
        return (hits + _PRIOR_TRIALS * prior) / (trials + _PRIOR_TRIALS)

    def _count(self, kind: _Kind, hit: bool) -> None:
        hits, trials = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = self._memory * hits + hit, self._memory * trials + 1
        if self._worker:
            self._worker._count(kind, hit)
