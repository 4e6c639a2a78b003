"""Which tokens a grammar allows next. The state follows from the tokens."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from epd.errors import InvalidRequest
from epd.plan import Sampling


class Matcher:
    """A `Constraint`. A stop token is allowed where the grammar may end."""

    def __init__(
        self, matcher: LLMatcher, end_token: int, sampling: Sampling, vocabulary: int
    ) -> None:
        self._matcher = matcher
        self._end_token = end_token
        self._mask_bytes = -(-vocabulary // 8)
        self._sampling = sampling
        self._consumed = 0

    def allowed(self, tokens: Sequence[int], start: int, skipped: int = 0) -> NDArray[np.uint8]:
        """The grammar begins after the first `skipped` tokens of the output."""
        new = list(tokens[start + skipped + self._consumed :])
        if new:
            self._matcher.consume_tokens(new)
            self._consumed += len(new)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        if self._matcher.is_error():
            raise InvalidRequest(f"the grammar cannot be followed: {self._matcher.get_error()}")

        byte, bit = divmod(self._end_token, 8)
        may_end = bits[byte] >> bit & 1
        bits[byte] &= ~np.uint8(1 << bit)
        if may_end and (len(tokens) - start >= self._sampling.min_tokens or not bits.any()):
            for token in self._sampling.stop_token_ids:
                bits[token // 8] |= 1 << token % 8
        return bits[: self._mask_bytes]
