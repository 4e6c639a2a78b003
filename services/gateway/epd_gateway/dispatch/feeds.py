"""Reads the decode workers' feeds, and hands each token to the choice that waits for it."""

import asyncio
import contextvars
import copy
import itertools
import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator

from epd.errors import Preempted, RequestError, Unavailable
from epd.fleet.channels import Channels, attributed_to
from epd.status import reportable
from epd.v1.decode_pb2 import DecodeRequest, FeedRequest, FeedResponse, Sampling
from epd.v1.decode_pb2_grpc import DecodeServiceStub
from epd_gateway import costs
from epd_gateway.output import Token

log = logging.getLogger(__name__)


class Inbox:
    """A slow client never holds up a feed. When its inbox is full, its choice is preempted, and
    resumes once it has read what waits.

    None says that the choice has broken off, and an error that its feed has.
    """

    def __init__(self, wish: DecodeRequest.Feed, room: int) -> None:
        self.wish = wish
        self._room = room
        self.on_full: Callable[[], None] | None = None
        self.feed_id: str | None = None
        self.items: deque[Token | RequestError | None] = deque()
        self._loop = asyncio.get_running_loop()
        self._arrival = self._loop.create_future()

    def put(self, item: Token | RequestError | None) -> None:
        if len(self.items) >= self._room and self.on_full:
            item = Preempted("the client reads more slowly than tokens come")
            self.on_full()
        self.items.append(item)
        if not self._arrival.done():
            self._arrival.set_result(None)

    def arrival(self) -> "asyncio.Future[None]":
        """Done with the next `put`."""
        self._arrival = self._loop.create_future()
        return self._arrival


class Feeds:
    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._caller = secrets.token_hex(12)
        self._numbers = itertools.count()
        self._inboxes: dict[int, Inbox] = {}
        self._readers: dict[str, asyncio.Task[None]] = {}  # by feed id

    def open(self, sampling: Sampling, on_full: Callable[[], None]) -> Inbox:
        """Before the choice's call is made, since a token may overtake that call's answers.

        `on_full` must close the inbox.
        """
        wish = DecodeRequest.Feed(caller=self._caller, choice=next(self._numbers))
        logprobs = sampling.logprobs if sampling.HasField("logprobs") else None
        inbox = Inbox(wish, costs.BACKLOG // costs.waiting_token(logprobs))
        inbox.on_full = on_full
        self._inboxes[inbox.wish.choice] = inbox
        return inbox

    def close(self, inbox: Inbox) -> None:
        self._inboxes.pop(inbox.wish.choice, None)
        inbox.on_full = None  # which would keep its call, and the call it

    def follow(self, inbox: Inbox, address: str, feed_id: str) -> None:
        """The feed is read until its worker ends it."""
        inbox.feed_id = feed_id
        if feed_id not in self._readers:
            no_trace = contextvars.Context()  # it serves more requests than this one
            reader = asyncio.create_task(self._read(address, feed_id), context=no_trace)
            self._readers[feed_id] = reader

    async def _read(self, address: str, feed_id: str) -> None:
        method = DecodeServiceStub(self._channels.to(address)).Feed
        try:
            with attributed_to(address):
                async for step in method(FeedRequest(id=feed_id), metadata=self._channels.metadata):
                    self._deliver(step)
                raise Unavailable("the worker ended the feed early")
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("Reading a feed failed")
            for inbox in list(self._inboxes.values()):
                if inbox.feed_id == feed_id:
                    inbox.put(copy.copy(reportable(error, "the gateway")))
        finally:
            del self._readers[feed_id]

    def _deliver(self, step: FeedResponse) -> None:
        """What is left for a choice that has been closed is dropped."""
        inboxes = self._inboxes
        for number, token in zip(step.choices, _tokens(step), strict=True):
            if inbox := inboxes.get(number):
                inbox.put(token)
        for number in step.broken_off:
            if inbox := inboxes.get(number):
                inbox.put(None)


def _tokens(step: FeedResponse) -> list[Token]:
    tokens = list(map(Token, step.indexes, step.tokens))
    for row, reason in step.finish_reasons.items():
        tokens[row] = tokens[row]._replace(finish_reason=reason)
    top: Iterator[tuple[int, float]] = zip(step.top_tokens, step.top_logprobs, strict=True)
    for row, logprob, count in zip(step.scored_rows, step.logprobs, step.top_counts, strict=True):
        tokens[row] = Token(*tokens[row][:3], logprob, tuple(itertools.islice(top, count)))
    for row in step.speculated_rows:
        tokens[row] = tokens[row]._replace(speculated=True)
    return tokens
