"""The logprobs of a prompt's own tokens. protos/epd/v1/prefill.proto explains the fields.

A token's logprob comes from the row of the token before it. So prefill, which runs all but a
plan's last token, passes every row that scoring needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from epd.errors import InvalidRequest
from epd.plan import MAX_LOGPROBS, Plan
from epd.v1 import prefill_pb2

_MESSAGE_ROWS = 256


@dataclass(frozen=True)
class Scoring:
    start: int
    top: int

    def __post_init__(self) -> None:
        if self.start < 1 or self.top > MAX_LOGPROBS:
            raise InvalidRequest(f"scoring needs a start from 1, and a top up to {MAX_LOGPROBS}")

    def reusable_len(self, plan: Plan) -> int:
        """The longest prefix whose KV may be a hit. A cache keeps no row to score from."""
        first = min(self.start, len(plan.tokens))
        while span := next(plan.spans_within(first, first + 1), None):
            first = span.end
        return first - 1

    def indexes(self, plan: Plan, start: int, end: int) -> NDArray[np.int32]:
        """Of the tokens `start` to `end`, those that are scored. A span's are only placeholders."""
        indexes = np.arange(start, end, dtype=np.int32)
        is_scored = indexes >= self.start
        for span in plan.spans_within(start, end):
            is_scored[max(span.start - start, 0) : span.end - start] = False
        return indexes[is_scored]


class Scores(NamedTuple):
    """A row for each of some tokens of a plan."""

    indexes: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32]
    top_tokens: NDArray[np.int32]  # [tokens, top]
    top_logprobs: NDArray[np.float32]  # [tokens, top]

    def to_protos(self) -> Iterator[prefill_pb2.Scores]:
        """Small ones, which a reader turns into arrays in little time and memory."""
        for start in range(0, len(self.indexes), _MESSAGE_ROWS):
            rows, columns = slice(start, start + _MESSAGE_ROWS), self._asdict().items()
            yield prefill_pb2.Scores(**{name: c[rows].ravel().tolist() for name, c in columns})

    @staticmethod
    def from_proto(message: prefill_pb2.Scores) -> "Scores":
        rows = len(message.indexes)
        return Scores(
            np.array(message.indexes, np.int32),
            np.array(message.logprobs, np.float32),
            np.array(message.ranks, np.int32),
            np.array(message.top_tokens, np.int32).reshape(rows, -1),
            np.array(message.top_logprobs, np.float32).reshape(rows, -1),
        )


def rows_at_a_time(vocabulary: int) -> int:
    """How many rows of logits a worker makes at once to score: 32 MiB at most."""
    return min(max((32 << 20) // (4 * vocabulary), 1), 256)
