"""Decides who holds blocks and what the next step computes. It has no phases and no clock."""

import bisect
from dataclasses import dataclass

from epd.engine.prefix_cache import PrefixCache
from epd.engine.sequence import Chunk, Sample, Sequence
from epd.errors import Overloaded, Preempted, RequestError


@dataclass(frozen=True)
class Limits:
    max_len: int
    step_tokens: int
    step_sequences: int
    queue: int


class Scheduler:
    """Any method may be called while a step runs; `schedule` and `commit` alternate."""

    def __init__(self, cache: PrefixCache, limits: Limits) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: list[Sequence] = []  # by rank
        self.admitted: dict[Sequence, None] = {}
        self.preemptions = 0
        # In the order in which they could first run, so a newcomer never displaces a stream.
        self._started: dict[Sequence, None] = {}
        self._in_step: set[Sequence] = set()

    def add(self, sequence: Sequence) -> None:
        if len(self.waiting) >= self.limits.queue and not sequence.ticket.resumed:
            raise Overloaded(f"{self.limits.queue} requests are waiting (--max-queued-requests)")
        bisect.insort(self.waiting, sequence, key=lambda s: s.ticket.rank)
        self._admit()

    def allow(self, sequence: Sequence, length: int) -> None:
        """The inputs of the first `length` tokens are at hand."""
        sequence.allowed = max(sequence.allowed, length)
        if not sequence.ended and sequence.runnable > 0:
            self._started.setdefault(sequence)

    def end(self, sequence: Sequence, error: RequestError | None = None) -> None:
        self._end(sequence, error)
        self._admit()

    def schedule(self) -> list[Chunk]:
        ready = [s for s in self._started if s.runnable > 0]
        if alone := [s for s in ready if s.runs_alone]:
            ready = alone[:1]
        streams = [s for s in ready if s.samples]
        prompts = sorted((s for s in ready if not s.samples), key=lambda s: s.ticket.rank)

        chunks: list[Chunk] = []
        budget = self.limits.step_tokens
        for sequence in (streams + prompts)[: self.limits.step_sequences]:
            end = sequence.computed + min(sequence.runnable, budget)
            if budget > 0 and self._grow(sequence, end):
                chunks.append(Chunk(sequence, sequence.computed, end))
                budget -= end - sequence.computed
        chunks = [chunk for chunk in chunks if not chunk.sequence.ended]
        self._in_step = {chunk.sequence for chunk in chunks}
        self._admit()
        return chunks if chunks or not ready else self.schedule()

    def commit(self, chunks: list[Chunk], results: list[Sample | RequestError | None]) -> None:
        self._in_step = set()
        for chunk, result in zip(chunks, results, strict=True):
            sequence = chunk.sequence
            if sequence.ended:
                self.cache.release(sequence)
            elif isinstance(result, RequestError):
                self._end(sequence, result)
            else:
                self.cache.advance(sequence, chunk.end)
                if result is not None:
                    self._append(sequence, result)
                sequence.on_change()
        self._admit()

    def _append(self, sequence: Sequence, sample: Sample) -> None:
        assert sequence.sampling is not None
        sequence.tokens.append(sample.token)
        sequence.samples.append(sample)
        sequence.embeddings.clear()
        if (
            sample.token in sequence.sampling.stop_token_ids
            or sequence.output_len >= sequence.sampling.max_tokens
            or len(sequence.tokens) >= self.limits.max_len
        ):
            self._end(sequence, None)

    def _admit(self) -> None:
        while self.waiting:
            # A spare block for each sequence that grows keeps a newcomer from being the cause of
            # its own preemption.
            headroom = sum(s.sampling is not None for s in self.admitted)
            if not self.cache.reserve(self.waiting[0], headroom):
                return
            sequence = self.waiting.pop(0)
            sequence.admitted = True
            self.admitted[sequence] = None
            sequence.on_change()

    def _grow(self, sequence: Sequence, length: int) -> bool:
        """Find blocks for `length` tokens. False if `sequence` itself had to give way."""
        pool = self.cache.pool
        while not sequence.ended and len(sequence.blocks) < self.cache.blocks_for(length):
            if pool.free:
                sequence.blocks.append(pool.allocate())
            else:
                self.preemptions += 1
                youngest = max(self.admitted, key=lambda s: s.ticket.rank)
                self._end(youngest, Preempted("the KV pool is full"))
        return not sequence.ended

    def _end(self, sequence: Sequence, error: RequestError | None) -> None:
        if sequence.ended:
            return
        sequence.ended, sequence.error = True, error
        self._started.pop(sequence, None)
        if sequence.admitted:
            del self.admitted[sequence]
            if sequence not in self._in_step:  # or else the device is still writing its blocks
                self.cache.release(sequence)
        else:
            self.waiting.remove(sequence)
        sequence.on_change()
