"""What the device is asked to compute, and what it answers.

These are plain values that point at no sequence. A step can be pickled, run twice, or built while
the one before it runs.

The chunk that samples a sequence's first token gives it a seat. There the device keeps its block
table, its token counts and its latest token, so a later step says only what is new, and need not
wait for that token to reach the host.

A chunk may also end in proposed tokens. It holds a seat for that step only, since the device does
not know how many of them will be kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epd.plan import Sampling, Span
from epd.scoring import Scores

NO_STATE = -1
NO_BLOCK = -1

Mask = NDArray[np.uint8]
"""A bit for each token id that a grammar allows, the lowest first."""


class FirstToken(NamedTuple):
    """How the token that follows a sequence's known ones is chosen."""

    sampling: Sampling
    seat: int
    history: tuple[int, ...] = ()  # all of the sequence's tokens, for its penalties
    output_len: int = 0  # how many of them are output
    mask: Mask | None = None
    proposed: tuple[int, ...] = ()  # the chunk's last tokens. A token is sampled after each too
    proposed_masks: tuple[Mask | None, ...] = ()  # for those, or empty without a constraint

    def rows(self) -> list["FirstToken"]:
        """One for each token that it samples, with the proposed tokens that come before that."""
        masks = self.mask, *(self.proposed_masks or [None] * len(self.proposed))
        sampling, seat, history, output_len = self[:4]
        return [
            FirstToken(sampling, seat, history, output_len + count, mask, self.proposed[:count])
            for count, mask in enumerate(masks)
        ]


class Scored(NamedTuple):
    """Tokens of a prompt whose logprobs are wanted. Each follows one of its chunk's tokens."""

    indexes: NDArray[np.int32]
    tokens: NDArray[np.int32]
    top: int


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence that has no seat."""

    start: int
    tokens: tuple[int, ...]
    positions: NDArray[np.int32]  # [tokens, axes]
    block_table: NDArray[np.int32]
    media: tuple[tuple[Span, tuple[Any, ...]], ...] = ()  # spans, with their units' embeddings
    first_token: FirstToken | None = None
    state: int = NO_STATE  # the slot with the recurrent state before the chunk, which it only reads
    next_states: tuple[tuple[int, int], ...] = ()  # lengths, and the slots for the states there
    window_table: NDArray[np.int32] | None = None  # with NO_BLOCK for those that it does not read
    scored: Scored | None = None  # never with a `first_token`
    adapter: int = 0  # its LoRA adapter's number in this worker, or 0 for the base model

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


_NONE: NDArray[np.int64] = np.empty(0, np.int64)


class Decodes(NamedTuple):
    """Seated sequences, each of which runs its latest token and samples the next.

    Every field has an entry for each sequence, or is empty if none has a use for it.
    """

    seats: NDArray[np.int64] = _NONE
    indexes: NDArray[np.int64] = _NONE  # of that token in its sequence
    positions: NDArray[np.int64] = _NONE  # its rotary position, on every axis
    output_lens: NDArray[np.int64] = _NONE  # with that token
    blocks: NDArray[np.int64] = _NONE  # where its KV goes
    samplings: Sequence[Sampling] = ()
    masks: Sequence[Mask | None] = ()
    window_blocks: NDArray[np.int64] = _NONE
    states: NDArray[np.int64] = _NONE  # the slot that it reads
    next_states: NDArray[np.int64] = _NONE  # and the one that it writes


NO_DECODES = Decodes()


@dataclass(frozen=True)
class Step:
    """Its items are the decodes and then the chunks."""

    decodes: Decodes = NO_DECODES
    chunks: tuple[Chunk, ...] = ()

    def __len__(self) -> int:
        return len(self.decodes.seats) + len(self.chunks)

    @property
    def tokens(self) -> int:
        return len(self.decodes.seats) + sum(len(chunk.tokens) for chunk in self.chunks)

    @property
    def samples(self) -> bool:
        return len(self.decodes.seats) > 0 or any(chunk.first_token for chunk in self.chunks)

    @property
    def scores(self) -> bool:
        return any(chunk.scored for chunk in self.chunks)

    def halves(self) -> list["Step"]:
        middle = len(self) // 2
        return [self._part(0, middle), self._part(middle, len(self))] if middle else []

    def _part(self, start: int, end: int) -> "Step":
        count = len(self.decodes.seats)
        decodes = Decodes._make(column[start:end] for column in self.decodes)
        return Step(decodes, self.chunks[max(start - count, 0) : max(end - count, 0)])


class Sample(NamedTuple):
    """The output of a decode, or of a chunk that has a `first_token`."""

    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


Settled = Sample | Scores | None
"""What a step adds to a sequence."""

Output = Settled | list[Sample]
"""Of one of a step's items. A chunk with proposed tokens has a sample for each of its rows."""
