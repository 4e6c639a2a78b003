"""Finds the workers that are much slower than their peers, from the paces that they report."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from epd_gateway.dispatch.members import Member

_HEALTHY = 3.0
"""Up to this many times slower counts as equal, so that noise moves no request from its cache."""


class _Pace(NamedTuple):
    address: str
    step_s: float
    step_work: float
    sustained: bool


def slowness(members: Sequence[Member], stage: str) -> dict[str, float]:
    """By address, how many times slower each is than the quickest. Exactly 1 for the healthy."""
    paces = tuple(
        _Pace(member.address, pace.step_s, pace.step_work, pace.sustained)
        for member in members
        if (pace := member.worker.paces.get(stage)) and pace.step_s > 0 and pace.step_work > 0
    )
    return dict.fromkeys((member.address for member in members), 1.0) | _slow(paces)


@functools.lru_cache(16)  # paces change with heartbeats, far less often than requests come
def _slow(paces: tuple[_Pace, ...]) -> dict[str, float]:
    factors = {
        pace.address: pace.step_s / min(_at_most_s(peer, pace.step_work) for peer in paces)
        for pace in paces
        if pace.sustained
    }
    return {address: factor for address, factor in factors.items() if factor > _HEALTHY}


def _at_most_s(pace: _Pace, work: float) -> float:
    """For a step of another size: a smaller takes no longer, and a larger at most in proportion.

    So a worker never looks slow just because its batches are larger or smaller than a peer's.
    """
    return pace.step_s * max(work / pace.step_work, 1.0)
