import pickle

import numpy as np

from epd.engine.step import NO_PENALTY, History
from epd.engine.step_builder import StepBuilder
from epd.errors import InvalidRequest
from tests.core.engine.bench import Bench

PENALISED = {"repetition_penalty": 1.1}


def stepper(bench):
    builder = StepBuilder(bench.scheduler.limits.max_num_seqs, bench.scheduler.end)

    async def step():
        built = await builder.build(scheduled := bench.schedule())
        bench.compute(scheduled)
        return built

    return step


async def test_a_step_is_plain_values_that_later_steps_leave_alone():
    bench = Bench(step_tokens=4)
    step = stepper(bench)
    bench.add([5, 6, 7, 8, 9], 9, media=True, sampling=PENALISED).embeddings[b"unit"] = "rows"
    first = await step()
    sent = pickle.dumps(first)
    for _ in range(6):
        await step()

    assert pickle.dumps(first) == sent
    assert b"epd.engine.sequence" not in sent
    (chunk,) = pickle.loads(sent).chunks
    assert (chunk.start, chunk.tokens, chunk.next_token) == (0, (5, 6, 7, 8), None)
    assert (chunk.block_table.tolist(), chunk.media[0][1]) == ([0, 1], ("rows",))


async def test_a_penalised_sequence_sends_its_history_once_and_then_one_token_a_step():
    bench = Bench()
    step = stepper(bench)
    sequence = bench.add([3, 4, 5], 9, generated=1, sampling=PENALISED)
    bench.add([6], 9)
    first, *later = [(await step()).chunks for _ in range(4)]
    assert first[0].next_token.history == History((3, 4), (5,))
    assert first[1].next_token.count_row == NO_PENALTY
    for position, (chunk, _) in enumerate(later, start=2):
        assert chunk.tokens == (sequence.tokens[position + 1],)
        assert chunk.next_token[1:] == (position, None, first[0].next_token.count_row, None)


async def test_count_rows_are_never_shared_and_are_used_again():
    bench = Bench(blocks=32, max_num_seqs=2)
    step = stepper(bench)
    sequences = [bench.add([n], 1 + n % 3, sampling=PENALISED) for n in range(7)]
    while chunks := (await step()).chunks:
        rows = [chunk.next_token.count_row for chunk in chunks]
        assert len(set(rows)) == len(rows)
        assert set(rows) <= {0, 1}
    assert all(sequence.samples for sequence in sequences)


class Grammar:
    def __init__(self, error=None):
        self._error = error

    def allowed(self, tokens, start):
        if self._error:
            raise self._error
        return np.array([len(tokens) - start], np.uint8)


async def test_a_grammar_gives_each_token_its_mask_and_one_that_breaks_fails_alone():
    bench = Bench()
    step = stepper(bench)
    sound, stuck, buggy = (bench.add([n], 5) for n in range(3))
    errors = (None, InvalidRequest("stuck"), KeyError("a secret"))
    sound.constraint, stuck.constraint, buggy.constraint = map(Grammar, errors)
    assert [(await step()).chunks[0].next_token.mask.tolist() for _ in range(2)] == [[0], [1]]
    assert (stuck.error, stuck.samples, len(stuck.block_table)) == (errors[1], [], 0)
    assert str(buggy.error) == "following the grammar failed with KeyError"
