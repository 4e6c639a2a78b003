"""Where a model with recurrent layers keeps snapshots, and so which prefixes are hits."""

from unittest.mock import Mock

import pytest

from epd.engine import tail_cache
from tests.core.engine.bench import Bench


@pytest.fixture
def bench():
    return Bench(blocks=256, step_tokens=1000, max_len=1000, states=16)


def hit(bench, tokens, **options):
    """The tokens that were cached when it came. It is then answered with three."""
    sequence = bench.add(tokens, max_tokens=3, **options)
    cached = sequence.computed
    bench.finish()
    return cached


def test_a_prompt_and_its_answer_are_reused_to_the_token(bench):
    first = bench.add(range(10), max_tokens=5)
    bench.finish()
    assert hit(bench, range(10)) == 9
    assert hit(bench, [*first.tokens, 7, 7]) == 14
    assert hit(bench, [*range(8), 99, 99]) == 0  # its blocks are there, but no state


def test_the_next_turn_goes_on_from_before_the_generation_prompt(bench):
    hit(bench, range(20), history_len=15)
    assert hit(bench, [*range(17), 99, 99, 99]) == 15


def test_the_slices_of_a_picture_share_a_snapshot_and_a_later_picture_has_its_own(bench):
    spans = [(1, 3), (5, 3), (50, 3)]
    hit(bench, range(60), media=spans)
    assert hit(bench, [*range(54), 99, 99], media=spans) == 53
    assert hit(bench, [*range(9), 99, 99], media=spans[:2]) == 8
    assert hit(bench, [*range(5), 99, 99], media=spans[:1]) == 0


def test_a_shared_system_prompt_is_a_hit_from_its_third_use(bench):
    assert [hit(bench, [*range(42), n, n, n]) for n in (97, 98, 99)] == [0, 0, 40]


def test_a_long_prompt_and_a_long_answer_have_snapshots_at_intervals(bench, monkeypatch):
    monkeypatch.setattr(tail_cache, "INTERVAL_TOKENS", 10)
    first = bench.add(range(25), max_tokens=12)
    bench.finish()
    assert hit(bench, [*range(23), 99, 99]) == 20
    assert hit(bench, [*first.tokens[:33], 99, 99]) == 30


def test_decoding_evicts_no_snapshot():
    bench = Bench(blocks=64, max_len=100, states=5)
    hit(bench, range(10))
    bench.add([5], max_tokens=50)
    bench.finish()
    assert hit(bench, range(10)) == 9


def test_a_sequence_waits_until_there_are_two_slots_for_it():
    bench = Bench(blocks=64, states=5)
    sequences = [bench.add([n, n], max_tokens=2 + n) for n in range(3)]
    assert [s.admitted for s in sequences] == [True, True, False]
    bench.finish()
    assert [s.output_len for s in sequences] == [2, 3, 4]


def test_a_waiting_prompt_whose_prefix_has_no_snapshot_is_not_looked_up_at_every_step(monkeypatch):
    bench = Bench(blocks=120, step_tokens=1000, max_len=450, states=16)
    bench.add(range(400), max_tokens=20)
    bench.step()
    waiting = bench.add([*range(390), 999], max_tokens=1)
    monkeypatch.setattr(bench.pool, "find", find := Mock(wraps=bench.pool.find))
    bench.step()
    assert not waiting.admitted and find.call_count < 5
    bench.finish()
    assert waiting.output_len == 1


def test_a_slot_that_is_being_imported_outlives_its_sequence():
    bench = Bench(blocks=64, states=2)
    pulling = bench.add(range(9))
    with bench.scheduler.cache.importing(pulling, 8):
        bench.scheduler.end(pulling)
        newcomer = bench.add([1, 2], max_tokens=3)
        assert not newcomer.admitted
    bench.finish()
    assert (pulling.computed, newcomer.admitted) == (0, True)
