"""A scheduler, over a model whose KV for a token is the prefix that it ends, as is its state."""

import itertools
from functools import partial

from epd.device.executor import StepResult
from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.scheduler import Limits, Scheduler
from epd.engine.sequence import Sequence
from epd.engine.snapshot_cache import SnapshotCache
from epd.engine.speculation.speculator import NoSpeculator, Speculator
from epd.engine.step import NO_STATE, Sample
from epd.engine.window_cache import WindowCache
from epd.plan import Plan, Sampling, Span, Ticket, Unit, text_positions
from epd.telemetry.counters import Counters

BLOCK = 4


class Bench:
    def __init__(
        self,
        blocks=8,
        step_tokens=16,
        max_num_seqs=4,
        caching=True,
        queue=1000,
        max_len=32,
        states=0,
        window=0,
        window_blocks=0,
        two_way_spans=False,
    ):
        """With `states`, the model has recurrent layers and that many slots for their state.

        With a `window` it has sliding layers, and `window_blocks` more than the least for them.
        """
        self.states = [None] * states
        self.two_way_spans = two_way_spans
        self.rows = [[None] * BLOCK for _ in range(blocks)]
        self.indexed = set()
        self.pool = BlockPool(blocks, on_forget=self.indexed.discard)
        for_blocks = self.pool, BLOCK, caching, self.copy, self.indexed.add
        cache = (
            SnapshotCache(*for_blocks, BlockPool(states)) if states else PrefixCache(*for_blocks)
        )
        if window:
            least = (2 * window + step_tokens) // BLOCK + 6
            self.window_rows = [[None] * BLOCK for _ in range(least + window_blocks)]
            tails, copy = (
                BlockPool(len(self.window_rows)),
                partial(self.copy, rows=self.window_rows),
            )
            cache = WindowCache(*for_blocks, tails, window, step_tokens // BLOCK + 1, copy)
        self.window = window
        self.scheduler = Scheduler(cache, Limits(max_len, step_tokens, max_num_seqs, queue))
        self.speculator, self.counters = NoSpeculator(), Counters()
        self._arrivals = itertools.count()
        self._reached = {}  # how far the steps have taken each sequence

    def speculating(self, control, *proposers):
        self.speculator = Speculator(self.scheduler, proposers, 10, self.counters, control)
        return self

    def copy(self, source, target, rows=None):
        rows = rows or self.rows
        rows[target] = list(rows[source])

    def add(
        self, tokens, max_tokens=None, generated=0, media=(), sampling=None, history_len=0, **ticket
    ):
        """`media` are the spans' starts and lengths. True means the second and third tokens."""
        places = [(1, 2)] if media is True else media or ()
        spans = tuple(Span(start, length, (Unit(b"unit", length),)) for start, length in places)
        plan = Plan(b"", "", tuple(tokens), text_positions(len(tokens)), spans, history_len)
        sampling = max_tokens and Sampling(max_tokens=max_tokens, **(sampling or {}))
        ticket = Ticket(**{"arrival_ns": next(self._arrivals), **ticket})
        sequence = Sequence(ticket, plan, BLOCK, sampling, generated, self.two_way_spans)
        self.scheduler.add(sequence)
        return sequence

    def schedule(self, held_up=()):
        """The inputs of all but those that are `held_up` are at hand."""
        for sequence in self.scheduler.admitted:
            if sequence not in held_up and not sequence.constraint:
                sequence.allowed = self.scheduler.limits.max_model_len
        return self.speculator.extend(self.scheduler.schedule())

    def compute(self, scheduled):
        """Run the oldest step in flight, and commit it."""
        if not scheduled:
            return
        samples = []
        for sequence, count in scheduled.items():
            proposed = sequence.proposal.tokens if sequence.proposal and count > 1 else ()
            tokens, start = [*sequence.tokens, *proposed], sequence.computed
            if sequence.ended:  # what it writes is garbage, and must harm nobody
                start = max(start, self._reached.get(sequence, 0))
                tokens = [*tokens[: sequence.computed], *[-1] * 99]
            end = start + count
            self._reached[sequence] = end - len(proposed)
            for index in range(start, end):
                block = sequence.block_table[index // BLOCK]
                self.rows[block][index % BLOCK] = prefix = tuple(tokens[: index + 1])
                if self.window:
                    self.window_rows[sequence.window_table[index // BLOCK]][index % BLOCK] = prefix
            state = sequence.state_at(start)
            before = () if state == NO_STATE else self.states[state]
            for length, slot in sequence.next_states.items():
                if start < length <= end:
                    self.states[slot] = (*before, *tokens[start:length])
            rows = [Sample(sum(tokens[:n]) % 2) for n in range(end - len(proposed), end + 1)]
            samples.append(rows if proposed else rows[0] if end == len(tokens) else None)
        self.scheduler.commit(*self.speculator.settle(scheduled, StepResult(samples, 1.0)))

    def step(self, held_up=()):
        """Returns each sequence of the step with its count of tokens."""
        self.compute(scheduled := self.schedule(held_up))
        return list(scheduled.items())

    def finish(self):
        while self.step():
            pass
