"""What the pipeline answers, whichever API carries it.

The values that are made for each token are named tuples, the quickest frozen value to make.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from epd.scoring import Scores, Scoring
from epd.v1 import decode_pb2

FinishReason = Literal["stop", "length", "tool_calls"]

NO_TOKEN = -1
"""In the one delta of a choice that generates nothing."""
LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot carry."""


class Token(NamedTuple):
    """As a decode worker made it."""

    position: int  # in the output
    token: int
    finish_reason: decode_pb2.FinishReason.ValueType = decode_pb2.FINISH_REASON_UNSPECIFIED
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    speculated: bool = False  # it was proposed and accepted


@dataclass(frozen=True)
class Origin:
    """What decides the reply, besides the request. It is the first output.

    It comes again, before any scores or deltas, if the request has to move to other workers.
    """

    system_fingerprint: str
    seeds: tuple[int, ...]  # one for each prompt

    def fields(self) -> dict[str, Any]:
        """As a reply names them, and as a request can give them back."""
        seed = self.seeds[0] if len(set(self.seeds)) == 1 else list(self.seeds)
        return {"system_fingerprint": self.system_fingerprint, "seed": seed}


@dataclass(frozen=True)
class Started:
    """The request is valid, and these are its prompts."""

    prompts: tuple[tuple[int, ...], ...]
    expected_tokens: int = 0  # in all its choices; more may come only if it set no max_tokens


@dataclass(frozen=True)
class Progress:
    """The two counts add up to `units` in the end, but the first token may come before that."""

    units_encoded: int
    units: int
    units_reused: int  # found in a cache so far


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


class ScoredToken(NamedTuple):
    """A token of a prompt. The first has no logprob, nor has a span's or one not asked for."""

    token: int
    logprob: float | None = None
    rank: int = 0
    top_logprobs: tuple[tuple[int, float], ...] = ()


class PromptScores:
    """The logprobs of one prompt, kept as arrays. It is an output once full, before its deltas."""

    def __init__(self, prompt: int, text: str, tokens: tuple[int, ...], scoring: Scoring) -> None:
        self.prompt = prompt
        self.text = text  # that is echoed
        self.tokens = tokens
        self.top = scoring.top
        self.next_index = self._start = scoring.start
        rows = len(tokens) - scoring.start
        self._ranks = np.zeros(rows, np.int32)  # 0 for a token that is not scored
        self._logprobs = np.empty((rows, 1 + scoring.top), np.float32)
        self._top_tokens = np.empty((rows, scoring.top), np.int32)

    @property
    def is_full(self) -> bool:
        return self.next_index == len(self.tokens)

    def add(self, scores: Scores) -> None:
        rows, logprobs = scores.indexes - self._start, (scores.logprobs, scores.top_logprobs)
        self._ranks[rows] = scores.ranks
        self._logprobs[rows] = np.fmax(np.column_stack(logprobs), LEAST_LOGPROB)
        self._top_tokens[rows] = scores.top_tokens
        self.next_index = int(scores.indexes[-1]) + 1

    def __iter__(self) -> Iterator[ScoredToken]:
        for row, token in enumerate(self.tokens, start=-self._start):
            if row < 0 or not (rank := self._ranks.item(row)):
                yield ScoredToken(token)
                continue
            logprob, *others = self._logprobs[row].tolist()
            top = tuple(zip(self._top_tokens[row].tolist(), others, strict=True))
            yield ScoredToken(token, logprob, rank, top)


Output = Origin | Started | Progress | PromptScores | Delta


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
    origin: Origin
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int | None  # None where thinking is not told from the answer
    accepted_prediction_tokens: int | None  # both are None without a prediction
    rejected_prediction_tokens: int | None
    speculated_tokens: int  # which varies with the workers' load
    cached_tokens: int
    units_encoded: int
    units_reused: int
    recoveries: int
    media_sizes: tuple[tuple[int, int], ...]  # width and height, as the model sees each item
    stage_seconds: dict[str, float]
    timeline: tuple[TimelineEntry, ...]  # of the first choice
