"""The immutable values that describe a sequence. protos/epd/v1/plan.proto explains the fields."""

import bisect
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from epd.errors import InvalidRequest
from epd.thinking import Thinking

MAX_LOGPROBS = 20


@dataclass(frozen=True)
class Unit:
    key: bytes
    rows: int


@dataclass(frozen=True)
class Span:
    start: int
    length: int
    units: tuple[Unit, ...]
    recipe: tuple[int, ...] = ()

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True, eq=False)
class Plan:
    fingerprint: bytes
    cache_salt: str
    tokens: tuple[int, ...]
    positions: NDArray[np.int32]  # [tokens, axes]
    spans: tuple[Span, ...] = ()
    history_len: int = 0

    def __post_init__(self) -> None:
        if not self.tokens:
            raise InvalidRequest("the prompt is empty")
        end = 0
        for span in self.spans:
            if span.start < end or span.length < 1 or not span.units:
                raise InvalidRequest("spans must be in order, apart and not empty")
            end = span.end
        if end >= len(self.tokens):
            raise InvalidRequest("the prompt must not end with a media token")

    @cached_property
    def next_position(self) -> int:
        """The rotary position, on every axis, of the token after the last."""
        return int(self.positions.max()) + 1

    def positions_of(self, start: int, end: int) -> NDArray[np.int32]:
        """Positions of the tokens `start` to `end`, which may reach into generated text."""
        known, axes = self.positions.shape
        if end <= known:
            return self.positions[start:end]
        shift = self.next_position - known
        later = np.arange(max(start, known) + shift, end + shift, dtype=np.int32)
        rows = later[:, None].repeat(axes, axis=1)
        return rows if start >= known else np.concatenate([self.positions[start:], rows])

    def extended(self, generated: Sequence[int]) -> "Plan":
        tokens = (*self.tokens, *generated)
        return replace(self, tokens=tokens, positions=self.positions_of(0, len(tokens)))

    def check_two_way_spans(self, longest: int) -> None:
        """A span's first rows see its last, so its first block's key must settle all of them."""
        for span in self.spans:
            if span.length > longest:
                raise InvalidRequest(f"a span of this model has at most {longest} tokens")
            steps = np.diff(self.positions[span.start : span.end], axis=0)
            if len(set(self.tokens[span.start : span.end])) > 1 or (steps != 1).any():
                raise InvalidRequest(
                    "a span of this model repeats one token, at positions in a row"
                )

    def spans_within(self, start: int, end: int) -> Iterator[Span]:
        """The spans that overlap the tokens `start` to `end`."""
        index = bisect.bisect_right(self.spans, start, key=lambda span: span.end)
        while index < len(self.spans) and self.spans[index].start < end:
            yield self.spans[index]
            index += 1

    def units_from(self, start: int) -> list[Unit]:
        """The units that the tokens from `start` on read, in prompt order, each once."""
        spans = self.spans_within(start, len(self.tokens))
        return list(dict.fromkeys(unit for span in spans for unit in span.units))


def text_positions(length: int, axes: int = 1) -> NDArray[np.int32]:
    return np.arange(length, dtype=np.int32)[:, None].repeat(axes, axis=1)


@dataclass(frozen=True)
class Ticket:
    id: str = ""
    priority: int = 0
    arrival_ns: int = 0
    resumed: bool = False
    alone: bool = False
    request: str = ""
    priority_step_s: float = 0.0

    @property
    def rank(self) -> tuple[int, int, int, str]:
        """The lowest is served first, and the highest is preempted first."""
        priority, arrival_ns = self.priority, self.arrival_ns
        if 0 < self.priority_step_s < math.inf:
            # A logarithm keeps any two priorities in order, and bounds the wait of the last.
            steps = math.copysign(math.log2(1 + abs(priority)), priority)
            priority, arrival_ns = 0, arrival_ns + round(steps * self.priority_step_s * 1e9)
        return priority, arrival_ns, len(self.id), self.id  # choice 9 comes before choice 10


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    choice: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop_token_ids: tuple[int, ...] = ()
    logprobs: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    grammar: str = ""
    thinking: Thinking | None = None
    prediction: tuple[int, ...] = ()  # which changes only the speed

    def __post_init__(self) -> None:
        valid = {
            "max_tokens": self.max_tokens >= 1,
            "temperature": 0 <= self.temperature < math.inf,
            "top_p": 0 < self.top_p <= 1,
            "min_p": 0 <= self.min_p <= 1,
            "presence_penalty": math.isfinite(self.presence_penalty),
            "frequency_penalty": math.isfinite(self.frequency_penalty),
            "repetition_penalty": 0 < self.repetition_penalty < math.inf,
            "logprobs": (self.logprobs or 0) <= MAX_LOGPROBS,
            "logit_bias": all(map(math.isfinite, self.logit_bias.values())),
            "stop_token_ids": bool(self.stop_token_ids) or not self.grammar,
        }
        for name, ok in valid.items():
            if not ok:
                raise InvalidRequest(f"{name} is out of range: {getattr(self, name)}", name)

    @cached_property
    def has_penalties(self) -> bool:
        return (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0, 0, 1)

    def check_tokens(self, vocabulary: int) -> None:
        check_tokens(self.logit_bias, vocabulary, "logit_bias")
        check_tokens(self.stop_token_ids, vocabulary, "stop_token_ids")
        check_tokens(self.prediction, vocabulary, "prediction")
        if self.thinking:
            check_tokens(self.thinking.opening + self.thinking.closing, vocabulary, "thinking")


def check_tokens(tokens: Collection[int], vocabulary: int, param: str) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise InvalidRequest(f"{param}: token ids must be from 0 to {vocabulary - 1}", param)
