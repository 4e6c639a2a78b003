"""Speculation that does not depend on speed, for tests of what it must keep."""

import contextlib
import itertools
import math
import random
from unittest import mock

from epd.engine.speculation import proposing, speculator
from epd.engine.speculation.control import Control
from epd.engine.speculation.proposer import Guess
from tests.support.hooks import one_token_a_step


class Eager(Control):
    """Every proposed token is worth a row."""

    def choose(self, sequences, chances, most):
        counts = []
        for each in chances:
            counts.append(min(len(each), most - sum(counts)))
        return counts


@contextlib.contextmanager
def eagerly():
    """For the engines that are made and run meanwhile."""
    with (
        mock.patch.object(speculator, "Control", Eager),
        mock.patch.object(proposing, "_IDLE_SHARE", math.inf),
    ):
        yield


def always_speculate():
    """The same as a hook for a worker."""
    speculator.Control, proposing._IDLE_SHARE = Eager, math.inf


def speculate_in_spells():
    """A hook for a worker that should also run with two steps in flight, which proposals stop."""
    always_speculate()
    steps = itertools.count()
    one_token_a_step(when=lambda: next(steps) % 32 < 16)


class Adversary:
    """It knows the tokens that will come, and is right, wrong, partly right or silent at random."""

    name = "adversary"
    costly = False

    def __init__(self, future, seed=0):
        """`future` gives all the tokens after a sequence's."""
        self._future, self._random = future, random.Random(seed)
        self.held = set()

    async def propose(self, sequences, most):
        self.held.update(sequences)
        return [self._guess(sequence, most) for sequence in sequences]

    def release(self, sequence):
        self.held.discard(sequence)

    def _guess(self, sequence, most):
        draw = self._random
        if draw.random() < 0.25:
            return None
        tokens = [*self._future(sequence), *[1] * most][: draw.randint(1, most)]
        if draw.random() < 0.7:
            wrong = draw.randrange(len(tokens))
            tokens[wrong] = draw.choice([tokens[wrong] ^ 1] * 8 + [-1, 1 << 30])
        return Guess(tuple(tokens))
