"""A model with sliding layers holds only their last blocks, and needs those for a hit."""

import pytest

from epd.errors import Miss
from tests.core.engine.bench import BLOCK, Bench


def new_bench(window_blocks=0):
    return Bench(blocks=256, step_tokens=8, max_len=1000, window=6, window_blocks=window_blocks)


def pinned(bench):
    pool = bench.scheduler.cache.tails
    return pool.size - pool.free


def test_a_long_sequence_runs_in_a_few_blocks():
    bench = new_bench()
    sequence = bench.add(range(300), max_tokens=200)
    most = 0
    while bench.step():
        most = max(most, pinned(bench))
    assert (sequence.output_len, sequence.error) == (200, None)
    assert most <= 6


@pytest.mark.parametrize(("window_blocks", "early_hit"), [(0, 0), (100, 40)])
def test_a_prefix_is_a_hit_only_while_the_window_before_its_end_is_cached(window_blocks, early_hit):
    bench = new_bench(window_blocks)
    first = bench.add(range(102), max_tokens=3)
    bench.finish()
    later = bench.add([*first.tokens, 7])
    assert later.computed == 104
    bench.scheduler.end(later)
    assert bench.add([*range(41), 999]).computed == early_hit


def test_short_prompts_leave_a_long_one_its_room_and_nobody_is_preempted():
    bench = Bench(blocks=256, step_tokens=8, max_num_seqs=32, max_len=1000, window=6)
    sequences = [bench.add(range(200), max_tokens=1)]
    sequences += [bench.add([n] * 3, max_tokens=1) for n in range(20)]
    bench.finish()
    assert [s.output_len for s in sequences] == [1] * 21
    assert bench.scheduler.preemptions == 0


def test_an_imported_window_does_not_pass_off_a_half_filled_block_as_whole():
    bench = new_bench(100)
    bench.add(range(6), max_tokens=1)
    bench.finish()
    sequence, cache = bench.add(range(60)), bench.scheduler.cache
    assert sequence.computed == 6
    with cache.importing(sequence, 30) as blocks:
        assert len(blocks) == len(cache.tail_keys(sequence, 30)) == 2
    assert sequence.computed == 30
    assert cache.tails.find(sequence.keys.at(2 * BLOCK)) is None


def test_an_import_that_misses_leaves_no_block_pinned():
    bench = new_bench()
    sequence = bench.add(range(60))
    before = pinned(bench)
    with pytest.raises(Miss), bench.scheduler.cache.importing(sequence, 30):
        raise Miss("gone")
    assert (sequence.computed, pinned(bench)) == (0, before)
