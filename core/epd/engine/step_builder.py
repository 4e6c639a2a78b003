"""Freezes what the scheduler chose into a `Step`."""

import asyncio
import logging
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from epd.engine.scheduler import Scheduled
from epd.engine.seats import Seats
from epd.engine.sequence import Sequence
from epd.engine.step import Chunk, FirstToken, Mask, Step
from epd.errors import RequestError
from epd.status import reportable

log = logging.getLogger(__name__)


class StepBuilder:
    def __init__(
        self, max_num_seqs: int, block_size: int, fail: Callable[[Sequence, RequestError], None]
    ) -> None:
        """`fail` ends a sequence whose grammar cannot go on."""
        self._fail = fail
        self._mask_thread = ThreadPoolExecutor(1, "masks")
        self._seats = Seats(max_num_seqs, block_size)

    async def build(self, scheduled: Scheduled) -> Step:
        """Call it once for each step, before the next commit. It yields only for a grammar."""
        masks = await self._masks(scheduled)
        decodes = self._seats.next_decodes(scheduled)
        sequences, count = list(scheduled), len(decodes.seats)
        if masks:
            decodes = decodes._replace(masks=list(map(masks.get, sequences[:count])))
        chunks = [self._chunk(s, scheduled[s], masks.get(s)) for s in sequences[count:]]
        return Step(decodes, tuple(chunks))

    def _chunk(self, sequence: Sequence, tokens: int, mask: Mask | None) -> Chunk:
        plan, end = sequence.plan, sequence.planned
        start = end - tokens
        media = tuple(
            (span, tuple(sequence.embeddings[unit.key] for unit in span.units))
            for span in plan.spans_within(start, end)
        )
        first_token = None
        if sequence.sampling and end == len(plan.tokens):
            seat = self._seats.take(sequence)
            first_token = FirstToken(
                sequence.sampling, seat, plan.tokens, sequence.output_len, mask
            )
        return Chunk(
            start,
            plan.tokens[start:end],
            plan.positions[start:end],
            _frozen(sequence.block_table),
            media,
            first_token,
            sequence.state_at(start),
            tuple(item for item in sequence.next_states.items() if item[0] > start),
            _frozen(sequence.window_table) if sequence.window_table else None,
        )

    async def _masks(self, scheduled: Scheduled) -> dict[Sequence, Mask]:
        wanted = [s for s in scheduled if s.constraint and s.planned == len(s.tokens)]
        if not wanted:
            return {}
        # No sequence gains a token before the next commit, so the thread may read them.
        loop = asyncio.get_running_loop()
        results = await loop.run_in_executor(self._mask_thread, lambda: list(map(_mask, wanted)))
        masks = {}
        for sequence, result in zip(wanted, results, strict=True):
            if isinstance(result, RequestError):
                self._fail(sequence, result)
            elif result is not None:
                masks[sequence] = result
        return masks


def _frozen(table: "array[int]") -> NDArray[np.int32]:
    return np.frombuffer(table.tobytes(), np.int32)


def _mask(sequence: Sequence) -> Mask | RequestError | None:
    assert sequence.constraint is not None
    try:
        return sequence.constraint.allowed(sequence.tokens, sequence.prompt_len)
    except Exception as error:
        if not isinstance(error, RequestError):
            log.exception("A grammar failed")
        return reportable(error, "following the grammar")
