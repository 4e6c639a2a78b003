"""Finds the workers that are much slower than their peers, from the paces that they report."""

from collections.abc import Sequence

from epd.v1.worker_pb2 import Pace
from epd_gateway.dispatch.members import Member

_HEALTHY = 3.0
"""Up to this many times slower counts as equal, so that noise moves no request from its cache."""


def slowness(members: Sequence[Member], stage: str) -> dict[str, float]:
    """By address, how many times slower each is than the quickest. Exactly 1 for the healthy."""
    paces = {
        member.address: pace
        for member in members
        if (pace := member.worker.paces.get(stage)) and pace.step_s > 0 and pace.step_work > 0
    }
    factors = dict.fromkeys((member.address for member in members), 1.0)
    healthy_s = _HEALTHY * min((pace.step_s for pace in paces.values()), default=0)
    for address, pace in paces.items():
        if pace.sustained and pace.step_s > healthy_s:
            factor = pace.step_s / min(_at_most_s(peer, pace.step_work) for peer in paces.values())
            factors[address] = factor if factor > _HEALTHY else 1.0
    return factors


def _at_most_s(pace: Pace, work: float) -> float:
    """For a step of another size: a smaller takes no longer, and a larger at most in proportion.

    So a worker never looks slow just because its batches are larger or smaller than a peer's.
    """
    return pace.step_s * max(work / pace.step_work, 1.0)
