import pickle

from epd.engine.step_builder import StepBuilder
from tests.core.engine.bench import BLOCK, Bench

PENALISED = {"repetition_penalty": 1.1}


def builder_for(bench):
    return StepBuilder(bench.scheduler.limits.max_num_seqs, BLOCK)


def stepper(bench):
    builder = builder_for(bench)

    def step():
        built = builder.build(scheduled := bench.schedule())
        bench.compute(scheduled)
        return built

    return step


def test_a_step_is_plain_values_that_later_steps_leave_alone():
    bench = Bench(step_tokens=5)
    step = stepper(bench)
    bench.add([1], 9)
    step()
    bench.add([5, 6, 7, 8, 9], 9, media=True, sampling=PENALISED).embeddings[b"unit"] = "rows"
    first = step()
    sent = pickle.dumps(first)
    for _ in range(6):
        step()

    assert pickle.dumps(first) == sent
    assert b"epd.engine.sequence" not in sent
    (chunk,) = pickle.loads(sent).chunks
    assert (chunk.start, chunk.tokens, chunk.first_token) == (0, (5, 6, 7, 8), None)
    assert (chunk.block_table.tolist(), chunk.media[0][1]) == ([1, 2], ("rows",))


def test_a_sequence_sends_its_history_once_and_then_nothing_that_grows():
    def sizes(context):
        bench = Bench(blocks=300, step_tokens=1000, max_len=1100)
        step = stepper(bench)
        sequence = bench.add([3] * context, 9, generated=1, sampling=PENALISED)
        first = step().chunks[0].first_token
        assert (first.history, first.output_len) == (sequence.plan.tokens, 1)
        return [len(pickle.dumps(step())) for _ in range(4)]

    assert sizes(3) == sizes(999)


def test_a_decode_is_built_before_its_token_is_known():
    bench = Bench(states=8)
    builder, sequence = builder_for(bench), bench.add([3, 4, 5, 6], 9, generated=1)
    first, second = [builder.build(bench.schedule()) for _ in range(2)]
    (chunk,), decodes = first.chunks, second.decodes
    assert sequence.samples == []
    assert decodes.seats.tolist() == [chunk.first_token.seat]
    assert (decodes.indexes.tolist(), decodes.output_lens.tolist()) == ([4], [2])
    assert decodes.blocks.tolist() == [sequence.block_table[1]]
    assert dict(chunk.next_states)[4] == decodes.states[0] != decodes.next_states[0]


def test_seats_are_never_shared_and_are_used_again():
    bench = Bench(blocks=32, max_num_seqs=2)
    step = stepper(bench)
    sequences = [bench.add([n], 1 + n % 3) for n in range(7)]
    while built := step():
        seats = [*built.decodes.seats, *(chunk.first_token.seat for chunk in built.chunks)]
        assert len(set(seats)) == len(seats)
        assert set(seats) <= {0, 1}
    assert all(sequence.samples for sequence in sequences)


def test_the_halves_of_a_step_hold_its_items_in_order():
    bench = Bench(blocks=32, max_num_seqs=8)
    step = stepper(bench)
    for n in range(3):
        bench.add([n] * (n + 1), 9)
    step()
    bench.add([7, 7], 9), bench.add([8], 9)
    first, second = step().halves()
    assert (first.decodes.indexes.tolist(), first.chunks) == ([1, 2], ())
    assert second.decodes.indexes.tolist() == [3]
    assert [chunk.tokens for chunk in second.chunks] == [(7, 7), (8,)]
