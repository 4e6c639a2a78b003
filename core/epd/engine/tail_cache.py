"""The prefix cache of a model in which some layers keep nothing for most tokens.

A recurrent layer has one state, and a sliding layer reads only its last blocks. To go on from a
prefix, a sequence needs its KV blocks and also its tail: what those layers hold at its end. Tails
are kept in a second pool, under the same keys.
"""

import itertools
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass

from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.sequence import Sequence
from epd.plan import Plan

INTERVAL_TOKENS = 2048
"""A long text may part from another anywhere, and counts as doing so this often."""

NEAR_TOKENS = 32
"""Spans that are nearer than this are a picture's slices or a video's frames."""


def likely_ends(plan: Plan) -> set[int]:
    """The lengths at which another prompt is likely to part from this one."""
    last = len(plan.tokens) - 1
    ends = {last, min(plan.history_len, last), *range(0, last, INTERVAL_TOKENS)}
    for span, following in itertools.zip_longest(plan.spans, plan.spans[1:]):
        if following is None or following.start - span.end >= NEAR_TOKENS:
            ends.add(span.end)
    return ends - {0}


@dataclass
class TailCache(PrefixCache, ABC):
    tails: BlockPool

    def receive(self, sequence: Sequence, length: int) -> None:
        sequence.pulled = length

    def forget_all(self) -> None:
        super().forget_all()
        self.tails.forget_all()

    @abstractmethod
    def tail_keys(self, sequence: Sequence, length: int) -> list[bytes]:
        """The keys of what `sequence` lacks of the tail at `length`."""

    @abstractmethod
    def importing(self, sequence: Sequence, length: int) -> AbstractContextManager[list[int]]:
        """Yields a block to fill for each of `tail_keys`, or raises `Miss` if there is no room.

        They are the caller's until exit, even if the sequence ends. If it does not, and nothing is
        raised, it goes on from `length`: its KV blocks must have come by then.
        """
