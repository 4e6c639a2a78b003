"""Freezes what the scheduler chose into a `Step`."""

import asyncio
import logging
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from epd.engine.scheduler import Scheduled
from epd.engine.sequence import Sequence
from epd.engine.step import NO_PENALTY, Chunk, History, NextToken, Step
from epd.errors import RequestError
from epd.status import reportable

log = logging.getLogger(__name__)

Mask = NDArray[np.uint8]


class StepBuilder:
    def __init__(self, max_num_seqs: int, fail: Callable[[Sequence, RequestError], None]) -> None:
        """`fail` ends a sequence whose grammar cannot go on."""
        self._fail = fail
        self._mask_thread = ThreadPoolExecutor(1, "masks")
        self._count_rows: dict[Sequence, int] = {}
        self._free_rows = list(range(max_num_seqs))

    async def build(self, scheduled: Scheduled) -> Step:
        """Yields to other tasks only if a sequence has a grammar."""
        masks = await self._masks(scheduled)
        return Step(tuple([self._chunk(s, end, masks.get(s)) for s, end in scheduled.items()]))

    def _chunk(self, sequence: Sequence, end: int, mask: Mask | None) -> Chunk:
        start, plan = sequence.computed, sequence.plan
        media = tuple(
            (span, tuple(sequence.embeddings[unit.key] for unit in span.units))
            for span in plan.spans_within(start, end)
        )
        return Chunk(
            start,
            tuple(sequence.tokens[start:end]),
            plan.positions_of(start, end),
            _frozen(sequence.block_table),
            media,
            self._next_token(sequence, mask) if end == len(sequence.tokens) else None,
            sequence.state,
            tuple(sequence.next_states.items()),
            _frozen(sequence.window_table) if sequence.window_table else None,
        )

    def _next_token(self, sequence: Sequence, mask: Mask | None) -> NextToken:
        sampling, position = sequence.sampling, sequence.output_len
        assert sampling is not None
        if not sampling.has_penalties or sequence.ended:
            return NextToken(sampling, position, mask, NO_PENALTY)
        if sequence in self._count_rows:
            return NextToken(sampling, position, mask, self._count_rows[sequence])
        tokens, prompt_len = sequence.tokens, sequence.prompt_len
        history = History(tuple(tokens[:prompt_len]), tuple(tokens[prompt_len:]))
        return NextToken(sampling, position, mask, self._take_count_row(sequence), history)

    def _take_count_row(self, sequence: Sequence) -> int:
        """There is one, since a sequence that has sampled keeps its place until it ends."""
        for ended in [s for s in self._count_rows if s.ended]:
            self._free_rows.append(self._count_rows.pop(ended))
        self._count_rows[sequence] = row = self._free_rows.pop()
        return row

    async def _masks(self, scheduled: Scheduled) -> dict[Sequence, Mask | None]:
        wanted = [s for s, end in scheduled.items() if s.constraint and end == len(s.tokens)]
        if not wanted:
            return {}
        # No sequence in a step gains a token before the commit, so the thread may read them.
        loop = asyncio.get_running_loop()
        results = await loop.run_in_executor(self._mask_thread, lambda: list(map(_mask, wanted)))
        masks = {}
        for sequence, result in zip(wanted, results, strict=True):
            if isinstance(result, RequestError):
                self._fail(sequence, result)
            else:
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
