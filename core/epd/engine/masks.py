"""Works out which tokens may come next, off the steps' path.

A mask is an input of its sequence, as an embedding is. A sequence sits out the steps for which its
mask is late, so a slow grammar delays only itself.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import PriorityQueue

from epd import host
from epd.engine.sequence import Proposal, Sequence
from epd.engine.speculation.proposer import GRAMMAR
from epd.engine.step import Mask
from epd.errors import InvalidRequest, RequestError
from epd.status import reportable

log = logging.getLogger(__name__)

Outcomes = list[tuple[Sequence, Mask | RequestError | None, Proposal | None]]

_LEAST_WAIT_S = 0.002
_WAIT_PER_STEP = 0.25
"""The next step waits for quick masks, for up to this part of the last one's time."""

_QUICK_MASK_S = 0.005
_SPARE_MASKS = 10
"""A grammar is quick for as long as its masks have taken that each, with these to spare."""


class Masks:
    """Quick grammars share a thread. Slow ones share another, which gives way to all other work."""

    def __init__(
        self,
        timeout_s: float,
        wake: Callable[[], None],
        fail: Callable[[Sequence, RequestError], None],
    ) -> None:
        self._timeout_s = timeout_s
        self._wake = wake
        self._fail = fail
        self._quick_thread = ThreadPoolExecutor(1, "masks")
        self._slow_thread = ThreadPoolExecutor(1, "slow-masks", host.lower_thread_priority)
        self._slow: PriorityQueue[tuple[float, int, Sequence]] = PriorityQueue()
        self._numbers = itertools.count()

    async def follow(self, stepped: Iterable[Sequence], step_s: float) -> None:
        """Ask for the masks that a step's tokens call for, and give them a moment to come."""
        due = [s for s in stepped if s.constraint and s.samples and not s.ended]
        if quick := self.request(due):
            await asyncio.wait([quick], timeout=max(_WAIT_PER_STEP * step_s, _LEAST_WAIT_S))

    def request(self, sequences: Iterable[Sequence]) -> asyncio.Future[Outcomes] | None:
        """For their next tokens. Returns the work on the quick ones, if there are any."""
        quick = []
        for sequence in sequences:
            if (mean_s := _mean_mask_s(sequence)) <= _QUICK_MASK_S:
                quick.append(sequence)
            else:
                self._slow.put((mean_s, next(self._numbers), sequence))
                self._start(self._slow_thread, self._compute_least_slow)
        return self._start(self._quick_thread, partial(self._compute, quick)) if quick else None

    def _start(
        self, thread: ThreadPoolExecutor, work: Callable[[], Outcomes]
    ) -> asyncio.Future[Outcomes]:
        future = asyncio.get_running_loop().run_in_executor(thread, work)
        future.add_done_callback(self._deliver)
        return future

    def _deliver(self, work: asyncio.Future[Outcomes]) -> None:
        for sequence, outcome, proposal in work.result():
            if isinstance(outcome, RequestError):
                self._fail(sequence, outcome)
            else:
                sequence.mask, sequence.allowed = outcome, len(sequence.tokens)
                sequence.proposal = proposal
        self._wake()

    def _compute_least_slow(self) -> Outcomes:
        return self._compute([self._slow.get_nowait()[-1]])

    def _compute(self, sequences: list[Sequence]) -> Outcomes:
        # A sequence gains no token until it has its mask, so a thread may read it.
        masks = ((s, self._mask(s)) for s in sequences if not s.ended)
        return [(s, m, None if isinstance(m, RequestError) else _vetted(s)) for s, m in masks]

    def _mask(self, sequence: Sequence) -> Mask | RequestError | None:
        assert sequence.constraint is not None
        started_s = time.thread_time()  # which a busy machine does not stretch
        try:
            mask = sequence.constraint.allowed(sequence.tokens, sequence.prompt_len)
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("A grammar failed")
            return reportable(error, "following the grammar")
        elapsed_s = time.thread_time() - started_s
        sequence.masks_s += elapsed_s
        if elapsed_s > self._timeout_s:
            return InvalidRequest(
                f"the grammar took more than {self._timeout_s:g} s for one token "
                "(--mask-timeout-s); make it less ambiguous, or use longer terminals"
            )
        return mask


def _mean_mask_s(sequence: Sequence) -> float:
    return sequence.masks_s / (len(sequence.samples) + _SPARE_MASKS)


def _vetted(sequence: Sequence) -> Proposal | None:
    """What the constraint makes of the sequence's proposal, with a mask for each token.

    A slow grammar gets none, since masks that go unused would cost more than steps.
    """
    if not (proposal := sequence.proposal) or _mean_mask_s(sequence) > _QUICK_MASK_S:
        return None
    assert sequence.constraint is not None
    started_s = time.thread_time()
    try:
        tokens, masks = sequence.constraint.look_ahead(
            sequence.tokens, sequence.prompt_len, proposal.tokens, proposal.room
        )
    except Exception as error:  # which the sequence meets itself, if it ever gets there
        log.debug("A grammar could not look ahead: %r", error)
        return None
    finally:
        sequence.masks_s += time.thread_time() - started_s
    if tokens == proposal.tokens[: len(tokens)]:
        return proposal._replace(tokens=tokens, masks=masks)
    return Proposal(GRAMMAR, tokens, masks=masks)
