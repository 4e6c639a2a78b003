"""Which tokens a grammar allows next. The state follows from the tokens."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from epd.errors import InvalidRequest
from epd.plan import Sampling
from epd_decode.look_ahead import LookingAhead

_LIKELY_BYTES = 64
"""Enough of a forced text to tell its first token."""


class Matcher(LookingAhead):
    """A `Constraint`. A stop token is allowed where the grammar may end."""

    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, sampling: Sampling, vocabulary: int
    ) -> None:
        super().__init__(sampling)
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._mask_bytes = -(-vocabulary // 8)
        self._consumed = 0
        self._bitmask = b""  # after the consumed tokens, once it has been asked for

    def allowed(self, tokens: Sequence[int], start: int, skipped: int = 0) -> NDArray[np.uint8]:
        """The grammar begins after the first `skipped` tokens of the output."""
        new = list(tokens[start + skipped + self._consumed :])
        if new:
            self._matcher.consume_tokens(new)
            self._consumed += len(new)
        if new or not self._bitmask:
            self._bitmask = self._matcher.compute_bitmask()
        bits = np.frombuffer(self._bitmask, np.uint8).copy()
        if self._matcher.is_error():
            raise InvalidRequest(f"the grammar cannot be followed: {self._matcher.get_error()}")

        byte, bit = divmod(self._tokenizer.eos_token, 8)
        may_end = bits[byte] >> bit & 1
        bits[byte] &= ~np.uint8(1 << bit)
        if may_end and (len(tokens) - start >= self._sampling.min_tokens or not bits.any()):
            for token in self._sampling.stop_token_ids:
                bits[token // 8] |= 1 << token % 8
        return bits[: self._mask_bytes]

    def likely(self) -> int | None:
        forced = self._matcher.compute_ff_bytes()[:_LIKELY_BYTES]
        return next(iter(self._tokenizer.tokenize_bytes(forced)), None) if forced else None

    def copy(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other
