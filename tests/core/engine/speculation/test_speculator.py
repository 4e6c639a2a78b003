"""Speculation around the scheduler, on a model that says 0 after any even prompt."""

import pytest

from epd.engine.sequence import Verdict
from epd.engine.speculation.control import Control
from epd.engine.speculation.proposer import Guess
from tests.core.engine.bench import BLOCK, Bench
from tests.support.speculating import Eager, eagerly


@pytest.fixture(autouse=True)
def no_proposer_rests():
    with eagerly():
        yield


class Says:
    def __init__(self, *tokens, name="says", costly=False):
        self.tokens, self.name, self.costly, self.asked = tokens, name, costly, 0

    async def propose(self, sequences, most):
        self.asked += 1
        return [Guess(self.tokens[:most])] * len(sequences)

    def release(self, sequence):
        pass


class Untimed(Control):
    def measure(self, sequences, proposed, elapsed_s):
        super().measure(sequences, proposed, 1000 + 90 * proposed)


async def step(bench):
    """Returns each sequence's rows."""
    bench.compute(scheduled := bench.schedule())
    await bench.speculator.follow(scheduled)
    return list(scheduled.values())


async def test_tokens_are_kept_up_to_the_first_wrong_one_and_only_those_are_cached():
    bench = Bench().speculating(Eager(), Says(0, 0, 2, 0, 0, 0))
    sequence, published = bench.add([2, 2], 20), []
    bench.pool.listeners.append(lambda key, length: published.append(length))
    assert [await step(bench) for _ in range(2)] == [[2], [7]]
    assert (sequence.tokens, sequence.computed) == ([2, 2, 0, 0, 0, 0], 5)
    assert sequence.verdicts == {1: Verdict("says"), 2: Verdict("says"), 3: Verdict("says", 4)}
    assert (len(sequence.block_table), max(published)) == (2, BLOCK)
    counters = bench.counters
    assert (counters.proposals, counters.proposed_tokens, counters.accepted_tokens) == (1, 6, 2)


@pytest.mark.parametrize(
    ("guess", "max_tokens", "max_len", "rows"),
    [
        ((0,) * 9, 5, 32, 4),
        ((0,) * 9, 20, 6, 3),
        ((0, 0, 7, 0), 20, 32, 3),  # a stop token
        ((0, 10, 0), 20, 32, 2),  # which is outside the vocabulary
        ((-1, 0), 20, 32, 1),
    ],
)
async def test_no_row_is_spent_past_a_sequences_end(guess, max_tokens, max_len, rows):
    bench = Bench(max_len=max_len).speculating(Eager(), Says(*guess))
    bench.add([2, 2], max_tokens, sampling={"stop_token_ids": (7,)})
    assert [await step(bench) for _ in range(2)] == [[2], [rows]]


async def test_a_proposal_takes_only_spare_blocks_and_nobody_is_preempted_for_them():
    bench = Bench(blocks=5).speculating(Eager(), proposer := Says(*[2] * 15))
    first, extra = (bench.add([2 * n], 20, request="two choices") for n in (1, 2))
    await step(bench)
    scheduled = bench.schedule()
    assert (scheduled, bench.pool.free) == ({first: 15, extra: 1}, 0)
    newcomer = bench.add([6], 2)
    assert not newcomer.admitted
    bench.compute(scheduled)
    assert newcomer.admitted and extra.extra and not extra.ended
    assert (bench.scheduler.preemptions, proposer.asked) == (0, 1)


async def test_a_step_with_a_prompt_has_no_proposed_tokens():
    bench = Bench().speculating(Eager(), Says(0, 0))
    bench.add([2], 20)
    await step(bench)
    bench.add([4, 4, 4], 20)
    assert [await step(bench) for _ in range(2)] == [[1, 3], [3, 3]]


async def test_a_proposer_that_misses_costs_no_rows_until_it_is_right_again():
    bench = Bench(blocks=64, max_len=256).speculating(Untimed(), proposer := Says(2, 2, 2))
    bench.add([2], 250)
    rows = [await step(bench) for _ in range(30)]
    assert max(rows) > [1] and rows[10:] == [[1]] * 20
    proposer.tokens = (0, 0, 0)
    assert [await step(bench) for _ in range(20)][-1] == [4]


async def test_the_proposer_with_the_better_record_is_heard():
    bench = Bench(blocks=64, max_len=256).speculating(Untimed(), Says(2, 2), Says(0, 0, name="b"))
    sequence = bench.add([2], 250)
    for _ in range(10):
        await step(bench)
    assert list(sequence.verdicts.values())[-10:] == [Verdict("b")] * 10


async def test_a_costly_proposer_is_asked_only_where_the_cheap_ones_have_nothing():
    cheap, costly = Says(0, 0), Says(0, 0, 0, name="draft", costly=True)
    bench = Bench(blocks=64, max_len=256).speculating(Untimed(), cheap, costly)
    sequence = bench.add([2], 250)
    await step(bench)
    asked = costly.asked
    for _ in range(4):
        await step(bench)
    assert costly.asked == asked
    cheap.tokens = ()
    for _ in range(3):
        await step(bench)
    assert list(sequence.verdicts.values())[-1] == Verdict("draft")


async def test_a_costly_proposer_waits_for_the_step_in_flight():
    bench = Bench().speculating(Untimed(), costly := Says(0, 0, costly=True))
    bench.add([2], 20)
    first, second = bench.schedule(), bench.schedule()
    bench.compute(first)
    await bench.speculator.follow(first)
    assert (bench.schedule(), costly.asked) == ({}, 0)
    bench.compute(second)
    await bench.speculator.follow(second)
    assert (await step(bench))[0] > 1


async def test_a_proposer_that_fails_is_dropped_and_the_stream_goes_on(caplog):
    broken = Says()
    broken.tokens = None
    bench = Bench().speculating(Eager(), broken, Says(0))
    bench.add([2], 20)
    assert [await step(bench) for _ in range(3)] == [[1], [2], [2]]
    assert broken.asked == 1 and "The proposer says failed" in caplog.text
