import asyncio
import threading
import time

import numpy as np
import pytest

from epd.engine.masks import Masks
from epd.engine.sequence import Proposal
from epd.engine.step_builder import StepBuilder
from epd.errors import InvalidRequest
from tests.core.engine.bench import BLOCK, Bench

LONG_STEP_S = 400.0  # after which a step waits for quick masks as long as a test may take


class Grammar:
    """Its mask says how much output there is."""

    def __init__(self, before=lambda: None):
        self._before = before

    def allowed(self, tokens, start):
        self._before()
        return np.array([len(tokens) - start], np.uint8)


def raising(error):
    def before():
        raise error

    return before


def working(seconds):
    def before():
        started_s = time.thread_time()
        while time.thread_time() - started_s < seconds:
            pass

    return before


class Rig:
    def __init__(self, timeout_s=60):
        self.bench, self.woken = Bench(blocks=32), asyncio.Event()
        self.masks = Masks(timeout_s, self.woken.set, self.bench.scheduler.end)
        self._builder = StepBuilder(4, BLOCK)

    async def add(self, grammar):
        sequence = self.bench.add([1], 20)
        sequence.constraint = grammar
        await self.masks.request([sequence])
        return sequence

    async def step(self, step_s=LONG_STEP_S):
        step = self._builder.build(scheduled := self.bench.schedule())
        self.bench.compute(scheduled)
        await self.masks.follow(scheduled, step_s)
        return step

    async def until(self, condition):
        while not condition():
            self.woken.clear()
            await self.woken.wait()


@pytest.fixture
def held():
    """A mask that waits for this is as slow as the test likes."""
    yield (event := threading.Event())
    event.set()


async def test_each_token_gets_its_mask_and_a_grammar_that_breaks_fails_alone():
    rig, error = Rig(), InvalidRequest("stuck")
    await rig.add(Grammar())
    stuck = await rig.add(Grammar(raising(error)))
    buggy = await rig.add(Grammar(raising(KeyError("a secret"))))
    assert [chunk.first_token.mask.tolist() for chunk in (await rig.step()).chunks] == [[0]]
    assert [mask.tolist() for mask in (await rig.step()).decodes.masks] == [[1]]
    assert (stuck.error, stuck.samples, len(stuck.block_table)) == (error, [], 0)
    assert str(buggy.error) == "following the grammar failed with KeyError"


async def test_a_sequence_sits_out_the_steps_for_which_its_mask_is_late(held):
    rig = Rig()
    late, free = await rig.add(Grammar()), rig.bench.add([2], 20)
    late.constraint = Grammar(held.wait)
    for _ in range(5):
        await rig.step(step_s=0)
    assert (late.output_len, free.output_len) == (1, 5)
    held.set()
    await rig.until(lambda: late.runnable)
    masks = (await rig.step()).decodes.masks
    assert (masks[0].tolist(), masks[1], late.output_len) == ([1], None, 2)


async def test_a_grammar_that_has_been_slow_holds_up_no_other_grammar(held):
    rig = Rig()
    slow, quick = await rig.add(Grammar(working(0.1))), await rig.add(Grammar())
    slow.constraint = Grammar(held.wait)
    for _ in range(5):
        await rig.step()
    assert (slow.output_len, quick.output_len) == (1, 5)


async def test_of_the_slow_grammars_the_least_slow_goes_first(held):
    rig, order = Rig(), []
    sequences = [rig.bench.add([1], 20) for _ in range(3)]
    busy = threading.Event()
    for sequence, masks_s in zip(sequences, (1, 9, 2), strict=True):
        sequence.masks_s = masks_s
        sequence.constraint = Grammar(lambda s=masks_s: (order.append(s), busy.set(), held.wait()))
        rig.masks.request([sequence])
        busy.wait()
    held.set()
    await rig.until(lambda: all(sequence.runnable for sequence in sequences))
    assert order == [1, 2, 9]


async def test_a_mask_has_a_limit_on_its_work_and_none_on_its_waiting():
    rig = Rig(timeout_s=0.05)
    costly = await rig.add(Grammar(working(0.06)))
    descheduled = await rig.add(Grammar(lambda: time.sleep(0.06)))
    assert "--mask-timeout-s" in str(costly.error)
    assert descheduled.runnable


def unlimited(*tokens):
    return lambda *_: (tokens, (None,) * len(tokens))


@pytest.mark.parametrize(
    ("before", "look_ahead", "expected"),
    [
        (working(0), unlimited(5), Proposal("ngram", (5,), masks=(None,), room=2)),
        (working(0), unlimited(5, 9), Proposal("grammar", (5, 9), masks=(None, None))),
        (working(0), lambda *_: 1 / 0, None),
        (working(0.1), unlimited(5), None),
    ],
    ids=["cut", "replaced", "failed", "slow"],
)
async def test_a_proposal_goes_through_the_grammar_and_never_fails_it(before, look_ahead, expected):
    rig, grammar = Rig(), Grammar(before)
    sequence, grammar.look_ahead = rig.bench.add([1], 20), look_ahead
    sequence.constraint, sequence.proposal = grammar, Proposal("ngram", (5, 6), room=2)
    await rig.masks.request([sequence])
    assert (sequence.proposal, sequence.error, sequence.runnable) == (expected, None, 1)


async def test_no_mask_is_made_for_a_client_that_left():
    rig, asked = Rig(), []
    sequence = rig.bench.add([1], 20)
    sequence.constraint = Grammar(lambda: asked.append(True))
    rig.bench.scheduler.end(sequence)
    await rig.masks.request([sequence])
    assert asked == []
