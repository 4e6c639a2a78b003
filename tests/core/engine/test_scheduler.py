"""The scheduler, the prefix cache and the pool, over a model whose KV is the prefix itself."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from epd.engine.sequence import Proposal
from epd.engine.step import NO_BLOCK, NO_STATE
from epd.errors import Overloaded, Preempted
from tests.core.engine.bench import BLOCK, Bench
from tests.support.speculating import Eager


class Anything(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(8, 20),
        step_tokens=st.integers(1, 20),
        caching=st.booleans(),
        tail=st.just({})
        | st.fixed_dictionaries({"states": st.integers(2, 12)})
        | st.fixed_dictionaries({"window": st.integers(2, 9), "window_blocks": st.integers(0, 9)}),
    )
    def start(self, blocks, step_tokens, caching, tail):
        self.bench = Bench(blocks, step_tokens, caching=caching, **tail).speculating(Eager())
        self.sequences = []
        self.running = []

    @rule(
        zeros=st.integers(0, 20),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=8),
        max_tokens=st.none() | st.integers(1, 30),
        priority=st.integers(0, 1),
        resumes=st.booleans(),
        stops=st.booleans(),
        request=st.sampled_from(["", "a", "b"]),
    )
    def add(self, zeros, tail, max_tokens, priority, resumes, stops, request):
        generated = int(resumes and zeros > 0 and (max_tokens or 0) > 1)
        tokens = [0] * zeros + tail
        options = {"priority": priority, "history_len": zeros, "request": request}
        options["sampling"] = {"stop_token_ids": (1,) * stops}
        self.sequences.append(self.bench.add(tokens, max_tokens, generated, **options))

    @precondition(lambda self: self.sequences)
    @rule(data=st.data())
    def cancel(self, data):
        self.bench.scheduler.end(data.draw(st.sampled_from(self.sequences)))

    @rule(
        halves=st.integers(1, 9),
        in_flight=st.integers(1, 2),
        guess=st.just([]) | st.lists(st.sampled_from([0, 0, 0, 2]), max_size=9),
    )
    def run(self, halves, in_flight, guess):
        """It may stop between scheduling a step and committing it. Only a 0 is a right guess."""
        limits = self.bench.scheduler.limits
        for _ in range(halves):
            if len(self.running) < in_flight and (scheduled := self.bench.schedule()):
                assert sum(scheduled.values()) <= limits.max_num_batched_tokens
                assert len(scheduled) <= limits.max_num_seqs
                self.running.append(scheduled)
            elif self.running:
                self.bench.compute(stepped := self.running.pop(0))
                for sequence in stepped:
                    if guess and sequence.samples:
                        sequence.proposal = Proposal("test", tuple(guess))

    @invariant()
    def every_sequence_reads_its_own_kv(self):
        for sequence in self.bench.scheduler.admitted:
            for index in range(sequence.computed):
                row = self.bench.rows[sequence.block_table[index // BLOCK]][index % BLOCK]
                assert row == tuple(sequence.tokens[: index + 1])

    @invariant()
    def every_sequence_has_its_own_state_and_no_other_is_pinned(self):
        if not self.bench.states:
            return
        held = {slot for s in self.sequences for slot in (s.state, *s.next_states.values())}
        pool = self.bench.scheduler.cache.tails
        assert {slot for slot in range(pool.size) if pool.is_pinned(slot)} == held - {NO_STATE}
        for sequence in self.bench.scheduler.admitted:
            state = () if sequence.state == NO_STATE else self.bench.states[sequence.state]
            assert state == tuple(sequence.tokens[: sequence.computed])

    @invariant()
    def every_sequence_has_its_own_window_and_no_other_block_is_pinned(self):
        if not (window := self.bench.window):
            return
        held = {block for s in self.sequences for block in s.window_table} - {NO_BLOCK}
        pool = self.bench.scheduler.cache.tails
        assert {block for block in range(pool.size) if pool.is_pinned(block)} == held
        for sequence in self.bench.scheduler.admitted:
            first, table = max(sequence.computed - window + 1, 0), sequence.window_table
            assert set(table[: first // BLOCK]) <= {NO_BLOCK}
            for index in range(first, sequence.computed):
                row = self.bench.window_rows[table[index // BLOCK]][index % BLOCK]
                assert row == tuple(sequence.tokens[: index + 1])

    @invariant()
    def exactly_the_held_blocks_are_pinned(self):
        pool, held = self.bench.pool, Counter(b for s in self.sequences for b in s.block_table)
        assert {block for block in range(pool.size) if pool.is_pinned(block)} == set(held)
        assert pool.free == pool.size - len(held)
        for sequence in self.sequences:
            assert all(
                held[block] == 1 for block in sequence.block_table[sequence.computed // BLOCK :]
            )

    @invariant()
    def no_more_streams_run_than_the_batch_holds(self):
        scheduler = self.bench.scheduler
        assert sum(bool(s.samples) for s in scheduler.admitted) <= scheduler.limits.max_num_seqs

    @invariant()
    def a_request_has_extras_only_beyond_its_share_and_they_wait_last(self):
        for request in "ab":
            live = [s for s in self.sequences if s.ticket.request == request and not s.ended]
            assert sum(not s.extra for s in live) == min(len(live), 1)
        ranks = [sequence.rank for sequence in self.bench.scheduler.waiting]
        assert ranks == sorted(ranks)

    @invariant()
    def the_index_names_only_what_is_held(self):
        assert all(self.bench.pool.find(key) is not None for key in self.bench.indexed)

    def teardown(self):
        if not hasattr(self, "bench"):
            return
        for scheduled in self.running:
            self.bench.compute(scheduled)
        for sequence in self.sequences:
            if sequence.sampling is None:
                self.bench.scheduler.end(sequence)
        self.bench.finish()
        assert all(sequence.ended for sequence in self.sequences)
        assert self.bench.pool.free == self.bench.pool.size


TestAnything = Anything.TestCase
TestAnything.settings = settings(max_examples=300, stateful_step_count=40)


def test_streams_go_before_prompts_and_a_long_prompt_is_cut_into_chunks():
    bench = Bench(blocks=16, step_tokens=8)
    stream = bench.add([1], max_tokens=20)
    bench.step()
    prompt = bench.add(range(20), priority=-1)
    assert [bench.step() for _ in range(3)] == [[(stream, 1), (prompt, n)] for n in (7, 7, 5)]


def test_a_step_is_scheduled_behind_one_in_flight_but_not_past_max_tokens():
    bench = Bench(blocks=16, step_tokens=4)
    short, long = bench.add([1], max_tokens=1), bench.add(range(6), max_tokens=3)
    steps = [bench.schedule() for _ in range(5)]
    assert steps == [{short: 1, long: 3}, {long: 3}, {long: 1}, {long: 1}, {}]


def test_a_sequence_that_stops_is_cached_at_once_and_keeps_its_blocks_from_the_step_behind():
    bench = Bench(blocks=8)
    sequence = bench.add([2] * 6, max_tokens=9, sampling={"stop_token_ids": (0,)})
    first, second = bench.schedule(), bench.schedule()
    bench.compute(first)
    assert (sequence.ended, bench.pool.free) == (True, 6)
    assert bench.pool.find(sequence.keys.at(6)) is not None
    bench.compute(second)
    assert (sequence.output_len, bench.pool.free) == (1, 8)


def test_a_grammar_or_a_full_pool_waits_for_the_step_in_flight():
    constrained, full = Bench(), Bench(blocks=1)
    sequence = constrained.add([1], max_tokens=9)
    sequence.constraint, sequence.allowed = object(), 1
    constrained.add([2], max_tokens=9)
    full.add([1] * BLOCK, max_tokens=9)
    for bench in (constrained, full):
        assert bench.schedule()
        assert (bench.schedule(), bench.scheduler.preemptions) == ({}, 0)


def test_a_step_passes_its_budget_to_end_a_span_whose_tokens_see_each_other():
    bench = Bench(blocks=16, step_tokens=4, two_way_spans=True)
    picture = bench.add(range(20), media=[(2, 7), (13, 3)])
    text = bench.add([9] * 3)
    steps = [bench.step() for _ in range(4)]
    assert steps == [[(picture, 9)], [(picture, 4)], [(picture, 4)], [(picture, 2), (text, 2)]]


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


def test_past_max_num_seqs_sequences_wait_without_blocks_and_count_against_the_queue():
    bench = Bench(blocks=64, max_num_seqs=2, queue=3)
    sequences = [bench.add([n], max_tokens=2 + n) for n in range(5)]
    assert [bool(s.block_table) for s in sequences] == [True, True, False, False, False]
    assert bench.scheduler.queue_len == 3
    with pytest.raises(Overloaded):
        bench.add([9], max_tokens=1)
    bench.step(), bench.step()
    assert [s.admitted for s in sequences[2:]] == [True, False, False]


def test_prompts_that_wait_for_the_encoder_keep_no_text_from_the_batch():
    bench = Bench(blocks=64, max_num_seqs=1)
    pictures = [bench.add([n, 0, 0, 1], max_tokens=2, media=True) for n in range(3)]
    text = bench.add([7], max_tokens=2)
    assert all(s.admitted for s in (*pictures, text))
    assert bench.scheduler.queue_len == 3
    assert bench.step(held_up=pictures) == [(text, 1)]
    assert [bench.step() for _ in range(2)] == [[(text, 1)], [(pictures[0], 4)]]


def test_a_resumed_stream_gets_the_next_place_and_keeps_it_while_its_kv_comes():
    bench = Bench(blocks=64, max_num_seqs=1)
    running = bench.add([1], max_tokens=2)
    bench.step()
    picture = bench.add([2, 0, 0, 1], max_tokens=2, media=True)
    text = bench.add([3], max_tokens=2)
    resumed = bench.add([4, 5], max_tokens=2, generated=1, arrival_ns=-1)
    assert bench.step() == [(running, 1)]
    assert (resumed.admitted, text.admitted) == (True, False)
    assert bench.step(held_up=[resumed]) == []
    assert [bench.step() for _ in range(2)] == [[(resumed, 2)], [(picture, 4)]]


def test_a_prompt_gets_its_kv_but_no_token_in_the_place_of_a_stream_that_waits():
    """The stream may be waiting for the prompt's embedding space, which that KV frees."""
    bench = Bench(blocks=64, max_num_seqs=1)
    pictures = [bench.add([n, 0, 0, 1], max_tokens=2, media=True) for n in range(2)]
    resumed = bench.add([4, 0, 0, 5], max_tokens=2, generated=1, media=True, arrival_ns=-1)
    for picture in pictures:
        picture.allowed = picture.prefill_len
    steps = [bench.step(held_up=[resumed, *pictures]) for _ in range(2)]
    assert steps == [[(pictures[0], 3)], [(pictures[1], 3)]]
    assert bench.step(held_up=[resumed]) == []
    assert bench.step() == [(resumed, 4)]


