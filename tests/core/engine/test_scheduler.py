"""The scheduler, the prefix cache and the pool, over a model whose KV is the prefix itself."""

import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.scheduler import Limits, Scheduler
from epd.engine.sequence import Sample, Sequence
from epd.errors import Preempted
from epd.plan import Plan, Sampling, Ticket, text_positions

BLOCK = 4
MAX_LEN = 32


class Bench:
    def __init__(self, blocks=8, step_tokens=16, step_sequences=4, caching=True):
        self.rows = [[None] * BLOCK for _ in range(blocks)]
        self.indexed = set()
        self.pool = BlockPool(blocks, on_forget=self.indexed.discard)
        cache = PrefixCache(self.pool, BLOCK, caching, self.copy, self.indexed.add)
        self.scheduler = Scheduler(cache, Limits(MAX_LEN, step_tokens, step_sequences, 1000))
        self._arrivals = itertools.count()

    def copy(self, source, target):
        self.rows[target] = list(self.rows[source])

    def add(self, tokens, max_tokens=None, **ticket):
        plan = Plan(b"", "", tuple(tokens), text_positions(len(tokens)))
        sampling = max_tokens and Sampling(max_tokens=max_tokens)
        sequence = Sequence(
            Ticket(arrival_ns=next(self._arrivals), **ticket), plan, BLOCK, sampling
        )
        self.scheduler.add(sequence)
        return sequence

    def schedule(self):
        for sequence in self.scheduler.admitted:
            self.scheduler.allow(sequence, MAX_LEN)
        return self.scheduler.schedule()

    def compute(self, chunks):
        for chunk in chunks:
            for index in range(chunk.start, chunk.end):
                block = chunk.sequence.blocks[index // BLOCK]
                self.rows[block][index % BLOCK] = tuple(chunk.sequence.tokens[: index + 1])
        samples = [Sample(sum(c.sequence.tokens) % 2) if c.samples else None for c in chunks]
        self.scheduler.commit(chunks, samples)

    def step(self):
        self.compute(chunks := self.schedule())
        return [(chunk.sequence, chunk.end - chunk.start) for chunk in chunks]

    def finish(self):
        while self.step():
            pass


class Anything(RuleBasedStateMachine):
    @initialize(blocks=st.integers(8, 20), step_tokens=st.integers(1, 20), caching=st.booleans())
    def start(self, blocks, step_tokens, caching):
        self.bench = Bench(blocks, step_tokens, caching=caching)
        self.sequences = []
        self.running = None

    @rule(
        zeros=st.integers(0, 20),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=8),
        max_tokens=st.none() | st.integers(1, 30),
        priority=st.integers(0, 1),
    )
    def add(self, zeros, tail, max_tokens, priority):
        self.sequences.append(self.bench.add([0] * zeros + tail, max_tokens, priority=priority))

    @precondition(lambda self: self.sequences)
    @rule(data=st.data())
    def cancel(self, data):
        self.bench.scheduler.end(data.draw(st.sampled_from(self.sequences)))

    @rule(halves=st.integers(1, 9))
    def run(self, halves):
        """It may stop between scheduling a step and committing it."""
        for _ in range(halves):
            if self.running is None:
                self.running = self.bench.schedule()
                limits = self.bench.scheduler.limits
                assert sum(chunk.end - chunk.start for chunk in self.running) <= limits.step_tokens
                assert len(self.running) <= limits.step_sequences
            else:
                self.bench.compute(self.running)
                self.running = None

    @invariant()
    def every_sequence_reads_its_own_kv(self):
        for sequence in self.bench.scheduler.admitted:
            for index in range(sequence.computed):
                row = self.bench.rows[sequence.blocks[index // BLOCK]][index % BLOCK]
                assert row == tuple(sequence.tokens[: index + 1])

    @invariant()
    def exactly_the_held_blocks_are_pinned(self):
        pool, held = self.bench.pool, Counter(b for s in self.sequences for b in s.blocks)
        assert {block for block in range(pool.size) if pool.is_pinned(block)} == set(held)
        assert pool.free == pool.size - len(held)
        for sequence in self.sequences:
            assert all(held[block] == 1 for block in sequence.blocks[sequence.computed // BLOCK :])

    @invariant()
    def the_index_names_only_what_is_held(self):
        assert all(self.bench.pool.find(key) is not None for key in self.bench.indexed)

    def teardown(self):
        if not hasattr(self, "bench"):
            return
        self.bench.compute(self.running or [])
        for sequence in self.sequences:
            if sequence.sampling is None:
                self.bench.scheduler.end(sequence)
        self.bench.finish()
        assert all(sequence.ended for sequence in self.sequences)
        assert self.bench.pool.free == self.bench.pool.size


TestAnything = Anything.TestCase
TestAnything.settings = settings(max_examples=150, stateful_step_count=40)


def test_streams_go_before_prompts_and_a_long_prompt_is_cut_into_chunks():
    bench = Bench(blocks=16, step_tokens=8)
    stream = bench.add([1], max_tokens=20)
    bench.step()
    prompt = bench.add(range(20), priority=-1)
    assert [bench.step() for _ in range(3)] == [[(stream, 1), (prompt, n)] for n in (7, 7, 5)]


def test_a_prefix_is_reused_to_the_token_and_its_block_is_not_touched():
    bench = Bench(blocks=16)
    first = bench.add(range(7), max_tokens=1)
    bench.finish()
    second = bench.add([*range(6), 99, 98], max_tokens=1)
    assert (first.computed, second.computed) == (7, 6)
    bench.finish()
    assert bench.add([*range(7), 5], max_tokens=1).computed == 7


def test_the_tail_of_the_least_recent_prompt_is_evicted_first():
    bench = Bench(blocks=8)
    for token in (1, 2, 3):
        sequence = bench.add([token] * 13)
        bench.finish()
        bench.scheduler.end(sequence)
    assert bench.add([1] * 13).computed == 8


def test_the_youngest_of_the_lowest_priority_is_preempted():
    bench = Bench(blocks=8)
    sequences = [bench.add([n], max_tokens=12, priority=p) for n, p in enumerate((1, 1, 0))]
    bench.finish()
    assert [type(sequence.error) for sequence in sequences] == [type(None), Preempted, type(None)]


def test_a_suspect_shares_no_step_until_its_first_token():
    bench = Bench(blocks=16, step_tokens=4)
    stream = bench.add([1], max_tokens=20)
    bench.step()
    suspect = bench.add(range(6), max_tokens=5, alone=True)
    steps = [bench.step() for _ in range(3)]
    assert steps == [[(suspect, 4)], [(suspect, 2)], [(stream, 1), (suspect, 1)]]
