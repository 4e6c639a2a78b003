import pytest

from epd.errors import Overloaded, Preempted
from tests.core.engine.bench import BLOCK, Bench


def choices(bench, count, request="many", tokens=(1,), max_tokens=20):
    return [bench.add(tokens, max_tokens, request=request) for _ in range(count)]


def test_a_request_alone_fills_the_batch():
    bench = Bench(blocks=99, max_num_seqs=16)
    many = choices(bench, 40)
    assert [sequence for sequence, _ in bench.step()] == many[:16]


def test_a_newcomer_takes_the_place_of_the_last_extra_at_the_next_step():
    bench = Bench(blocks=99, max_num_seqs=16)
    many = choices(bench, 40)
    bench.step()
    newcomer = bench.add([2], 20, request="other")
    assert [sequence for sequence, _ in bench.step()] == [*many[:15], newcomer]
    assert isinstance(many[15].error, Preempted)


def test_a_request_keeps_its_share_however_many_come():
    bench = Bench(blocks=99, max_num_seqs=16)
    many = choices(bench, 40)
    bench.step()
    others = [bench.add([2], 20, request=str(number)) for number in range(30)]
    assert [sequence for sequence, _ in bench.step()] == [*many[:2], *others[:14]]


def test_an_extra_moves_up_when_its_sibling_ends_so_that_the_request_ends_too():
    bench = Bench(blocks=99, max_num_seqs=2)
    many = choices(bench, 3, max_tokens=2)
    for number in range(6):
        bench.add([2], 20, request=str(number))
        bench.step()
    assert [sequence.output_len for sequence in many] == [2, 2, 2]


def test_a_picture_gets_its_place_once_it_is_encoded_and_not_before():
    bench = Bench(blocks=99)
    picture = bench.add([5, 0, 0, 5], 9, media=True, request="picture", arrival_ns=99)
    many = choices(bench, 9)
    assert [sequence for sequence, _ in bench.step(held_up=[picture])] == many[:4]
    assert [sequence for sequence, _ in bench.step()] == [*many[:3], picture]


def test_extras_give_up_only_as_many_blocks_as_a_newcomer_needs():
    bench = Bench(blocks=12, max_num_seqs=8, step_tokens=99, caching=False)
    many = choices(bench, 4, tokens=[1] * (2 * BLOCK - 1))
    running = bench.schedule()
    newcomer = bench.add([2] * 2 * BLOCK, 9, request="other")
    for _ in range(3):  # while the step in flight still holds the first one's blocks
        bench.scheduler.admit()
    bench.compute(running)
    assert newcomer.admitted
    assert [sequence.ended for sequence in many] == [False, False, False, True]


def test_extras_do_not_fill_the_queue_for_others():
    bench = Bench(blocks=99, max_num_seqs=1, queue=3)
    choices(bench, 4)
    with pytest.raises(Overloaded):
        choices(bench, 1)
    bench.add([2], 9, request="other")
