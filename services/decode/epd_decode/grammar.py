"""Builds what constrains a sequence's tokens: its grammar and its thinking budget."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from epd.budget import Budget
from epd.engine.sequence import Constraint
from epd.errors import InvalidRequest
from epd.models.family import Model
from epd.plan import Sampling, Ticket
from epd.tracking import Tracker
from epd_decode.matcher import Matcher
from epd_decode.thinking import ThinkingConstraint

log = logging.getLogger(__name__)

_COMPILER_THREADS = 2
_END = "<|end of grammar|>"


class Grammars:
    """Compiles on threads of its own, and llguidance releases the GIL, so streams flow on."""

    def __init__(self, model: Model, tracker: Tracker | None = None) -> None:
        self._tracker = tracker or Tracker()
        self._tokenizer = _load_tokenizer(model)
        self._vocabulary = model.language.vocab_size
        self._threads = ThreadPoolExecutor(_COMPILER_THREADS, "grammar")
        self._turns = Budget(_COMPILER_THREADS)

    async def compile(
        self, ticket: Ticket, sampling: Sampling, generated: Sequence[int]
    ) -> Constraint | None:
        """None if the output is free."""
        if not sampling.grammar:
            if sampling.thinking is None or sampling.thinking.budget is None:
                return None
            return self._after_thinking(sampling, None)
        loop = asyncio.get_running_loop()
        # Every request's first choice goes before any second one.
        async with (
            self._turns.hold(1, (sampling.choice, ticket.rank)),
            self._tracker.working(ticket),
        ):
            return await loop.run_in_executor(self._threads, self._compile, sampling, generated)

    def _compile(self, sampling: Sampling, generated: Sequence[int]) -> Constraint:
        if (tokenizer := self._tokenizer) is None:
            raise InvalidRequest("structured output does not work with this model's tokenizer")
        limits = LLParserLimits(verbose_errors=False)
        compiled = LLMatcher(tokenizer, sampling.grammar, log_level=0, limits=limits)
        if compiled.is_error():  # which thinking would otherwise put off until the answer
            raise InvalidRequest(f"the grammar cannot be followed: {compiled.get_error()}")
        matcher = Matcher(compiled, tokenizer, sampling, self._vocabulary)
        constraint = self._after_thinking(sampling, matcher) if sampling.thinking else matcher
        constraint.allowed(list(generated), 0)  # so that no other's mask waits for the replay
        return constraint

    def _after_thinking(self, sampling: Sampling, grammar: Matcher | None) -> Constraint:
        return ThinkingConstraint(sampling, grammar, self._vocabulary)


def _load_tokenizer(model: Model) -> LLTokenizer | None:
    """Done at start-up, because it holds the GIL for long enough to pause every stream."""
    try:
        tokenizer = Tokenizer.from_str(model.checkpoint.tokenizer_json())
        # llguidance wants one end token for all grammars, and each request has its own.
        tokenizer.add_special_tokens([_END])
        end = tokenizer.token_to_id(_END)
        assert end is not None
        return LLTokenizer(tokenizer.to_str(), max(model.language.vocab_size, end + 1), end)
    except Exception as error:  # tokenizers raises no narrower type
        log.warning("Structured output is off, since tokenizer.json cannot be used: %s", error)
        return None
