"""Keeps the deltas of an answer that is needed whole, in a fifteenth of their own size."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator

from epd_gateway import costs
from epd_gateway.budget import Account
from epd_gateway.output import NO_TOKEN, CallDelta, Delta, Output, PromptScores, Started

_TOP_UP_BYTES = 64 << 10
_WHAT = "the answer, which is smaller with fewer max_tokens, n or logprobs"


class Transcript:
    """Of one choice."""

    def __init__(self) -> None:
        self._last: Delta | None = None
        self._text = bytearray()
        self._reasoning = bytearray()
        self._calls: dict[int, tuple[CallDelta, bytearray]] = {}
        self._tokens = array("i")
        self._logprobs = array("f")  # as workers send them
        self._top_counts = array("B")
        self._top_tokens = array("i")
        self._top_logprobs = array("f")

    def add(self, delta: Delta) -> int:
        """Returns the memory that it costs."""
        self._last = delta
        if delta.token != NO_TOKEN:
            self._tokens.append(delta.token)
        texts = [(self._text, delta.text), (self._reasoning, delta.reasoning)]
        cost = costs.collected_token(None if delta.logprob is None else len(delta.top_logprobs))
        for call in delta.tool_calls:
            cost += costs.COLLECTED_CALL * (call.index not in self._calls)
            texts.append(
                (self._calls.setdefault(call.index, (call, bytearray()))[1], call.arguments)
            )
        for kept, text in texts:
            if text:
                kept += (data := text.encode())
                cost += costs.COLLECTED_TEXT_BYTE * len(data)
        if delta.logprob is not None:
            self._logprobs.append(delta.logprob)
            self._top_counts.append(len(delta.top_logprobs))
            for token, logprob in delta.top_logprobs:
                self._top_tokens.append(token)
                self._top_logprobs.append(logprob)
        return cost

    def merged(self) -> Delta:
        """The last delta, with the texts and calls of all."""
        assert self._last is not None
        calls = [
            CallDelta(c.index, c.id, c.name, data.decode()) for c, data in self._calls.values()
        ]
        return self._last._replace(
            text=self._text.decode(), reasoning=self._reasoning.decode(), tool_calls=tuple(calls)
        )

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[Delta]:
        """Each with its token and logprobs, and no more."""
        assert self._last is not None
        choice, top = self._last.choice, zip(self._top_tokens, self._top_logprobs, strict=True)
        rows = itertools.zip_longest(self._tokens, self._logprobs, self._top_counts)
        for token, logprob, count in rows:
            others = tuple(itertools.islice(top, count or 0))
            yield Delta(choice, token, "", (), logprob, others, None, None)


class Transcripts:
    """Of one request. The answer that it asks for is charged before any worker hears of it."""

    def __init__(self, account: Account, logprobs: int | None, *, streamed: bool = False) -> None:
        self.prompts: tuple[tuple[int, ...], ...] = ()
        self.scores: dict[int, PromptScores] = {}  # by prompt. Planning has charged them
        self.by_choice: defaultdict[int, Transcript] = defaultdict(Transcript)
        self._take = account.take
        self._top_up = account.overdraw if streamed else account.take
        self._what = _WHAT if streamed else f"{_WHAT}, or as a stream"
        self._token_cost = costs.collected_token(logprobs)
        self._token_cost += costs.USUAL_TOKEN_BYTES * costs.COLLECTED_TEXT_BYTE
        self._credit = 0

    async def add(self, output: Output) -> None:
        if isinstance(output, Started):
            self.prompts = output.prompts
            self._prepay(self._take, output.expected_tokens * self._token_cost)
        elif isinstance(output, PromptScores):
            self.scores[output.prompt] = output
        elif isinstance(output, Delta):
            self._credit -= self.by_choice[output.choice].add(output)
            if self._credit < 0:
                self._prepay(self._top_up, _TOP_UP_BYTES - self._credit)

    def _prepay(self, take: Callable[[int, str], None], amount: int) -> None:
        take(amount, self._what)
        self._credit += amount
