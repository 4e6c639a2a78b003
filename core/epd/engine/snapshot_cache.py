"""The prefix cache of a model with recurrent layers, whose tail is one state.

A state cannot be cut back to an earlier token, so a prefix is a hit only where a snapshot of it
was kept. A step reads one slot and writes others, so a state never changes, and a failed step
needs no undoing.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from epd.engine import tail_cache
from epd.engine.sequence import Sequence
from epd.engine.step import NO_STATE


@dataclass
class SnapshotCache(tail_cache.TailCache):
    """Each sequence is owed two slots, so its next state always has one.

    The rest are for snapshots, and for the states of a step that follows one still in flight.
    """

    _wanted: dict[Sequence, set[int]] = field(default_factory=dict)
    """For each sequence with blocks, the lengths in its prompt that get a snapshot."""
    _importing: set[Sequence] = field(default_factory=set)
    _lengths: dict[int, int] = field(default_factory=dict)
    """By slot, the length of the last snapshot in it. A look-up tries only these."""

    def reserve(self, sequence: Sequence, headroom: int) -> bool:
        if self._spare_slots() < 2 or not super().reserve(sequence, headroom):
            return False
        if sequence.computed:
            slot = self.tails.find(sequence.keys.at(sequence.computed))
            assert slot is not None
            self.tails.pin(slot)
            sequence.state = slot
        self._wanted[sequence] = tail_cache.likely_ends(sequence.plan)
        # Where it parts from an earlier prompt, as after a shared system prompt, more will.
        shared_len, _ = super()._longest_prefix(sequence)
        if shared_len >= sequence.computed + tail_cache.NEAR_TOKENS:
            self._wanted[sequence].add(shared_len)
        return True

    def grow(self, step: Mapping[Sequence, int]) -> bool:
        spare = self._spare_slots() - sum(bool(sequence.next_states) for sequence in step)
        if spare < 0 or not super().grow(step):
            return False
        for sequence, tokens in step.items():
            start = sequence.planned
            sequence.next_states[start + tokens] = self.tails.allocate()
            if self.enabled and tokens > 1:
                # The latest are the likeliest to be used, if there is no room for all.
                within = (end for end in self._wanted[sequence] if start < end < start + tokens)
                for end in sorted(within, reverse=True)[:spare]:
                    sequence.next_states[end] = self.tails.allocate()
                    spare -= 1
        return True

    def lend(self, sequence: Sequence, tokens: int) -> int:
        """Any of them may be the last that is kept, so each gets a slot. Snapshots keep half."""
        tokens = super().lend(sequence, min(tokens, max(self._spare_slots(), 0) // 2))
        for length in range(sequence.planned + 1, sequence.planned + tokens + 1):
            sequence.next_states[length] = self.tails.allocate()
        return tokens

    def take_back(self, sequence: Sequence) -> None:
        super().take_back(sequence)
        past = [length for length in sequence.next_states if length > sequence.planned]
        self.tails.release(map(sequence.next_states.pop, past))

    def advance(self, sequence: Sequence, length: int) -> None:
        super().advance(sequence, length)
        for end in sorted(sequence.next_states):
            if end > length:
                break
            self._replace_state(sequence, sequence.next_states.pop(end))
            if end in self._wanted[sequence] or end % tail_cache.INTERVAL_TOKENS == 0:
                self._snapshot(sequence, end)

    def tail_keys(self, sequence: Sequence, length: int) -> list[bytes]:
        return [sequence.keys.at(length)]

    @contextlib.contextmanager
    def importing(self, sequence: Sequence, length: int) -> Iterator[list[int]]:
        slot = self.tails.allocate()
        self._importing.add(sequence)
        try:
            yield [slot]
            if not sequence.ended:
                self.tails.pin(slot)
                self._replace_state(sequence, slot)
                super().advance(sequence, length)
                self._snapshot(sequence, length)
        finally:
            self.tails.release([slot])
            self._importing.remove(sequence)

    def finish(self, sequence: Sequence) -> None:
        if sequence.computed:
            self._snapshot(sequence, sequence.computed)
        super().finish(sequence)

    def release(self, sequence: Sequence) -> None:
        self._replace_state(sequence, NO_STATE)
        self.tails.release(sequence.next_states.values())
        sequence.next_states.clear()
        del self._wanted[sequence]
        super().release(sequence)

    def _snapshot(self, sequence: Sequence, length: int) -> None:
        """Give the sequence's present state, which is that at `length`, its key."""
        self.tails.publish(sequence.state, sequence.keys.at(length), length)
        self._lengths[sequence.state] = length
        self.publish(sequence, length)  # so that its last block is found under another ending

    def _replace_state(self, sequence: Sequence, slot: int) -> None:
        if sequence.state != NO_STATE:
            self.tails.release([sequence.state], keep=self.enabled)
        sequence.state = slot

    def _spare_slots(self) -> int:
        holders = self._wanted.keys() | self._importing
        return self.tails.size - sum(1 + max(len(s.next_states), 1) for s in holders)

    def _longest_prefix(self, sequence: Sequence) -> tuple[int, list[int]]:
        longest, blocks = super()._longest_prefix(sequence)
        for length in sorted(set(self._lengths.values()), reverse=True):
            if length <= longest and self.tails.find(sequence.keys.at(length)) is not None:
                return length, blocks[: self.blocks_for(length)]
        return 0, []
