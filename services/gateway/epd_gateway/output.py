"""What the pipeline answers, whichever API carries it.

The values that are made for each token are named tuples, the quickest frozen value to make.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from epd.v1 import decode_pb2

FinishReason = Literal["stop", "length", "tool_calls"]


class Token(NamedTuple):
    """As a decode worker made it."""

    position: int  # in the output
    token: int
    finish_reason: decode_pb2.FinishReason.ValueType = decode_pb2.FINISH_REASON_UNSPECIFIED
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Started:
    """The first output: the request is valid, and these are its prompts."""

    prompts: tuple[tuple[int, ...], ...]
    expected_tokens: int = 0  # in all its choices; more may come only if it set no max_tokens


@dataclass(frozen=True)
class Progress:
    """Units that are cached are never encoded, so the first token may come before the total."""

    units_encoded: int
    units: int


@dataclass(frozen=True)
class CallDelta:
    """A piece of a tool call. The first has its id and name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class Delta(NamedTuple):
    """One token of one choice. The choices of prompt `i` are numbered from `i * n`."""

    choice: int
    token: int
    text: str
    tool_calls: tuple[CallDelta, ...]
    logprob: float | None
    top_logprobs: tuple[tuple[int, float], ...]
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the request's stop string or token that ended the choice
    reasoning: str | None = None  # None unless the token is one of the model's thinking


Output = Started | Progress | Delta


@dataclass(frozen=True)
class TimelineEntry:
    """A worker's part in a request. Times count from the request's arrival."""

    stage: str
    worker: str
    start_s: float
    end_s: float
    note: str


@dataclass(frozen=True)
class Summary:
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int | None  # None where thinking is not told from the answer
    cached_tokens: int
    units_encoded: int
    units_reused: int
    recoveries: int
    media_sizes: tuple[tuple[int, int], ...]  # width and height, as the model sees each item
    stage_seconds: dict[str, float]
    timeline: tuple[TimelineEntry, ...]  # of the first choice
