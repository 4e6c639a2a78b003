"""The prefix cache of a model with recurrent layers.

Their state cannot be cut back to an earlier token, so a prefix is a hit only where a snapshot of
it was kept. A snapshot has the key of the prefix that it ends, in a pool of its own. A step reads
one slot and writes others, so a state never changes, and a failed step needs no undoing.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.sequence import Sequence
from epd.engine.step import NO_STATE
from epd.plan import Plan

INTERVAL_TOKENS = 2048
"""A long text has a snapshot this often."""

NEAR_TOKENS = 32
"""Spans that are nearer are a picture's slices or a video's frames, and share the last's snapshot.
Nor is a snapshot worth its memory if it saves fewer tokens."""


def likely_ends(plan: Plan) -> set[int]:
    """The lengths at which another prompt is likely to part from this one."""
    last = len(plan.tokens) - 1
    ends = {last, min(plan.history_len, last), *range(0, last, INTERVAL_TOKENS)}
    for span, following in itertools.zip_longest(plan.spans, plan.spans[1:]):
        if following is None or following.start - span.end >= NEAR_TOKENS:
            ends.add(span.end)
    return ends - {0}


@dataclass(frozen=True)
class SnapshotCache(PrefixCache):
    """Each sequence is owed two slots, so its next state always has one. Snapshots get the rest."""

    states: BlockPool
    _wanted: dict[Sequence, set[int]] = field(default_factory=dict)
    """For each sequence with blocks, the lengths in its prompt that get a snapshot."""
    _importing: set[Sequence] = field(default_factory=set)
    _lengths: dict[int, int] = field(default_factory=dict)
    """By slot, the length of the last snapshot in it. A look-up tries only these."""

    def reserve(self, sequence: Sequence, headroom: int) -> bool:
        if self._spare_slots() < 2 or not super().reserve(sequence, headroom):
            return False
        if sequence.computed:
            slot = self.states.find(sequence.keys.at(sequence.computed))
            assert slot is not None
            self.states.pin(slot)
            sequence.state = slot
        self._wanted[sequence] = likely_ends(sequence.plan)
        # Where it parts from an earlier prompt, as after a shared system prompt, more will.
        shared_len, _ = super()._longest_prefix(sequence)
        if shared_len >= sequence.computed + NEAR_TOKENS:
            self._wanted[sequence].add(shared_len)
        return True

    def prepare(self, sequence: Sequence, length: int) -> None:
        sequence.next_states[length] = self.states.allocate()
        if self.enabled and length > sequence.computed + 1:
            # The latest are the likeliest to be used, if there is no room for all.
            within = (end for end in self._wanted[sequence] if sequence.computed < end < length)
            for end in sorted(within, reverse=True)[: self._spare_slots()]:
                sequence.next_states[end] = self.states.allocate()

    def advance(self, sequence: Sequence, length: int) -> None:
        super().advance(sequence, length)
        for end, slot in sorted(sequence.next_states.items()):
            self._replace_state(sequence, slot)
            if end in self._wanted[sequence] or end % INTERVAL_TOKENS == 0:
                self._snapshot(sequence, end)
        sequence.next_states.clear()

    def receive(self, sequence: Sequence, length: int) -> None:
        sequence.pulled = length

    @contextlib.contextmanager
    def importing(self, sequence: Sequence, length: int) -> Iterator[int]:
        """A slot to fill with the state at `length`, from which the sequence then goes on.

        The slot is the caller's until exit, even if the sequence ends meanwhile.
        """
        slot = self.states.allocate()
        self._importing.add(sequence)
        try:
            yield slot
            if not sequence.ended:
                self.states.pin(slot)
                self._replace_state(sequence, slot)
                super().advance(sequence, length)
                self._snapshot(sequence, length)
        finally:
            self.states.release([slot])
            self._importing.remove(sequence)

    def release(self, sequence: Sequence) -> None:
        if sequence.computed:
            self._snapshot(sequence, sequence.computed)
        self._replace_state(sequence, NO_STATE)
        self.states.release(sequence.next_states.values())
        sequence.next_states.clear()
        del self._wanted[sequence]
        super().release(sequence)

    def forget_all(self) -> None:
        super().forget_all()
        self.states.forget_all()

    def _snapshot(self, sequence: Sequence, length: int) -> None:
        """Give the sequence's present state, which is that at `length`, its key."""
        self.states.publish(sequence.state, sequence.keys.at(length))
        self._lengths[sequence.state] = length
        self.publish(sequence, length)  # so that its last block is found under another ending

    def _replace_state(self, sequence: Sequence, slot: int) -> None:
        if sequence.state != NO_STATE:
            self.states.release([sequence.state], keep=self.enabled)
        sequence.state = slot

    def _spare_slots(self) -> int:
        holders = self._wanted.keys() | self._importing
        return self.states.size - sum(1 + max(len(s.next_states), 1) for s in holders)

    def _longest_prefix(self, sequence: Sequence) -> tuple[int, list[int]]:
        longest, blocks = super()._longest_prefix(sequence)
        for length in sorted(set(self._lengths.values()), reverse=True):
            if length <= longest and self.states.find(sequence.keys.at(length)) is not None:
                return length, blocks[: self.blocks_for(length)]
        return 0, []
