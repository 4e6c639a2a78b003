"""Decides who holds blocks and what the next step computes. It has no phases and no clock."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass

from epd.engine.prefix_cache import PrefixCache
from epd.engine.sequence import Sequence
from epd.engine.shares import Shares
from epd.engine.step import Settled
from epd.errors import Overloaded, Preempted, RequestError

Scheduled = dict[Sequence, int]
"""The sequences of a step with the tokens that each runs, those that have a seat first."""


@dataclass(frozen=True)
class Limits:
    """The flags of these names."""

    max_model_len: int
    max_num_batched_tokens: int
    max_num_seqs: int
    max_queued_requests: int

    @property
    def most_sampled_rows(self) -> int:
        """In a step with proposed tokens. A small batch has room for one long proposal."""
        return min(max(self.max_num_seqs, 16), self.max_num_batched_tokens)


class Scheduler:
    """Any method may be called while steps run. They are committed in the order of scheduling."""

    def __init__(self, cache: PrefixCache, limits: Limits) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: list[Sequence] = []  # by rank
        self.preemptions = 0
        self._prompts: dict[Sequence, None] = {}
        self._decoding: dict[Sequence, int] = {}  # with the most tokens that each may come to have
        self._ending: set[Sequence] = set()  # whose blocks a step in flight still writes
        self._shares = Shares(limits.max_num_seqs)
        self._steps_in_flight = 0

    @property
    def admitted(self) -> list[Sequence]:
        return [*self._decoding, *self._prompts]

    @property
    def queue_len(self) -> int:
        """The sequences that lack blocks, and those with blocks that the batch cannot hold."""
        return len(self.waiting) + max(len(self._prompts) - self._places, 0)

    def add(self, sequence: Sequence) -> None:
        most, ahead = self.limits.max_queued_requests, self.queue_len
        if not self._shares.is_full(sequence.ticket.request):
            ahead -= sum(not s.admitted for s in self._shares.extras)
        if ahead >= most and not sequence.ticket.resumed:
            raise Overloaded(f"{most} requests are waiting (--max-queued-requests)")
        self._shares.enter(sequence)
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
            headroom = len(self._decoding) + sum(s.sampling is not None for s in self._prompts)
            if self.cache.reserve(first, headroom):
                self._prompts[self.waiting.pop(0)] = None
                first.admitted = True
                first.on_change()
            elif self.cache.borrowers:  # whose step may give back enough
                return
            elif not self._ending and (extras := self._extras_behind(first)):
                self._preempt_last(extras)
            elif first.is_stream and (newcomers := self._newcomers_behind(first)):
                self._preempt_last(newcomers)
            else:
                return

    def schedule(self) -> Scheduled:
        """Empty if there is nothing to run, or if what runs next depends on a step in flight."""
        if self._steps_in_flight and [
            s for s in self._decoding if (s.constraint or s.proposal) and s.in_flight
        ]:
            return {}
        self._take_places_from_extras()
        while not self.cache.grow(scheduled := self._choose()):
            if self._steps_in_flight:
                return {}
            self._preempt_last(self.admitted)
        for sequence, tokens in scheduled.items():
            sequence.in_flight += tokens
        for sequence in [s for s in self._prompts if s.planned == len(s.tokens)]:
            del self._prompts[sequence]
            self._decoding[sequence] = min(sequence.most_tokens, self.limits.max_model_len)
        self._steps_in_flight += bool(scheduled)
        self.admit()
        return scheduled

    def commit(self, scheduled: Scheduled, outputs: Iterable[Settled | RequestError]) -> None:
        self._steps_in_flight -= 1
        for (sequence, tokens), output in zip(scheduled.items(), outputs, strict=True):
            sequence.in_flight -= tokens
            if sequence.ended:
                self._release(sequence)
            elif isinstance(output, RequestError):
                self._end(sequence, output)
            else:
                self.cache.advance(sequence, sequence.computed + tokens)
                if output and sequence.append(output, self._decoding.get(sequence, 0)):
                    self._end(sequence, None)
                sequence.on_change()
        self.admit()

    @property
    def _places(self) -> int:
        return self.limits.max_num_seqs - len(self._decoding)

    def _choose(self) -> Scheduled:
        # A stream that resumes keeps its place while its KV is on the way. Prompts may use the
        # place until they would sample, since the stream may be waiting for their embedding space.
        places = self._places
        prompts = [s for s in self._prompts if s.runnable > 0 or s.is_stream]
        prompts.sort(key=lambda s: s.rank)
        prompts[places:] = [s for s in prompts[places:] if not s.may_sample]
        ready = [s for s in prompts if s.runnable > 0][:places]
        alone = [s for s in ready if s.ticket.alone][:1]

        decoding = () if alone else self._decoding.items()
        scheduled = {
            s: 1
            for s, most in decoding
            if (planned := s.computed + s.in_flight) < s.allowed and planned + 1 < most
        }
        budget = self.limits.max_num_batched_tokens - len(scheduled)
        for sequence in alone or ready:
            if budget > 0:
                scheduled[sequence] = sequence.chunk_len(budget)
                budget -= scheduled[sequence]
        return scheduled

    def _has_place(self, sequence: Sequence) -> bool:
        """A prompt that waits for the encoder takes none, or pictures would hold up all text."""
        ahead = (s for s in self._prompts if s.rank <= sequence.rank)
        lent = sum(s in self._decoding for s in self._extras_behind(sequence))
        return sum(s.is_stream or not s.awaits_encoder for s in ahead) < self._places + lent

    def _extras_behind(self, sequence: Sequence) -> list[Sequence]:
        return [] if sequence.extra else [s for s in self._shares.extras if s.admitted]

    def _take_places_from_extras(self) -> None:
        wanted = sum(not s.extra and s.runnable > 0 for s in self._prompts)
        while wanted > self._places and (extras := self._shares.extras & self._decoding.keys()):
            self._preempt_last(extras)

    def _newcomers_behind(self, stream: Sequence) -> list[Sequence]:
        younger = (s for s in self._prompts if s.rank > stream.rank)
        return [s for s in younger if not s.is_stream and not s.in_flight]

    def _preempt_last(self, sequences: Iterable[Sequence]) -> None:
        self.preemptions += 1
        self._end(max(sequences, key=lambda s: s.rank), Preempted("the worker is full"))

    def _end(self, sequence: Sequence, error: RequestError | None) -> None:
        if sequence.ended:
            return
        sequence.ended, sequence.error = True, error
        if sequence.admitted:
            del (self._decoding if sequence in self._decoding else self._prompts)[sequence]
            self.cache.finish(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)
        if (heir := self._shares.leave(sequence)) and not heir.admitted:
            self.waiting.sort(key=lambda s: s.rank)
        sequence.on_change()

    def _release(self, sequence: Sequence) -> None:
        if sequence.in_flight:
            self._ending.add(sequence)
        else:
            self._ending.discard(sequence)
            self.cache.release(sequence)
