"""Gives sequences their blocks, reusing the longest cached prefix, and publishes what they fill."""

from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from epd.engine.pool import BlockPool
from epd.engine.sequence import Sequence
from epd.keys import is_indexed


@dataclass
class PrefixCache:
    """When not `enabled`, blocks have keys only while pinned, which is all a transfer needs."""

    pool: BlockPool
    block_size: int
    enabled: bool
    copy_block: Callable[[int, int], None]
    announce: Callable[[bytes], None]
    borrowers: set[Sequence] = field(default_factory=set, init=False)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def reserve(self, sequence: Sequence, headroom: int) -> bool:
        """Give `sequence` all of its blocks or none, leaving `headroom` blocks free."""
        spare = self.pool.free - headroom
        if not self._may_fit(sequence, spare):
            return False
        length, found = self._longest_prefix(sequence)
        shared = found[: length // self.block_size]
        fresh = self.blocks_for(sequence.target) - len(shared)
        revived = sum(not self.pool.is_pinned(block) for block in shared)
        if fresh + revived > spare:
            sequence.too_few_blocks = spare
            return False

        partial = found[len(shared) :]
        for block in found:
            self.pool.pin(block)
        self.pool.release(partial)  # now the last to be evicted, and intact even if it is
        sequence.block_table = array("i", shared + [self.pool.allocate() for _ in range(fresh)])
        if partial and partial[0] != sequence.block_table[len(shared)]:
            self.copy_block(partial[0], sequence.block_table[len(shared)])
        self.advance(sequence, length)
        self.publish(sequence, length)
        return True

    def grow(self, step: Mapping[Sequence, int]) -> bool:
        """Give each sequence what that many more tokens write. False if the pool runs out.

        The step may then be given up, and another asked for. A prompt has its blocks already.
        """
        size = self.block_size
        for sequence in [s for s in step if s.computed + s.in_flight == len(s.block_table) * size]:
            if not self.pool.free:
                return False
            sequence.block_table.append(self.pool.allocate())
        return True

    def lend(self, sequence: Sequence, tokens: int) -> int:
        """Room for up to `tokens` after the planned ones, until `take_back`. Returns how many."""
        table, planned = sequence.block_table, sequence.planned
        tokens = min(tokens, (len(table) + self.pool.free) * self.block_size - planned)
        while len(table) < self.blocks_for(planned + tokens):
            table.append(self.pool.allocate())
        if tokens:
            self.borrowers.add(sequence)
        return tokens

    def take_back(self, sequence: Sequence) -> None:
        """All that lies past its planned tokens, none of which has been published."""
        kept = self.blocks_for(sequence.planned)
        self.pool.release(sequence.block_table[kept:])
        del sequence.block_table[kept:]
        self.borrowers.remove(sequence)

    def receive(self, sequence: Sequence, length: int) -> None:
        """The blocks of the first `length` tokens have come from elsewhere."""
        self.advance(sequence, length)
        self.publish(sequence, length)

    def advance(self, sequence: Sequence, length: int) -> None:
        """The first `length` tokens of `sequence` now have KV."""
        start, sequence.computed = sequence.computed, length
        size = self.block_size
        decodes = start > sequence.prefill_len
        if decodes and start // size == length // size:
            return
        last_prompt_block = sequence.prefill_len // size
        for blocks in range(start // size + 1, length // size + 1):
            indexed = is_indexed(blocks) or blocks == last_prompt_block
            self.publish(sequence, blocks * size, indexed=indexed)
        if decodes:
            return
        for span in sequence.plan.spans_within(start, length):
            if span.end <= length:
                self.publish(sequence, span.end, indexed=True)
        if start < sequence.prefill_len <= length:
            self.publish(sequence, sequence.prefill_len)

    def finish(self, sequence: Sequence) -> None:
        """It will advance no further, though a step in flight may still write its blocks."""
        length = sequence.computed
        self.publish(sequence, length - length % self.block_size, indexed=True)
        self.publish(sequence, length)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(reversed(sequence.block_table), keep=self.enabled)
        del sequence.block_table[:]

    def forget_all(self) -> None:
        self.pool.forget_all()

    def publish(self, sequence: Sequence, length: int, *, indexed: bool = False) -> None:
        if length > 0:
            key = sequence.keys.at(length)
            self.pool.publish(sequence.block_table[(length - 1) // self.block_size], key, length)
            if indexed and self.enabled:
                self.announce(key)

    def _may_fit(self, sequence: Sequence, spare: int) -> bool:
        """One look-up, since this is asked at every step for as long as the sequence waits.

        What the spare blocks do not cover must be a prefix that another sequence has pinned.
        """
        shared_len = (self.blocks_for(sequence.target) - spare) * self.block_size
        if shared_len <= 0:
            return True
        if not self.enabled or shared_len > sequence.reusable_len:
            return False
        if spare <= sequence.too_few_blocks:
            return False
        block = self.pool.find(sequence.keys.at(shared_len))
        return block is not None and self.pool.is_pinned(block)

    def _longest_prefix(self, sequence: Sequence) -> tuple[int, list[int]]:
        """Its length, and its blocks, of which the last may be partly filled."""
        limit = sequence.reusable_len if self.enabled else 0
        length = 0
        blocks: list[int] = []
        while length < limit and length % self.block_size == 0:
            for end in range(min(length + self.block_size, limit), length, -1):
                if (block := self.pool.find(sequence.keys.at(end))) is not None:
                    break
            else:
                break
            blocks.append(block)
            length = end
        return length, blocks
