"""Follows the sequences that decode in arrays, so that a step does little Python for each."""

from collections.abc import Iterable

import numpy as np

from epd.engine.scheduler import Scheduled
from epd.engine.sequence import Sequence
from epd.engine.step import NO_DECODES, Decodes


class Seats:
    def __init__(self, count: int, block_size: int) -> None:
        self._block_size = block_size
        self._seats: dict[Sequence, int] = {}
        self._free = list(range(count))
        # By seat, of the token that ran last: its index, position and output length, its blocks.
        self._counts = np.zeros((3, count), np.int64)
        self._blocks = np.zeros((2, count), np.int64)
        self._samplings = np.empty(count, object)

    def take(self, sequence: Sequence) -> int:
        """For a chunk that samples. One is free, since it has a place in the batch."""
        self._seats[sequence] = seat = self._free.pop()
        last = len(sequence.tokens) - 1
        position = sequence.plan.next_position - 1 + last - sequence.prefill_len
        self._counts[:, seat] = last, position, sequence.output_len
        self._samplings[seat] = sequence.sampling
        self._enter_block(sequence, last)
        return seat

    def vacate(self, sequences: Iterable[Sequence]) -> None:
        self._free += [self._seats.pop(s) for s in sequences if s in self._seats]

    def next_decodes(self, scheduled: Scheduled) -> Decodes:
        """Move each seated sequence of the step on by one token."""
        found = [seat for seat in map(self._seats.get, scheduled) if seat is not None]
        if len(found) < len(self._seats):
            # A step in flight may still use such a seat, but the device runs steps in order.
            self.vacate([s for s in self._seats if s.ended and s not in scheduled])
        if not found:
            return NO_DECODES
        seats, sequences = np.array(found), list(scheduled)[: len(found)]
        self._counts[:, seats] = counts = self._counts.take(seats, 1) + 1
        indexes, positions, output_lens = counts
        for number in (indexes % self._block_size == 0).nonzero()[0].tolist():
            self._enter_block(sequences[number], indexes.item(number))

        blocks, window_blocks = self._blocks.take(seats, 1)
        samplings = self._samplings[seats].tolist()
        decodes = Decodes(seats, indexes, positions, output_lens, blocks, samplings)
        if sequences[0].window_table:
            return decodes._replace(window_blocks=window_blocks)
        if sequences[0].next_states:
            slots = [(s.state_at(s.planned - 1), s.state_at(s.planned)) for s in sequences]
            states, next_states = np.array(slots).T
            return decodes._replace(states=states, next_states=next_states)
        return decodes

    def _enter_block(self, sequence: Sequence, index: int) -> None:
        seat, block = self._seats[sequence], index // self._block_size
        self._blocks[0, seat] = sequence.block_table[block]
        if sequence.window_table:
            self._blocks[1, seat] = sequence.window_table[block]
