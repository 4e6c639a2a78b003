"""Sends the tokens of all of one caller's choices together, one message a step.

Tokens wait in their sequences, so a caller that reads slowly holds up neither the engine nor
another caller.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from epd.engine.reservation import Reservation
from epd.engine.sequence import Sequence
from epd.engine.step import Sample
from epd.errors import InvalidRequest, Unavailable
from epd.v1 import decode_pb2
from epd.v1.decode_pb2 import DecodeRequest, FeedResponse

Write = Callable[[FeedResponse], Awaitable[None]]

_IDLE_S = 0.25
"""A feed without choices lasts this long, so that requests in a row need no new one."""

_MOST_ROWS = 16
"""Of one choice in a message: all of a step's, and no more of a backlog."""


def first_index(sequence: Sequence) -> int:
    """The position in the output of the first token that this worker makes."""
    return len(sequence.plan.tokens) - sequence.prompt_len


def finish_reason(sequence: Sequence, number: int) -> decode_pb2.FinishReason.ValueType:
    """Of the sequence's sample with this number."""
    if not sequence.ended or sequence.error is not None or number < len(sequence.samples) - 1:
        return decode_pb2.FINISH_REASON_UNSPECIFIED
    assert sequence.sampling is not None
    stopped = sequence.samples[number].token in sequence.sampling.stop_token_ids
    return decode_pb2.FINISH_REASON_STOP if stopped else decode_pb2.FINISH_REASON_LENGTH


def was_speculated(sequence: Sequence, number: int) -> bool:
    verdict = sequence.verdicts.get(number)
    return verdict is not None and not verdict.rejected


@dataclass(slots=True)
class FedChoice:
    feed_id: str
    sequence: Sequence
    first_index: int
    sent: int = 0
    finished: bool = False  # its last token is in a message
    over: asyncio.Event = field(default_factory=asyncio.Event)

    async def until_sent(self) -> None:
        """Raises the sequence's error, after the tokens that came before it."""
        await self.over.wait()
        if not self.finished:
            raise self.sequence.error or Unavailable("the call of the choice's feed has ended")


class _Feed:
    def __init__(self, caller: str) -> None:
        self.id = secrets.token_hex(8)
        self.caller = caller
        self.choices: dict[int, FedChoice] = {}  # by the caller's number
        self.broken_off: list[int] = []  # numbers that the caller has yet to be told of
        self.changed = asyncio.Event()
        self.is_read = False

    async def write_until_idle(self, write: Write) -> None:
        while True:
            self.changed.clear()
            message = self._step()
            if message.choices or message.broken_off:
                await write(message)
            elif self.choices:
                await self.changed.wait()
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_S):
                        await self.changed.wait()
                if not self.changed.is_set():
                    return

    def _step(self) -> FeedResponse:
        """The next tokens of each choice that has any. Those that have sent all are let go."""
        message = FeedResponse()
        numbers: list[int] = []
        indexes: list[int] = []
        tokens: list[int] = []
        for number, choice in self.choices.items():
            sequence = choice.sequence
            unsent = sequence.samples[choice.sent : choice.sent + _MOST_ROWS]
            if not unsent and sequence.ended:
                choice.over.set()  # its call now ends, and leaves the feed
            for sent, sample in enumerate(unsent, choice.sent):
                if sequence.verdicts and was_speculated(sequence, sent):
                    message.speculated_rows.append(len(numbers))
                if sample.logprob is not None:
                    _add_logprobs(message, len(numbers), sample)
                if sequence.ended and (reason := finish_reason(sequence, sent)):
                    message.finish_reasons[len(numbers)] = reason
                    choice.finished = True
                numbers.append(number)
                indexes.append(choice.first_index + sent)
                tokens.append(sample.token)
            choice.sent += len(unsent)
        message.choices.extend(numbers)
        message.indexes.extend(indexes)
        message.tokens.extend(tokens)
        message.broken_off.extend(self.broken_off)
        self.broken_off.clear()
        return message


def _add_logprobs(message: FeedResponse, row: int, sample: Sample) -> None:
    assert sample.logprob is not None
    message.scored_rows.append(row)
    message.logprobs.append(sample.logprob)
    message.top_counts.append(len(sample.top_logprobs))
    if sample.top_logprobs:
        tokens, logprobs = zip(*sample.top_logprobs, strict=True)
        message.top_tokens.extend(tokens)
        message.top_logprobs.extend(logprobs)


class Feeds:
    """A worker's feeds: at most one for each caller."""

    def __init__(self) -> None:
        self._by_caller: dict[str, _Feed] = {}

    @contextlib.contextmanager
    def join(self, wish: DecodeRequest.Feed, reservation: Reservation) -> Iterator[FedChoice]:
        """Must end before the reservation does, which would look like the choice's finish."""
        if (feed := self._by_caller.get(wish.caller)) is None:
            feed = self._by_caller[wish.caller] = _Feed(wish.caller)
        if wish.choice in feed.choices:
            raise InvalidRequest(f"the caller's feed already has a choice {wish.choice}")
        sequence = reservation.sequence
        choice = feed.choices[wish.choice] = FedChoice(feed.id, sequence, first_index(sequence))
        feed.changed.set()
        try:
            with reservation.reporting_to(feed.changed):
                yield choice
        finally:
            del feed.choices[wish.choice]
            if not choice.finished:
                feed.broken_off.append(wish.choice)
            feed.changed.set()
            if not feed.choices and not feed.is_read:
                self._close(feed)

    async def serve(self, feed_id: str, write: Write) -> None:
        feed = next((feed for feed in self._by_caller.values() if feed.id == feed_id), None)
        if feed is None:
            raise Unavailable("there is no such feed")
        try:
            if feed.is_read:  # by a call whose break the worker has not noticed
                raise Unavailable("a feed can be read only once")
            feed.is_read = True
            await feed.write_until_idle(write)
        finally:
            self._close(feed)

    def _close(self, feed: _Feed) -> None:
        if self._by_caller.get(feed.caller) is feed:
            del self._by_caller[feed.caller]
        for choice in feed.choices.values():
            choice.over.set()
