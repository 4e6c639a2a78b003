"""Proposes what a smaller model would say next (--speculative-model).

It samples with the sequence's own noise, so that two like models agree at any temperature. It reads
text only: a picture's tokens are left out. What it drafts is read again if it is accepted, so its
KV and recurrent state are only ever kept for known tokens, and nothing is rolled back.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from epd.device.base import Device
from epd.device.executor import Executor
from epd.engine import warm_up
from epd.engine.runner import Runner
from epd.engine.sequence import Sequence
from epd.engine.speculation.proposer import Guess
from epd.engine.speculation.proposing import MOST_TOKENS
from epd.engine.step import NO_STATE, Chunk, FirstToken, Output, Sample, Step
from epd.errors import RequestError
from epd.models.draft import STATES
from epd.plan import Sampling

_MOST_UNREAD = MOST_TOKENS + 1
"""With more tokens than a step can add, a sequence has to catch up before it gets a guess."""

_GRADES = 4
"""By the probability of the first drafted token."""


@dataclass
class _Copy:
    """A sequence as the draft model sees it."""

    seat: int
    sampling: Sampling
    tokens: list[int]
    seen: int  # how many of the sequence's tokens they stand for
    read: int = 0  # how many of them have KV
    state: int = NO_STATE  # the slot with the recurrent state after those
    blocks: list[int] = field(default_factory=list)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read


class Drafter:
    name = "draft"
    costly = True

    def __init__(self, runner: Runner, device: Device) -> None:
        assert runner.sampler is not None
        probe = partial(warm_up.run_smallest_step, runner)
        self.executor: Executor[Step, Output] = Executor("draft", device, runner.start, probe)
        self._stores, self._limits = runner.stores, runner.limits
        self._vocabulary = runner.sampler.vocabulary
        self._free_seats = list(range(runner.limits.max_num_seqs))
        self._free_blocks = list(range(runner.stores.kv.scratch_block))
        self._copies: dict[Sequence, _Copy] = {}

    async def propose(self, sequences: list[Sequence], most: int) -> list[Guess | None]:
        copies = {s: copy for s in sequences if (copy := self._follow(s))}
        guesses = {}
        if not most:
            await self._catch_up([copy for copy in copies.values() if copy.unread > _MOST_UNREAD])
        elif ready := {s: copy for s, copy in copies.items() if 0 < copy.unread <= _MOST_UNREAD}:
            guesses = dict(zip(ready, await self._draft(ready, most), strict=True))
        return [guesses.get(sequence) for sequence in sequences]

    def release(self, sequence: Sequence) -> None:
        """A step may still write its blocks, but nobody gets them before that step has ended."""
        if copy := self._copies.pop(sequence, None):
            self._free_seats.append(copy.seat)
            self._free_blocks += copy.blocks

    def _follow(self, sequence: Sequence) -> _Copy | None:
        """Its copy, up to date and with room for a proposal. None while others have the room."""
        copy, spans = self._copies.get(sequence), sequence.plan.spans
        length = len(sequence.tokens) - sum(span.length for span in spans) + MOST_TOKENS
        blocks = -(-length // self._stores.kv.block_size) - (len(copy.blocks) if copy else 0)
        fits = length <= self._limits.max_model_len and blocks <= len(self._free_blocks)
        if sequence.ended or not fits or not (copy or self._free_seats):
            self.release(sequence)
            return None
        if copy is None:
            copy = _Copy(self._free_seats.pop(), self._sampling(sequence), [], 0)
            self._copies[sequence] = copy
            for span in spans:
                copy.tokens += self._known(sequence.tokens[copy.seen : span.start])
                copy.seen = span.end
        copy.tokens += self._known(sequence.tokens[copy.seen :])
        copy.seen = len(sequence.tokens)
        copy.blocks += [self._free_blocks.pop() for _ in range(blocks)]
        return copy

    def _known(self, tokens: list[int]) -> list[int]:
        """Any token will do in place of one that only the larger model has."""
        return [token if token < self._vocabulary else 0 for token in tokens]

    def _sampling(self, sequence: Sequence) -> Sampling:
        sampling = sequence.sampling
        assert sampling is not None
        bias = {t: value for t, value in sampling.logit_bias.items() if t < self._vocabulary}
        stops = tuple(self._known(list(sampling.stop_token_ids)))
        return replace(sampling, logprobs=0, logit_bias=bias, stop_token_ids=stops)

    async def _catch_up(self, copies: list[_Copy]) -> None:
        """By one step, since the streams wait for it. A long prompt takes several calls."""
        chunks, budget = [], self._limits.max_num_batched_tokens
        for copy in copies:
            if count := min(copy.unread - 1, budget):
                chunks.append(self._read(copy, count))
                budget -= count
        if chunks:
            await self._run(chunks)

    async def _draft(self, copies: dict[Sequence, _Copy], most: int) -> list[Guess]:
        drafts: dict[Sequence, list[Sample]] = {sequence: [] for sequence in copies}
        for _ in range(most):
            chunks = [self._next(copies[s], s.output_len, draft) for s, draft in drafts.items()]
            for draft, sample in zip(drafts.values(), await self._run(chunks), strict=True):
                assert isinstance(sample, Sample)
                draft.append(sample)
        return [
            Guess(tuple(sample.token for sample in draft), _grade(draft[0]))
            for draft in drafts.values()
        ]

    def _next(self, copy: _Copy, output_len: int, draft: list[Sample]) -> Chunk:
        """The chunk that samples the token after `draft`."""
        tokens = [sample.token for sample in draft]
        if tokens:
            # Both slots are other than `copy.state`, which the next proposal starts from.
            before, after = (self._slot(copy, 1 + (len(tokens) + n) % 2) for n in (0, 1))
            before = before if len(tokens) > 1 else copy.state
            chunk = self._chunk(copy, copy.read + len(tokens) - 1, tokens[-1:], before, after)
        else:
            chunk = self._read(copy, copy.unread)
        history = (*copy.tokens, *tokens) if copy.sampling.has_penalties else ()
        first = FirstToken(copy.sampling, copy.seat, history, output_len + len(tokens))
        return chunk._replace(first_token=first)

    def _read(self, copy: _Copy, count: int) -> Chunk:
        """The chunk with its next known tokens, which then count as read."""
        start, before = copy.read, copy.state
        copy.read, copy.state = start + count, self._slot(copy, 1)
        return self._chunk(copy, start, copy.tokens[start : copy.read], before, copy.state)

    def _slot(self, copy: _Copy, offset: int) -> int:
        if not self._stores.states:
            return NO_STATE
        return copy.seat * STATES + (copy.state + offset) % STATES

    def _chunk(self, copy: _Copy, start: int, tokens: list[int], before: int, after: int) -> Chunk:
        end, table = start + len(tokens), np.array(copy.blocks, np.int32)
        return Chunk(
            start,
            tuple(tokens),
            np.arange(start, end, dtype=np.int32)[:, None],
            table,
            state=before,
            next_states=((end, after),) if self._stores.states else (),
            window_table=table if self._stores.window else None,  # sliding layers keep all
        )

    async def _run(self, chunks: list[Chunk]) -> tuple[object, ...]:
        self.executor.launch(Step(chunks=tuple(chunks)))
        outputs = (await self.executor.collect()).outputs
        for output in outputs:
            if isinstance(output, RequestError):
                raise output
        return outputs


def _grade(sample: Sample) -> int:
    assert sample.logprob is not None
    probability = math.exp(sample.logprob)
    return sum(probability * _GRADES >= grade for grade in range(1, _GRADES))