def test_a_resumed_stream_takes_the_blocks_of_a_newcomer_that_has_no_token_yet():
    bench = Bench(blocks=10)
    stream = bench.add([1], max_tokens=3)
    bench.step()
    older, younger = (bench.add([n] * 12, max_tokens=2, media=True) for n in (2, 3))
    assert not bench.add([4] * 12, max_tokens=2, priority=-1, arrival_ns=99).admitted
    bench.scheduler.end(bench.scheduler.waiting[0])
    resumed = bench.add([5] * 12, max_tokens=2, generated=1, arrival_ns=-1)
    assert resumed.admitted
    assert [type(s.error) for s in (stream, older, younger)] == [type(None), type(None), Preempted]


@pytest.mark.parametrize("prefix_blocks", [10, 100])
def test_a_step_looks_up_a_waiting_prompt_a_fixed_number_of_times(prefix_blocks):
    bench = Bench(blocks=prefix_blocks + 4, step_tokens=1000, max_len=1000)
    prompt = [1] * (BLOCK * prefix_blocks + 1)
    bench.add(prompt, max_tokens=1)
    bench.finish()
    bench.add([2] * (2 * BLOCK + 1), max_tokens=3)
    bench.step()
    waiting = bench.add(prompt, max_tokens=1)
    find, looked_up = bench.pool.find, []
    bench.pool.find = lambda key: looked_up.append(key) or find(key)
    bench.step()
    assert not waiting.admitted
    assert len(looked_up) <= 2
    bench.step()
    assert waiting.computed == BLOCK * prefix_blocks


def test_a_waiting_prompt_is_admitted_once_another_sequence_has_pinned_enough_of_it():
    bench = Bench(blocks=8, step_tokens=8)
    first, second = (bench.add([1] * 20 + [n], max_tokens=5) for n in (2, 3))
    bench.step(), bench.step()
    assert (first.computed, second.admitted) == (16, False)
    bench.step()
    assert (first.ended, second.computed) == (False, 20)
