"""Adds proposed tokens to the steps that the scheduler chose, and takes the wrong ones out again.

The scheduler commits such a step as if it had chosen just the tokens that were kept. So no cache
ever hears of the others.
"""

import time
from collections.abc import Iterable
from typing import cast

from epd.device.executor import StepResult
from epd.engine.scheduler import Scheduled, Scheduler
from epd.engine.sequence import Sequence, Verdict
from epd.engine.speculation.control import Control
from epd.engine.speculation.proposer import Proposer
from epd.engine.speculation.proposing import Proposing, shorten
from epd.engine.step import Output, Sample, Settled
from epd.errors import RequestError
from epd.telemetry.counters import Counters

Commit = tuple[Scheduled, Iterable[Settled | RequestError]]


class NoSpeculator:
    """The engine's seam, and what it does with `--no-speculation`."""

    def extend(self, scheduled: Scheduled) -> Scheduled:
        """The step to run in place of the one that was just scheduled."""
        return scheduled

    def settle(self, scheduled: Scheduled, result: StepResult[Output]) -> Commit:
        """What to commit of a step that has answered. The commit must follow at once."""
        return scheduled, cast(Iterable[Settled | RequestError], result.outputs)

    async def follow(self, stepped: Scheduled) -> None:
        """Find proposals for the next step. Call it after the commit, and before the masks."""

    def release(self, sequence: Sequence) -> None:
        """It has ended."""


class Speculator(NoSpeculator):
    def __init__(
        self,
        scheduler: Scheduler,
        proposers: Iterable[Proposer],
        vocabulary: int,
        counters: Counters,
        control: Control | None = None,
    ) -> None:
        self._cache = scheduler.cache
        self._counters = counters
        self._control = control or Control()
        self._proposing = Proposing(proposers, self._control, scheduler.limits, vocabulary)
        self._unseated: set[Sequence] = set()  # by a step with proposed tokens
        self._followed_s = 0.0

    def extend(self, scheduled: Scheduled) -> Scheduled:
        batch = list(scheduled)
        # A step with a prompt is bound by arithmetic already.
        has_prompt = any(s.planned <= len(s.plan.tokens) for s in batch)
        for sequence in self._proposing.cut(batch, 0 if has_prompt else None):
            assert sequence.proposal is not None
            shorten(sequence, lent := self._cache.lend(sequence, len(sequence.proposal.tokens)))
            sequence.in_flight += lent
            scheduled[sequence] += lent
        for sequence in [s for s in batch if s.proposal or s in self._unseated]:
            scheduled[sequence] = scheduled.pop(sequence)  # after those with a seat
            (self._unseated.add if sequence.proposal else self._unseated.discard)(sequence)
        return scheduled

    def settle(self, scheduled: Scheduled, result: StepResult[Output]) -> Commit:
        if all(sequence.samples for sequence in scheduled):
            # By the wall, which also shows the masks' time and that of an idle device. A far
            # longer wait had some other cause.
            elapsed_s = min(time.perf_counter() - self._followed_s, 2 * result.elapsed_s)
            proposed = sum(scheduled.values()) - len(scheduled)
            self._control.measure(len(scheduled), proposed, elapsed_s)
        kept, outputs = dict(scheduled), list(result.outputs)
        for number, (sequence, output) in enumerate(zip(scheduled, outputs, strict=True)):
            if sequence in self._cache.borrowers and scheduled[sequence] > 1:
                accepted = 0
                if isinstance(output, list):
                    accepted = 0 if sequence.ended else self._accept(sequence, output)
                    outputs[number] = output[accepted]
                kept[sequence] = 1 + accepted
                sequence.in_flight -= scheduled[sequence] - kept[sequence]
                self._cache.take_back(sequence)
            elif isinstance(output, Sample):
                self._proposing.judge(sequence, [output.token])
            sequence.proposal = None
        return kept, cast(Iterable[Settled | RequestError], outputs)

    async def follow(self, stepped: Scheduled) -> None:
        batch = [sequence for sequence in stepped if not sequence.ended]
        if batch and all(sequence.samples for sequence in batch):
            await self._proposing.propose(batch)
        self._followed_s = time.perf_counter()

    def release(self, sequence: Sequence) -> None:
        self._unseated.discard(sequence)
        self._proposing.release(sequence)

    def _accept(self, sequence: Sequence, samples: list[Sample]) -> int:
        """Give it the samples that were proposed. Returns their count: the next is its own too."""
        assert sequence.proposal is not None
        proposer, proposed = sequence.proposal.proposer, sequence.proposal.tokens
        accepted = 0
        while accepted < len(proposed) and samples[accepted].token == proposed[accepted]:
            sequence.verdicts[len(sequence.samples)] = Verdict(proposer)
            sequence.append(samples[accepted], sequence.most_tokens)
            accepted += 1
        if rejected := len(proposed) - accepted:
            sequence.verdicts[len(sequence.samples)] = Verdict(proposer, rejected)
        self._proposing.judge(sequence, [sample.token for sample in samples[: accepted + 1]])
        self._counters.proposals += 1
        self._counters.proposed_tokens += len(proposed)
        self._counters.accepted_tokens += accepted
        return accepted
