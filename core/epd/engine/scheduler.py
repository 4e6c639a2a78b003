"""Decides who holds blocks and what the next step computes. It has no phases and no clock."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass

from epd.engine.prefix_cache import PrefixCache
from epd.engine.sequence import Sequence
from epd.engine.step import Sample
from epd.errors import Overloaded, Preempted, RequestError

Scheduled = dict[Sequence, int]
"""The sequences of a step, in order, with the length that it takes each one's KV to."""


@dataclass(frozen=True)
class Limits:
    """The flags of these names."""

    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    max_queued_requests: int


class Scheduler:
    """Any method may be called while a step runs; `schedule` and `commit` alternate."""

    def __init__(self, cache: PrefixCache, limits: Limits) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: list[Sequence] = []  # by rank
        self.admitted: dict[Sequence, None] = {}
        self.preemptions = 0
        self._in_step: Scheduled = {}

    @property
    def queue_len(self) -> int:
        """The sequences that lack blocks, and those with blocks that the batch cannot hold."""
        return len(self.waiting) + max(len(self.admitted) - self.limits.max_num_seqs, 0)

    def add(self, sequence: Sequence) -> None:
        most = self.limits.max_queued_requests
        if self.queue_len >= most and not sequence.ticket.resumed:
            raise Overloaded(f"{most} requests are waiting (--max-queued-requests)")
        bisect.insort(self.waiting, sequence, key=lambda s: s.rank)
        self.admit()

    def end(self, sequence: Sequence, error: RequestError | None = None) -> None:
        self._end(sequence, error)
        self.admit()

    def admit(self) -> None:
        """Give blocks to the waiting, in order, while there are blocks and places in the batch."""
        while self.waiting and self._has_place(first := self.waiting[0]):
            # A spare block for each sequence that grows keeps a newcomer from being the cause of
            # its own preemption.
            headroom = sum(s.sampling is not None for s in self.admitted)
            if self.cache.reserve(first, headroom):
                self.admitted[self.waiting.pop(0)] = None
                first.admitted = True
                first.on_change()
            elif first.is_stream and (newcomers := self._newcomers_behind(first)):
                self._preempt_last(newcomers)
            else:
                return

    def schedule(self) -> Scheduled:
        # A stream that resumes keeps its place while its KV is on the way. Prompts may use the
        # place until they would sample, since the stream may be waiting for their embedding space.
        places = self.limits.max_num_seqs
        batch = [s for s in self.admitted if s.runnable > 0 or s.is_stream]
        batch.sort(key=lambda s: (not s.samples, s.rank))
        batch[places:] = [s for s in batch[places:] if not s.may_sample]
        ready = [s for s in batch if s.runnable > 0][:places]
        ready = [s for s in ready if s.runs_alone][:1] or ready

        scheduled: Scheduled = {}
        budget = self.limits.max_num_batched_tokens
        for sequence in ready:
            if budget > 0 and self._grow(sequence, length := sequence.chunk_end(budget)):
                scheduled[sequence] = length
                budget -= length - sequence.computed
        self._in_step = {s: length for s, length in scheduled.items() if not s.ended}
        self.admit()
        return self._in_step if self._in_step or not ready else self.schedule()

    def commit(self, scheduled: Scheduled, outputs: Iterable[Sample | RequestError | None]) -> None:
        self._in_step = {}
        for (sequence, length), output in zip(scheduled.items(), outputs, strict=True):
            if sequence.ended:
                self.cache.release(sequence)
            elif isinstance(output, RequestError):
                self._end(sequence, output)
            else:
                self.cache.advance(sequence, length)
                if output is not None:
                    self._append(sequence, output)
                sequence.on_change()
        self.admit()

    def _append(self, sequence: Sequence, sample: Sample) -> None:
        assert sequence.sampling is not None
        sequence.tokens.append(sample.token)
        sequence.samples.append(sample)
        sequence.embeddings.clear()
        if (
            sample.token in sequence.sampling.stop_token_ids
            or sequence.output_len >= sequence.sampling.max_tokens
            or len(sequence.tokens) >= self.limits.max_model_len
        ):
            self._end(sequence, None)

    def _has_place(self, sequence: Sequence) -> bool:
        """A prompt that waits for the encoder takes none, or pictures would hold up all text."""
        ahead = sum(
            bool(s.samples) or (s.rank <= sequence.rank and (s.is_stream or not s.awaits_encoder))
            for s in self.admitted
        )
        return ahead < self.limits.max_num_seqs

    def _newcomers_behind(self, stream: Sequence) -> list[Sequence]:
        younger = (s for s in self.admitted if s.rank > stream.rank)
        return [s for s in younger if not s.is_stream and s not in self._in_step]

    def _grow(self, sequence: Sequence, length: int) -> bool:
        """Find blocks for `length` tokens. False if `sequence` itself had to give way."""
        while not sequence.ended and not self.cache.grow(sequence, length):
            self._preempt_last(self.admitted)
        return not sequence.ended

    def _preempt_last(self, sequences: Iterable[Sequence]) -> None:
        self.preemptions += 1
        self._end(max(sequences, key=lambda s: s.rank), Preempted("the KV pool is full"))

    def _end(self, sequence: Sequence, error: RequestError | None) -> None:
        if sequence.ended:
            return
        sequence.ended, sequence.error = True, error
        if sequence.admitted:
            del self.admitted[sequence]
            if sequence not in self._in_step:  # or else the device is still writing its blocks
                self.cache.release(sequence)
        else:
            self.waiting.remove(sequence)
        sequence.on_change()
