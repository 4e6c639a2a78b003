"""Freezes what the scheduler chose into a `Step`."""

from array import array
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from epd.engine.scheduler import Scheduled
from epd.engine.seats import Seats
from epd.engine.sequence import Proposal, Sequence
from epd.engine.step import Chunk, FirstToken, Scored, Step


class StepBuilder:
    def __init__(
        self, max_num_seqs: int, block_size: int, adapters: Mapping[bytes, int] | None = None
    ) -> None:
        """`adapters` has the number of each LoRA adapter, by the fingerprint of its plans."""
        self._adapters = adapters or {}
        self._seats = Seats(max_num_seqs, block_size)

    def build(self, scheduled: Scheduled) -> Step:
        """Call it once for each step, before the next commit."""
        proposing = [s for s in scheduled if s.proposal]
        self._seats.vacate(proposing)
        decodes = self._seats.next_decodes(scheduled)
        sequences, count = list(scheduled), len(decodes.seats)
        if [s for s in sequences[:count] if s.mask is not None]:
            decodes = decodes._replace(masks=[s.mask for s in sequences[:count]])
        chunks = tuple(self._chunk(s, scheduled[s]) for s in sequences[count:])
        self._seats.vacate(proposing)
        return Step(decodes, chunks)

    def _chunk(self, sequence: Sequence, tokens: int) -> Chunk:
        plan, end = sequence.plan, sequence.planned
        start = end - tokens
        media = tuple(
            (span, tuple(sequence.embeddings[unit.key] for unit in span.units))
            for span in plan.spans_within(start, end)
        )
        first_token, proposal = None, sequence.proposal or Proposal()
        if (sampling := sequence.sampling) and end >= len(sequence.tokens):
            first_token = FirstToken(
                sampling,
                self._seats.take(sequence),
                tuple(sequence.tokens) if sampling.has_penalties else (),
                sequence.output_len,
                sequence.mask,
                proposal.tokens,
                proposal.masks,
            )
        return Chunk(
            start,
            (*sequence.tokens[start:end], *proposal.tokens),
            plan.positions_of(start, end),
            _frozen(sequence.block_table),
            media,
            first_token,
            sequence.state_at(start),
            tuple(item for item in sequence.next_states.items() if item[0] > start),
            _frozen(sequence.window_table) if sequence.window_table else None,
            _scored(sequence, start, end),
            self._adapters.get(plan.fingerprint, 0),
        )


def _scored(sequence: Sequence, start: int, end: int) -> Scored | None:
    if (scoring := sequence.scoring) is None:
        return None
    indexes = scoring.indexes(sequence.plan, start + 1, end + 1)
    following = np.array(sequence.plan.tokens[start + 1 : end + 1], np.int32)
    return Scored(indexes, following[indexes - start - 1], scoring.top) if len(indexes) else None


def _frozen(table: "array[int]") -> NDArray[np.int32]:
    return np.frombuffer(table.tobytes(), np.int32)
