import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epd_kernels.ops import BLOCK_SIZES, PagedBatch
from tests.kernels.cpu.cases import (
    REFERENCE,
    assert_close,
    examples,
    ints,
    kernels,
    normal,
    same_bits,
    variants,
)

DIMS = [2, 8, 16, 64, 72, 80, 128, 256]
LENGTHS = st.integers(1, 70) | st.sampled_from([127, 128, 129, 255, 256, 257, 511, 512, 513, 800])


class Cache:
    """Sequences written to shuffled pages of a pool that is otherwise NaN."""

    def __init__(self, backend, lengths, group=3, kv_heads=2, dim=64, block_size=16, pairs=None):
        self.backend, self.scale = backend, dim**-0.5
        counts = [-(-length // block_size) for length in lengths]
        free = random.Random(0).sample(range(sum(counts) + 2), sum(counts))
        self.pool = torch.full((len(free) + 2, 2, 2, kv_heads, block_size, dim), torch.nan)[:, 1]
        self.tables = torch.full((len(lengths), max(counts) + 1), -1, dtype=torch.int32)
        self.queries = []
        for index, (length, count) in enumerate(zip(lengths, counts, strict=True)):
            self.tables[index, :count] = ints([free.pop() for _ in range(count)])
            positions = torch.arange(length, dtype=torch.int32)
            slots = self.tables[index, positions // block_size] * block_size
            slots += positions % block_size
            fused = normal(index, length, (group + 2) * kv_heads, dim)
            q, k, v = fused.split([group * kv_heads, kv_heads, kv_heads], dim=1)
            angles = normal(9, length, dim // 2 if pairs is None else pairs)
            rotation = angles.cos(), angles.sin()
            self.queries.append(backend.rope_write_kv(q, k, v, *rotation, self.pool, slots))

    def attend(self, *spans, **mask):
        """Each span is (sequence, first position, end)."""
        starts = [0, *itertools.accumulate(end - first for _, first, end in spans)]
        tables = self.tables[[sequence for sequence, _, _ in spans]]
        batch = PagedBatch(ints(starts), ints([end for *_, end in spans]), tables, 9999, 9999)
        q = torch.cat([self.queries[sequence][first:end] for sequence, first, end in spans])
        return self.backend.paged_attention(q, self.pool, batch, self.scale, **mask)


@examples(40)
@given(
    sequences=st.lists(st.tuples(LENGTHS, st.just(1) | st.integers(1, 20)), min_size=1, max_size=3),
    group=st.sampled_from([1, 2, 3, 7, 17]),
    kv_heads=st.integers(1, 2),
    dim=st.sampled_from(DIMS),
    block_size=st.sampled_from(BLOCK_SIZES),
)
def test_a_ragged_batch_is_right_and_keeps_its_bits(sequences, group, kv_heads, dim, block_size):
    shape = [length for length, _ in sequences], group, kv_heads, dim
    spans = [(i, max(0, length - queries), length) for i, (length, queries) in enumerate(sequences)]
    cache, oracle = Cache(kernels(), *shape, block_size), Cache(REFERENCE, *shape, block_size)
    out = cache.attend(*spans)
    assert_close(cache.queries, oracle.queries)
    assert_close(out, oracle.attend(*spans))
    assert same_bits(torch.cat([cache.attend(span) for span in spans]), out)
    assert same_bits(cache.attend(*spans, (0, 0, 0), (0, 0, 0)), out)  # with empty sequences
    for backend in variants():
        assert same_bits(Cache(backend, *shape, block_size=16).attend(*spans), out)


@pytest.mark.parametrize("dim", [*DIMS, 512])
def test_prefill_in_any_chunks_gives_the_bits_of_decode(dim):
    length = 530
    cache = Cache(kernels(), [length], dim=dim)
    whole = cache.attend((0, 0, length))
    assert_close(whole, Cache(REFERENCE, [length], dim=dim).attend((0, 0, length)))
    for chunk in (1, 3, 50, 257):
        spans = [(0, first, min(length, first + chunk)) for first in range(0, length, chunk)]
        assert same_bits(cache.attend(*spans), whole)


@examples(25)
@given(
    length=LENGTHS,
    queries=st.just(1) | st.integers(1, 60),
    window=st.none() | st.integers(1, 40) | st.sampled_from([255, 256, 257, 512]),
    both_ways=st.sampled_from([1, 1, 5, 37]),
    group=st.sampled_from([1, 3, 8]),
    dim=st.sampled_from([8, 72, 512]),
)
def test_a_row_sees_its_own_positions_whatever_its_neighbours_see(
    length, queries, window, both_ways, group, dim
):
    def attend(cache, *spans):
        positions = torch.cat([torch.arange(first, end) for _, first, end in spans])
        last = (positions // both_ways * both_ways + both_ways - 1).clamp(max=length - 1)
        return cache.attend(*spans, window=window, last_visible=last.int())

    shape = {"lengths": [length], "group": group, "kv_heads": 1, "dim": dim, "pairs": dim // 8}
    first = max(0, length - queries)
    cache = Cache(kernels(), **shape, block_size=32)
    out = attend(cache, (0, first, length))
    assert_close(out, attend(Cache(REFERENCE, **shape), (0, first, length)))
    cuts = [first, *(cut for cut in range(first + 1, length) if cut % both_ways == 0), length]
    assert same_bits(attend(cache, *((0, a, b) for a, b in itertools.pairwise(cuts))), out)
    for backend in variants():
        assert same_bits(attend(Cache(backend, **shape), (0, first, length)), out)


def test_a_span_that_sees_both_ways_may_cross_pieces_and_windows():
    last = torch.arange(600, dtype=torch.int32)
    last[200:530] = 529
    mask = {"window": 100, "last_visible": last}
    out = Cache(kernels(), [600]).attend((0, 0, 600), **mask)
    assert_close(out, Cache(REFERENCE, [600]).attend((0, 0, 600), **mask))


def test_a_mask_that_hides_nothing_more_changes_no_bit():
    cache, span = Cache(kernels(), [300]), (0, 0, 300)
    masked = cache.attend(span, window=300, last_visible=torch.arange(300, dtype=torch.int32))
    assert same_bits(masked, cache.attend(span))


@pytest.mark.parametrize("first", [560, 599])
def test_what_lies_before_the_window_may_be_freed_or_nan(first):
    cache, span = Cache(kernels(), [600]), (0, first, 600)
    before = cache.attend(span, window=100)
    hidden = first - 100
    bad, one = torch.full((1, 2, 64), torch.nan), torch.ones(1, 32)
    slot = cache.tables[0, hidden // 16, None] * 16 + hidden % 16
    kernels().rope_write_kv(bad, bad, bad, one, one, cache.pool, slot)
    cache.tables[0, : hidden // 16] = 2**31 - 1
    assert same_bits(cache.attend(span, window=100), before)
    # A row keeps its bits even where its neighbour does see the NaN.
    wider = cache.attend((0, first - 1, 600), window=100)
    assert wider[0].isnan().all()
    assert same_bits(wider[1:], before)


def test_a_replay_follows_its_window_and_last_visible_positions():
    cache = Cache(kernels(), [300])
    q, lengths, last = cache.queries[0][:2], ints([2]), ints([0, 1])
    batch = PagedBatch(ints([0, 2]), lengths, cache.tables, 2, 300)

    def attend():
        return kernels().paged_attention(q, cache.pool, batch, 0.1, window=20, last_visible=last)

    recording = kernels().record(attend)
    for length in (30, 260, 300):
        lengths[:], last[:] = length, length - 1
        assert same_bits(recording.launch()(), attend())


def test_a_long_context_keeps_its_bits_when_spread_over_threads():
    span = (0, 7999, 8000)
    out = Cache(kernels(), [8000]).attend(span)
    assert_close(out, Cache(REFERENCE, [8000]).attend(span))
    for backend in variants():
        assert same_bits(Cache(backend, [8000]).attend(span), out)


def test_a_later_token_cannot_reach_an_earlier_one_even_as_nan():
    cache = Cache(kernels(), [40], group=1)
    before = cache.attend((0, 0, 40))
    bad, one = torch.full((1, 2, 64), torch.nan), torch.ones(1, 32)
    kernels().rope_write_kv(bad, bad, bad, one, one, cache.pool, cache.tables[0, 1:2] * 16 + 5)
    after = cache.attend((0, 0, 40))
    assert same_bits(after[:21], before[:21])
    assert after[21:].isnan().all()


def test_scores_far_apart_do_not_overflow():
    cache, oracle = Cache(kernels(), [600]), Cache(REFERENCE, [600])
    cache.scale = oracle.scale = 1e6
    assert_close(cache.attend((0, 590, 600)), oracle.attend((0, 590, 600)))


@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("lengths", [[1, 15, 0, 16, 17, 47, 49], [257, 5]])
def test_varlen_is_right_and_a_segment_keeps_its_bits(dim, lengths):
    starts = [0, *itertools.accumulate(lengths)]
    qkv = normal(0, starts[-1], 3, 2, dim)

    def attend(backend, rows, starts):
        return backend.varlen_attention(*rows.unbind(1), ints(starts), max(lengths), dim**-0.5)

    out = attend(kernels(), qkv, starts)
    assert_close(out, attend(REFERENCE, qkv, starts))
    for first, end in itertools.pairwise(starts):
        assert same_bits(attend(kernels(), qkv[first:end], [0, end - first]), out[first:end])
    for backend in variants():
        assert same_bits(attend(backend, qkv, starts), out)
