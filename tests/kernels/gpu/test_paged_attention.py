import itertools
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epd_kernels.ops import PagedBatch
from tests.kernels.gpu.rig import (
    DEVICE,
    ON_CARD,
    ORACLE,
    Random,
    among_nans,
    around,
    assert_close,
    backend,
    each_dtype,
    examples,
    ints,
    neighbours,
    seeds,
    wide,
)

attention = pytest.importorskip("epd_kernels.triton.attention_plan")
PIECE, SPREAD_QUERIES = attention.PIECE.value, attention.SPREAD_QUERIES.value

# (heads, KV heads, head size, block size)
SHAPES = [(7, 1, 128, 16), (4, 2, 16, 32), (1, 1, 72, 64), (3, 1, 80, 128), (2, 1, 64, 16)]
if ON_CARD:
    SHAPES += [(28, 4, 128, 16), (32, 8, 128, 16), (71, 1, 32, 16)]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
UNUSED = 2**30  # a block that would fault if it were read
EMPTY = (0, 0, 0)


class Sequences:
    """Sequences with a query at every position, in shuffled pages of a pool that is else NaN."""

    def __init__(self, seed, dtype, shape, lengths, block_stride=None, window=None, spans=()):
        self.window, self.spans = window, spans
        heads, kv_heads, dim, self.block_size = shape
        random, self.kernels, self.scale = Random(seed, dtype), backend(dtype), dim**-0.5
        counts = [-(-length // self.block_size) for length in lengths]
        blocks = sum(counts) + 1
        block = torch.empty(2, kv_heads, self.block_size, dim)
        strides = (block_stride or 3 * block.numel(), *block.stride())
        self.pool = torch.empty_strided((blocks, *block.shape), strides, dtype=dtype, device=DEVICE)
        self.pool.fill_(torch.nan)
        self.tables = [t.tolist() for t in random.order(blocks)[1:].split(counts)]
        self.queries = [random.normal(length, heads, dim, scale=2.0) for length in lengths]
        for table, length in zip(self.tables, lengths, strict=True):
            at = torch.arange(length, device=DEVICE)
            kv = random.normal(length, 2, kv_heads, dim)
            self.pool[ints(table)[at // self.block_size], :, :, at % self.block_size] = kv

    def inputs(self, chunks, max_query_len=None, max_context_len=None):
        """A chunk is (sequence, first position, end), and `EMPTY` is one."""
        counts = [end - first for _, first, end in chunks]
        tables = [self.tables[s][: -(-end // self.block_size)] for s, _, end in chunks]
        width = max(map(len, tables)) + 1
        batch = PagedBatch(
            ints([0, *itertools.accumulate(counts)]),
            ints([end for _, _, end in chunks]),
            ints([table + [UNUSED] * (width - len(table)) for table in tables]),
            max_query_len or max(counts),
            max_context_len or max(end for _, _, end in chunks),
        )
        for table, (_, first, _) in zip(batch.block_tables, chunks, strict=True):
            if self.window:  # the blocks before it may have been freed
                table[: max(0, first + 1 - self.window) // self.block_size] = UNUSED
        q = torch.cat([self.queries[s][first:end] for s, first, end in chunks])
        ends = {at: span[-1] for span in self.spans for at in span}
        lasts = [ends.get(at, at) for _, first, end in chunks for at in range(first, end)]
        return among_nans(q, 8, 8), batch, ints(lasts) if ends else None

    def attend(self, *chunks, **bounds):
        q, batch, lasts = self.inputs(chunks, **bounds)
        return self.kernels.paged_attention(
            q, self.pool, batch, self.scale, window=self.window, last_visible=lasts
        )

    def check(self, *chunks):
        q, batch, lasts = self.inputs(chunks)
        on_host = (t.cpu() for t in (batch.query_starts, batch.context_lens, batch.block_tables))
        expected = ORACLE.paged_attention(
            wide(q),
            wide(self.pool),
            PagedBatch(*on_host, 0, 0),
            self.scale,
            window=self.window,
            last_visible=None if lasts is None else lasts.cpu(),
        )
        actual = self.attend(*chunks)
        assert_close(actual, expected, q.dtype)
        return actual


def ragged_batches():
    """(queries, context) pairs. The interpreter gets many queries or a long context, not both."""
    if ON_CARD:
        pairs = st.tuples(
            around(1, 16, 64, 128, 600), around(1, 16, 64, PIECE, 2 * PIECE, 9 * PIECE)
        )
        return st.lists(pairs, min_size=1, max_size=6)
    short = st.tuples(around(1, 16), around(1, 16, 32, 64, 128))
    return st.tuples(short, st.tuples(around(1), around(PIECE)), short).flatmap(st.permutations)


@each_dtype
@each_shape
@examples(3)
@given(seed=seeds, pairs=ragged_batches(), data=st.data())
def test_a_ragged_batch_matches_the_reference_and_its_rows_decoded_alone(
    dtype, shape, seed, pairs, data
):
    sequences = Sequences(seed, dtype, shape, [context for _, context in pairs])
    chunks = [(s, max(0, context - queries), context) for s, (queries, context) in enumerate(pairs)]
    together = sequences.check(*chunks)

    rows = [(s, at, at + 1) for s, first, end in chunks for at in range(first, end)]
    row = data.draw(st.integers(0, len(rows) - 1))
    assert torch.equal(sequences.attend(rows[row])[0], together[row])


@each_dtype
def test_contexts_on_each_side_of_every_page_step_and_piece(dtype):
    contexts = neighbours(1, 16, 32, 64, 128, PIECE, 2 * PIECE)
    sequences = Sequences(5, dtype, (7, 1, 128, 16), contexts)
    sequences.check(*((s, context - 1, context) for s, context in enumerate(contexts)))


@each_dtype
@pytest.mark.parametrize(
    ("group", "counts"),
    [(8, neighbours(2, 8)), (2, neighbours(16, 32, 64))],
    ids=["decode tile", "prefill tile"],
)
def test_chunks_on_each_side_of_a_full_tile(dtype, group, counts):
    sequences = Sequences(6, dtype, (group, 1, 64, 16), [3 + count for count in counts])
    sequences.check(*((s, 3, 3 + count) for s, count in enumerate(counts)))


@each_dtype
@pytest.mark.parametrize("boundary", [64, PIECE, 2 * PIECE])
def test_a_row_has_the_same_bits_in_any_chunk_and_in_decode(dtype, boundary):
    """The whole chunk is too long to be spread over programs, and its parts are not."""
    first, end = boundary - 40, boundary - 40 + SPREAD_QUERIES + 1
    sequences = Sequences(1, dtype, (28, 4, 128, 16) if ON_CARD else (1, 1, 80, 16), [end])
    whole = sequences.check((0, first, end))

    across = sequences.attend((0, boundary - 7, boundary + 11))
    assert torch.equal(across, whole[33:51])
    decoded = [boundary - 1, boundary, *(range(first, end) if ON_CARD else ())]
    rows = sequences.attend(*((0, at, at + 1) for at in decoded))
    assert torch.equal(rows, whole[[at - first for at in decoded]])


@each_dtype
def test_bounds_and_the_room_in_scratch_never_change_a_result(dtype, monkeypatch):
    sequences = Sequences(2, dtype, (2, 1, 32, 16), [PIECE + 9, 5, PIECE + 1])
    chunks = [(0, PIECE + 8, PIECE + 9), (1, 4, 5), (2, PIECE, PIECE + 1)]
    tight = sequences.check(*chunks)

    loose = sequences.attend(*chunks, max_query_len=4096, max_context_len=1 << 20)
    assert torch.equal(loose, tight)
    # Three slots: the first long sequence takes two, and the second must be walked.
    monkeypatch.setattr(attention, "SCRATCH_BYTES", 3 * 4 * 2 * (32 + 2))
    assert torch.equal(sequences.attend(*chunks), tight)


@pytest.mark.parametrize("window", [None, 40])
def test_empty_sequences_at_the_end_change_no_result(window):
    sequences = Sequences(2, torch.float16, (3, 1, 32, 16), [PIECE + 9, 20], window=window)
    chunks = [(0, PIECE + 6, PIECE + 9), (1, 2, 20)]
    tight = sequences.attend(*chunks)

    chunks += [EMPTY] * 30  # more sequences than tokens
    assert torch.equal(sequences.check(*chunks), tight)
    assert torch.equal(sequences.attend(*chunks, max_query_len=21, max_context_len=1 << 17), tight)


def planned(queries, contexts, window=0):
    """For four heads that share a KV head of 16 elements."""
    lengths = ints([0, *itertools.accumulate(queries)]), ints(contexts)
    batch = PagedBatch(*lengths, ints([[]]), max(queries), max(contexts))
    layer = attention.LayerShape(sum(queries), 4, 16, 1, 16, window, torch.float16)
    return attention.plan_attention(attention.Launcher.open(DEVICE), batch, layer)


def test_the_plan_spreads_long_sequences_until_scratch_is_full(monkeypatch):
    monkeypatch.setattr(attention, "SCRATCH_BYTES", 15 * 4 * 4 * (16 + 2))  # 15 slots
    # More sequences than the plan reads at once. Five have 3 pieces, and the last is empty.
    queries = [1] * 255 + [SPREAD_QUERIES + 1, 1, 2, 1, 1, 0]
    plan = planned(queries, [PIECE] * 254 + [PIECE + 1] + [3 * PIECE] * 5 + [0])
    assert plan.slots.tolist() == [-1] * 254 + [0, -1, 2, 5, 11, -1, -1]
    assert plan.job_starts[0] == plan.merge_starts[0] == 0
    assert plan.job_starts.diff().tolist() == [1] * 254 + [2, 3, 3, 3, 3, 1, 0]
    assert plan.merge_starts.diff().tolist() == [0] * 254 + [1, 0, 1, 2, 1, 0, 0]


def test_layers_of_one_shape_share_a_plan_and_the_next_pass_makes_its_own():
    sequences = Sequences(2, torch.float16, (2, 1, 32, 16), [PIECE + 9, 5])
    q, batch, _ = sequences.inputs([(0, PIECE + 8, PIECE + 9), (1, 3, 5)])
    layers = [(q, None), (-q, None), (q, 4), (q[:, :1], None), (-q, 4)]

    def forward(plans):
        attend = partial(sequences.kernels.paged_attention, plans=plans)
        return [attend(x, sequences.pool, batch, 0.2, window=window) for x, window in layers]

    for lengths in ([PIECE + 9, 5], [7, 4]):  # new contents at the same addresses
        batch.context_lens.copy_(ints(lengths))
        plans = {}
        assert all(map(torch.equal, forward(plans), forward(None)))
        assert len(plans) == 3


def test_finds_a_job_among_more_sequences_than_it_reads_at_once(monkeypatch):
    count = 300
    if not ON_CARD:
        count = 9
        monkeypatch.setattr(attention, "_SCAN", attention.tl.constexpr(4))
    sequences = Sequences(3, torch.float16, (2, 1, 64, 16), [3] * count)
    sequences.check(*((s, s % 3, 3) for s in range(count)))


def test_reaches_pages_more_than_two_billion_elements_into_the_pool():
    # Only three blocks are touched, so on a CPU the 4 GiB between them never become resident.
    shape, dtype = (2, 1, 64, 16), torch.float16
    far = Sequences(4, dtype, shape, [30], block_stride=2**30)
    assert far.pool.stride(0) * max(far.tables[0]) >= 2**31

    q, angles = far.queries[0][:1], torch.zeros(1, 32, device=DEVICE)
    slot = ints([16 * max(far.tables[0])])
    far.kernels.rope_write_kv(q, q[:, :1], q[:, 1:], angles.cos(), angles.sin(), far.pool, slot)
    assert torch.equal(far.pool[max(far.tables[0]), :, 0, 0], q[0])
    far.check((0, 27, 30))


@pytest.mark.parametrize(
    ("dim", "message"), [(1024, "up to 512 elements, not 1024"), (258, "258 into 4 equal parts")]
)
def test_refuses_heads_that_no_tile_has_room_for(dim, message):
    with pytest.raises(ValueError, match=message):
        Sequences(0, torch.float16, (1, 1, dim, 16), [1]).attend((0, 0, 1))


@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.float16, 256), (torch.float16, 512), (torch.float32, 320)], ids=str
)
def test_wide_heads_are_right_with_the_same_bits_walked_and_spread(dtype, dim, monkeypatch):
    # The window keeps the interpreter's work short, and still crosses from one piece to the next.
    sequences = Sequences(7, dtype, (4, 2, dim, 16), [PIECE + 2, 5], window=20)
    spread = sequences.check((0, PIECE + 1, PIECE + 2), (1, 3, 5))
    monkeypatch.setattr(attention, "SCRATCH_BYTES", 0)
    assert torch.equal(sequences.attend((0, PIECE - 14, PIECE + 2))[-1], spread[0])


@each_dtype
@pytest.mark.parametrize("window", [1, 100, PIECE + 25])
def test_a_window_gives_the_same_bits_in_any_chunk_and_reads_nothing_before_it(dtype, window):
    """Some rows of a tile see nothing in its first step, or in its first piece."""
    first = 2 * PIECE - 10 + window % PIECE
    end = first + SPREAD_QUERIES + 1
    sequences = Sequences(8, dtype, (1, 1, 32, 16), [end], window=window)
    whole = sequences.check((0, first, end))

    assert torch.equal(sequences.attend((0, first + 2, first + 20)), whole[2:20])
    rows = sequences.attend(*((0, first + at, first + at + 1) for at in (8, 9)))
    assert torch.equal(rows, whole[8:10])


@each_dtype
@pytest.mark.parametrize("window", [None, 40])
def test_a_span_that_attends_both_ways_has_the_same_bits_in_any_chunk(dtype, window):
    """The first span crosses a piece, and the second a tile of rows."""
    first, spans = PIECE - 12, [range(PIECE - 9, PIECE + 7), range(PIECE + 15, PIECE + 53)]
    end = first + SPREAD_QUERIES + 2
    sequences = Sequences(9, dtype, (2, 1, 16, 16), [end, 3], window=window, spans=spans)
    whole = sequences.check((1, 0, 3), (0, first, end))[3:]

    assert torch.equal(sequences.attend((0, PIECE - 9, PIECE + 7)), whole[3:19])
    assert torch.equal(sequences.attend((0, end - 1, end)), whole[-1:])


def test_the_plan_gives_no_job_to_the_pieces_before_a_window():
    plan = planned([1, 1, 2], [9 * PIECE, 9 * PIECE + 1, 9 * PIECE + 100], window=100)
    assert plan.job_starts.diff().tolist() == [1, 2, 2]
    assert plan.slots.tolist() == [-1, 0, 2]
