"""What the device is asked to compute, and what it answers.

These are plain values that point at no sequence. A step can be pickled, run twice, or built while
another one runs. Those made for each token are named tuples, the quickest frozen value to make.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epd.plan import Sampling, Span

NO_PENALTY = -1
NO_STATE = -1
NO_BLOCK = -1


class History(NamedTuple):
    prompt: tuple[int, ...]
    output: tuple[int, ...]


class NextToken(NamedTuple):
    """How the token that follows a chunk is chosen."""

    sampling: Sampling
    position: int  # in the output
    mask: NDArray[np.uint8] | None = None  # a bit for each token id that the grammar allows
    count_row: int = NO_PENALTY  # where the device counts the sequence's tokens
    history: History | None = None
    """Fills that row anew. Without it, the row lacks only the chunk's last token."""


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    start: int
    tokens: tuple[int, ...]
    positions: NDArray[np.int32]  # [tokens, axes]
    block_table: NDArray[np.int32]
    media: tuple[tuple[Span, tuple[Any, ...]], ...] = ()  # spans, with their units' embeddings
    next_token: NextToken | None = None
    state: int = NO_STATE  # the slot with the recurrent state before the chunk, which it only reads
    next_states: tuple[tuple[int, int], ...] = ()  # lengths, and the slots for the states there
    window_table: NDArray[np.int32] | None = None  # with NO_BLOCK for those that it does not read

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Step:
    chunks: tuple[Chunk, ...]

    def halves(self) -> list["Step"]:
        middle = len(self.chunks) // 2
        return [Step(self.chunks[:middle]), Step(self.chunks[middle:])] if middle else []


class Sample(NamedTuple):
    """The output of a chunk that has a `next_token`. Any other's is None."""

    token: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
