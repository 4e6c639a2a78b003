"""The prefix cache of a model with sliding layers, whose tail is their last few blocks.

A sequence lets go of such a block once no later token can read it. The block stays cached until
it is allocated again, and a prefix is a hit for as long as the whole window before its end is.
"""

import contextlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from epd.engine.sequence import Sequence
from epd.engine.step import NO_BLOCK
from epd.engine.tail_cache import TailCache
from epd.errors import Miss


@dataclass
class WindowCache(TailCache):
    """A prompt gets its last window when it is admitted, and the blocks before that as it runs."""

    window: int
    chunk_blocks: int
    """The most that the prompts in one step write."""
    copy_tail_block: Callable[[int, int], None]
    _prompts: set[Sequence] = field(default_factory=set)
    """Admitted sequences that may not have reached their last window."""

    def reserve(self, sequence: Sequence, headroom: int) -> bool:
        blocks = self.blocks_for(sequence.target)
        last_window = range(self._first_read(sequence.prefill_len), blocks)
        # One more, since a half-filled block is held while it is copied.
        if len(last_window) + 1 + self._room_to_run(sequence) + headroom > self.tails.free:
            return False
        if not super().reserve(sequence, headroom):
            return False
        sequence.window_table = array("i", [NO_BLOCK] * blocks)
        self._take_cached_window(sequence)
        self._allocate(sequence, last_window)
        self._prompts.add(sequence)
        return True

    def grow(self, step: Mapping[Sequence, int]) -> bool:
        for sequence, tokens in step.items():
            start, table = sequence.planned, sequence.window_table
            if tokens == 1 and start % self.block_size:
                continue
            written = range(start // self.block_size, self.blocks_for(start + tokens))
            table.extend([NO_BLOCK] * (written.stop - len(table)))
            if not self._allocate(sequence, written):
                return False
        return super().grow(step)

    def lend(self, sequence: Sequence, tokens: int) -> int:
        table, planned = sequence.window_table, sequence.planned
        spare = max(self.tails.free - self._room_to_run(sequence), 0)
        held = self.blocks_for(planned)
        tokens = super().lend(sequence, min(tokens, (held + spare) * self.block_size - planned))
        written = range(held, self.blocks_for(planned + tokens))
        table.extend([NO_BLOCK] * (written.stop - len(table)))
        self._allocate(sequence, written)
        return tokens

    def take_back(self, sequence: Sequence) -> None:
        super().take_back(sequence)
        kept = self.blocks_for(sequence.planned)
        self._let_go(sequence, range(kept, len(sequence.window_table)))
        del sequence.window_table[kept:]

    def advance(self, sequence: Sequence, length: int) -> None:
        passed = range(self._first_read(sequence.computed), self._first_read(length))
        super().advance(sequence, length)
        if passed:
            self._let_go(sequence, passed)

    def publish(self, sequence: Sequence, length: int, *, indexed: bool = False) -> None:
        super().publish(sequence, length, indexed=indexed)
        index, table = (length - 1) // self.block_size, sequence.window_table
        if 0 <= index < len(table) and table[index] != NO_BLOCK:
            self.tails.publish(table[index], sequence.keys.at(length), length)

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self._let_go(sequence, range(len(sequence.window_table))[::-1])
        del sequence.window_table[:]
        self._prompts.discard(sequence)

    def tail_keys(self, sequence: Sequence, length: int) -> list[bytes]:
        return sequence.keys.blocks(self._lacking(sequence, length).start, length)

    @contextlib.contextmanager
    def importing(self, sequence: Sequence, length: int) -> Iterator[list[int]]:
        lacking, table = self._lacking(sequence, length), sequence.window_table
        new = [index for index in lacking if table[index] == NO_BLOCK]
        if not self._allocate(sequence, lacking):
            raise Miss("there is no room for the sliding layers' blocks")
        blocks = [table[index] for index in lacking]
        for block in blocks:
            self.tails.pin(block)
        try:
            yield blocks
            if not sequence.ended:
                # First, or a block that it had half filled would be published as a whole one.
                self._let_go(sequence, range(self._first_read(length)))
                self.advance(sequence, length)
                self.publish(sequence, length)
                new.clear()
        finally:
            self._let_go(sequence, new)
            self.tails.release(reversed(blocks), keep=self.enabled)

    def _room_to_run(self, newcomer: Sequence) -> int:
        """Kept free, so that prompts preempt nobody: a window for each, and one step's chunks."""
        self._prompts.difference_update([s for s in self._prompts if self._gap(s) <= 0])
        gaps = [max(self._gap(sequence), 0) for sequence in (*self._prompts, newcomer)]
        windows = sum(min(gap, self.window // self.block_size + 2) for gap in gaps)
        return min(sum(gaps), windows + self.chunk_blocks)

    def _gap(self, sequence: Sequence) -> int:
        """The blocks that it has yet to compute before its last window."""
        return self._first_read(sequence.prefill_len) - sequence.computed // self.block_size

    def _first_read(self, length: int) -> int:
        """The first block that the token after `length` others reads."""
        return max(length - self.window + 1, 0) // self.block_size

    def _lacking(self, sequence: Sequence, length: int) -> range:
        first = max(self._first_read(length), sequence.computed // self.block_size)
        return range(first, self.blocks_for(length))

    def _find(self, sequence: Sequence, index: int, length: int) -> int | None:
        return self.tails.find(sequence.keys.at(min((index + 1) * self.block_size, length)))

    def _take_cached_window(self, sequence: Sequence) -> None:
        length, table = sequence.computed, sequence.window_table
        for index in range(self._first_read(length), self.blocks_for(length)):
            block = self._find(sequence, index, length)
            assert block is not None
            self.tails.pin(block)
            table[index] = block
        if length % self.block_size:  # others may go on from that block too
            index = length // self.block_size
            shared, table[index] = table[index], self.tails.allocate()
            self.copy_tail_block(shared, table[index])
            self.tails.release([shared])
            self.publish(sequence, length)

    def _allocate(self, sequence: Sequence, indexes: range) -> bool:
        """All that it lacks of these blocks, or none."""
        lacking = [index for index in indexes if sequence.window_table[index] == NO_BLOCK]
        if len(lacking) > self.tails.free:
            return False
        for index in lacking:
            sequence.window_table[index] = self.tails.allocate()
        return True

    def _let_go(self, sequence: Sequence, indexes: range | list[int]) -> None:
        table = sequence.window_table
        for index in indexes:
            if index < len(table) and table[index] != NO_BLOCK:
                self.tails.release([table[index]], keep=self.enabled)
                table[index] = NO_BLOCK

    def _longest_prefix(self, sequence: Sequence) -> tuple[int, list[int]]:
        length, blocks = super()._longest_prefix(sequence)
        for index in reversed(range(len(blocks))):
            if index < self._first_read(length):
                break
            if self._find(sequence, index, length) is None:
                length = index * self.block_size
        return length, blocks[: self.blocks_for(length)]
