"""Holds a reply's thinking to its budget, and its grammar back until the answer."""

import copy
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from epd.plan import Sampling
from epd.thinking import Part, ThinkingState
from epd_decode.look_ahead import LookingAhead
from epd_decode.matcher import Matcher


class ThinkingConstraint(LookingAhead):
    """A `Constraint`. Like the grammar's, its state follows from the tokens."""

    def __init__(self, sampling: Sampling, grammar: Matcher | None, vocabulary: int) -> None:
        assert sampling.thinking is not None
        super().__init__(sampling)
        self._thinking = sampling.thinking
        self._state = ThinkingState(sampling.thinking)
        self._grammar = grammar
        self._mask_bytes = -(-vocabulary // 8)
        self._consumed = 0
        self._before_answer = 0
        # A reply that owes an answer of some form must not end before it.
        stops = set(sampling.stop_token_ids) - {self._thinking.closing[0]}
        self._while_thinking = ~self._only(stops) if grammar else None

    def allowed(self, tokens: Sequence[int], start: int) -> NDArray[np.uint8] | None:
        """None allows every token, and spares the sampler a mask."""
        state = self._state
        for token in tokens[start + self._consumed :]:
            self._consumed += 1
            self._before_answer += state.push(token) is not Part.ANSWER

        if state.is_open:
            budget = self._thinking.budget
            if budget is not None and state.thought_tokens >= budget:
                return self._only((state.expected or self._thinking.closing)[:1])
            return self._while_thinking
        if self._grammar is None:
            return None
        if state.may_open:
            return self._grammar.allowed(tokens, start) | self._only(state.expected[:1])
        if state.expected:
            return self._only(state.expected[:1])
        return self._grammar.allowed(tokens, start, self._before_answer)

    def likely(self) -> int | None:
        is_answer = not (self._state.is_open or self._state.may_open)
        return self._grammar.likely() if self._grammar and is_answer else None

    def copy(self) -> Self:
        other = copy.copy(self)
        other._state = copy.copy(self._state)
        other._grammar = self._grammar and self._grammar.copy()
        return other

    def _only(self, tokens: Iterable[int]) -> NDArray[np.uint8]:
        bits = np.zeros(self._mask_bytes, np.uint8)
        for token in tokens:
            bits[token // 8] |= 1 << token % 8
        return bits
