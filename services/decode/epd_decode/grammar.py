"""Structured output: which tokens a grammar allows next. The state follows from the tokens."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

from epd.errors import InvalidRequest
from epd.models.family import Model
from epd.plan import Sampling

log = logging.getLogger(__name__)

_COMPILER_THREADS = 2
_END = "<|end of grammar|>"


class Matcher:
    """A `Constraint`. A stop token is allowed where the grammar may end."""

    def __init__(self, matcher: LLMatcher, end_token: int, sampling: Sampling) -> None:
        self._matcher = matcher
        self._end_token = end_token
        self._sampling = sampling
        self._consumed = 0

    def allowed(self, tokens: Sequence[int], start: int) -> NDArray[np.uint8]:
        new = list(tokens[start + self._consumed :])
        if new:
            self._matcher.consume_tokens(new)
            self._consumed += len(new)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        if self._matcher.is_error():
            raise InvalidRequest(f"the grammar cannot be followed: {self._matcher.get_error()}")

        byte, bit = divmod(self._end_token, 8)
        may_end = bits[byte] >> bit & 1
        bits[byte] &= ~np.uint8(1 << bit)
        if may_end and (self._consumed >= self._sampling.min_tokens or not bits.any()):
            for token in self._sampling.stop_token_ids:
                bits[token // 8] |= 1 << token % 8
        return bits


class Grammars:
    """Compiles on threads of its own, and llguidance releases the GIL, so streams flow on."""

    def __init__(self, model: Model) -> None:
        self._tokenizer = _load_tokenizer(model)
        self._threads = ThreadPoolExecutor(_COMPILER_THREADS, "grammar")

    async def compile(self, sampling: Sampling, generated: Sequence[int]) -> Matcher:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._compile, sampling, generated)

    def _compile(self, sampling: Sampling, generated: Sequence[int]) -> Matcher:
        if (tokenizer := self._tokenizer) is None:
            raise InvalidRequest("structured output does not work with this model's tokenizer")
        limits = LLParserLimits(verbose_errors=False)
        compiled = LLMatcher(tokenizer, sampling.grammar, log_level=0, limits=limits)
        matcher = Matcher(compiled, tokenizer.eos_token, sampling)
        matcher.allowed(generated, 0)  # the replay, and any error, happen here and not in a step
        return matcher


def _load_tokenizer(model: Model) -> LLTokenizer | None:
    """Done at start-up, because it holds the GIL for long enough to pause every stream."""
    try:
        tokenizer = Tokenizer.from_file(str(model.checkpoint.folder / "tokenizer.json"))
        # llguidance wants one end token for all grammars, and each request has its own.
        tokenizer.add_special_tokens([_END])
        end = tokenizer.token_to_id(_END)
        assert end is not None
        return LLTokenizer(tokenizer.to_str(), max(model.language.vocab_size, end + 1), end)
    except Exception as error:  # tokenizers raises no narrower type
        log.warning("Structured output is off, since tokenizer.json cannot be used: %s", error)
        return None
