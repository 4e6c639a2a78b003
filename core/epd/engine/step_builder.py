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
from epd.engine.step import NO_DECODES, Chunk, Decodes, FirstToken, Mask, Step
from epd.errors import RequestError
from epd.status import reportable

log = logging.getLogger(__name__)


class StepBuilder:
    def __init__(
        self, max_num_seqs: int, block_size: int, fail: Callable[[Sequence, RequestError], None]
    ) -> None:
        """`fail` ends a sequence whose grammar cannot go on."""
        self._block_size = block_size
        self._fail = fail
        self._mask_thread = ThreadPoolExecutor(1, "masks")
        self._seats: dict[Sequence, int] = {}
        self._free_seats = list(range(max_num_seqs))
        # By seat, what a token's index must be added to for its position, and its output length.
        self._position_shifts = np.zeros(max_num_seqs, np.int64)
        self._output_shifts = np.zeros(max_num_seqs, np.int64)

    async def build(self, scheduled: Scheduled) -> Step:
        """Call it before the next commit. It yields to other tasks only if there is a grammar."""
        masks = await self._masks(scheduled)
        sequences = list(scheduled)
        seats = [seat for seat in map(self._seats.get, sequences) if seat is not None]
        seated, prompts = sequences[: len(seats)], sequences[len(seats) :]
        if len(seats) < len(self._seats):
            self._vacate([s for s in self._seats if s.ended and s not in scheduled])
        decodes = self._decodes(seated, np.array(seats), masks) if seats else NO_DECODES
        chunks = [self._chunk(s, scheduled[s], masks.get(s)) for s in prompts]
        return Step(decodes, tuple(chunks))

    def _decodes(
        self, sequences: list[Sequence], seats: NDArray[np.int64], masks: dict[Sequence, Mask]
    ) -> Decodes:
        size = self._block_size
        indexes = np.array([s.computed + s.in_flight - 1 for s in sequences])
        in_table = list(zip(sequences, (indexes // size).tolist(), strict=True))
        decodes = Decodes(
            seats,
            indexes,
            indexes + self._position_shifts[seats],
            indexes + self._output_shifts[seats],
            np.array([s.block_table[block] for s, block in in_table]),
            [s.sampling for s in sequences if s.sampling],
            list(map(masks.get, sequences)) if masks else (),
        )
        if sequences[0].window_table:
            return decodes._replace(
                window_blocks=np.array([s.window_table[b] for s, b in in_table])
            )
        if sequences[0].next_states:
            slots = np.array(
                [(s.state_at(s.planned - 1), s.state_at(s.planned)) for s in sequences]
            )
            return decodes._replace(states=slots[:, 0], next_states=slots[:, 1])
        return decodes

    def _chunk(self, sequence: Sequence, tokens: int, mask: Mask | None) -> Chunk:
        plan, end = sequence.plan, sequence.planned
        start = end - tokens
        media = tuple(
            (span, tuple(sequence.embeddings[unit.key] for unit in span.units))
            for span in plan.spans_within(start, end)
        )
        first_token = None
        if sequence.sampling and end == len(plan.tokens):
            seat = self._seat(sequence)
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

    def _vacate(self, ended: list[Sequence]) -> None:
        """A step in flight may still use their seats, but the device runs steps in order."""
        self._free_seats += map(self._seats.pop, ended)

    def _seat(self, sequence: Sequence) -> int:
        """There is one, since a sequence that samples keeps its place until it ends."""
        self._seats[sequence] = seat = self._free_seats.pop()
        self._position_shifts[seat] = sequence.plan.next_position - len(sequence.plan.tokens)
        self._output_shifts[seat] = 1 - sequence.prompt_len
        return seat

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
