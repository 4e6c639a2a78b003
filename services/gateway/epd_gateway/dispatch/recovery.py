"""Sees one choice through, whatever becomes of its workers.

There is one way to recover: try again with the tokens so far appended to the plan. Workers find
by key what survived and compute the rest, and the next token is the one that would have come.
"""

import asyncio
import contextlib
import itertools
import logging
import random
import time
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from epd.errors import Miss, Preempted, Refused, RequestError, Unauthenticated, Unavailable
from epd.plan import Sampling, Ticket
from epd.roles import Roles
from epd.v1.decode_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_UNSPECIFIED
from epd_gateway.dispatch.attempt import Attempt, OnToken
from epd_gateway.dispatch.calls import WorkerCalls
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.contacts import Contacts
from epd_gateway.dispatch.members import Member
from epd_gateway.dispatch.routing import Route, Router
from epd_gateway.dispatch.siblings import Siblings
from epd_gateway.output import Token
from epd_gateway.planning.planner import Planned
from epd_gateway.telemetry import events

log = logging.getLogger(__name__)

_DEATHS_BEFORE_ALONE = 2
_RETRIES_BEFORE_GIVING_UP = 8
_DEAD_AFTER_S = 1.0
"""A worker whose call broke counts as dead unless it answers within this time."""


@dataclass(frozen=True)
class Choice:
    """One answer that workers are to generate."""

    planned: Planned
    ticket: Ticket
    sampling: Sampling
    least_len: int  # the --max-model-len that its workers must have
    known_prefixes: Mapping[str, int]  # lengths by worker id, which the index may not have yet


class Dispatcher:
    def __init__(self, cluster: Cluster, calls: WorkerCalls, siblings: Siblings) -> None:
        self.cluster = cluster
        self.calls = calls
        self.router = Router(cluster, siblings)
        self.suspect_lock = siblings.exclusively
        """A choice that is suspected of killing workers holds this until its next token."""

    async def run(self, choice: Choice, on_token: OnToken, emit: events.Listener) -> None:
        await _ChoiceAttempts(self, choice, on_token, emit).run()


class Attempts(ABC):
    """Tries until one attempt ends well. A subclass keeps what the earlier ones have yielded."""

    def __init__(self, dispatcher: Dispatcher, ticket: Ticket, emit: events.Listener) -> None:
        self._dispatcher = dispatcher
        self._cluster = dispatcher.cluster
        self._ticket = ticket
        self._emit = emit
        self._avoid: set[str] = set()
        self._while_suspect = contextlib.AsyncExitStack()
        # Since it last advanced:
        self._deaths: Counter[Roles] = Counter()  # that it may have caused, by the workers' roles
        self._retries = 0
        self._first_retry_s = 0.0

    async def run(self) -> None:
        for number in itertools.count():
            ticket = replace(
                self._ticket,
                id=f"{self._ticket.id}.{number}",
                resumed=self._ticket.resumed or number > 0,
                alone=self._deaths.total() >= _DEATHS_BEFORE_ALONE,
            )
            planned, route = await self._route()
            contacts = Contacts(self._dispatcher.calls, ticket.id if self._deaths else None)
            self._while_suspect.callback(contacts.stop_tracking)
            try:
                await self._try(planned, ticket, route, contacts)
                return
            except (Preempted, Miss, Refused, Unavailable, Unauthenticated) as error:
                if error.worker is None:
                    raise
                self._emit(events.Resuming(ticket.id, error))
                if not isinstance(error, Preempted):
                    await self._recover(error, error.worker, contacts)

    @abstractmethod
    async def _route(self) -> tuple[Planned, Route]:
        """For the next attempt."""

    @abstractmethod
    async def _first_worker(self, route: Route) -> Member: ...

    @abstractmethod
    async def _attempt(
        self, planned: Planned, ticket: Ticket, route: Route, contacts: Contacts
    ) -> None: ...

    async def _try(
        self, planned: Planned, ticket: Ticket, route: Route, contacts: Contacts
    ) -> None:
        try:
            async with self._while_suspect:
                if ticket.alone:
                    await self._first_worker(route)  # so that no wait for one holds the lock
                    await self._while_suspect.enter_async_context(self._dispatcher.suspect_lock())
                await self._attempt(planned, ticket, route, contacts)
        finally:
            self._emit(events.AttemptEnded())

    async def _advanced(self) -> None:
        """It has yielded something new, so what went wrong before is forgotten."""
        self._retries = 0
        if self._deaths:
            self._deaths.clear()
            await self._while_suspect.aclose()

    async def _recover(self, error: RequestError, address: str, contacts: Contacts) -> None:
        self._avoid = {address}
        if isinstance(error, Miss):
            # Either end of the pull may be at fault, or just the link between the two.
            self._avoid = {other for other in contacts.reached if random.random() < 0.5}
        answer = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DEAD_AFTER_S):
                answer = await self._cluster.check(address)
        reached = contacts.reached.get(address)
        if reached and answer and _has_changed_role(reached, Member(answer.worker, address)):
            self._avoid.discard(address)  # it is sound, and may hold this sequence's KV
        member = reached if isinstance(error, Unavailable) else None
        died = member and (answer is None or answer.worker.id != member.worker.id)
        # A first death counts for all who were there. It turns tracking on, until the next token.
        if member and died and not (self._deaths and contacts.only_waited_in(address)):
            # A request that kills does so in one stage. Deaths all over the fleet are bad luck.
            self._deaths[member.accepting] += 1
            if (deaths := self._deaths[member.accepting]) > _DEATHS_BEFORE_ALONE:
                raise RequestError(f"{deaths} workers died while serving this request")
            if self._deaths.total() == _DEATHS_BEFORE_ALONE:
                log.warning("Request %s may kill workers, and runs alone", self._ticket.id)
            return

        # The rest is not this request's fault, but if it never ends it must not hang the request.
        if self._retries == 0:
            self._first_retry_s = time.monotonic()
        self._retries += 1
        overdue = time.monotonic() - self._first_retry_s > self._cluster.wait_s
        if overdue and self._retries >= _RETRIES_BEFORE_GIVING_UP:
            raise Unavailable(f"the workers keep failing to serve the request: {error}")
        await asyncio.sleep(min(0.02 * (self._retries - 1) ** 2, 1.0))


def _has_changed_role(before: Member, now: Member) -> bool:
    is_same = now.worker.id == before.worker.id
    return is_same and now.accepting not in (before.accepting, Roles.NONE)


class _ChoiceAttempts(Attempts):
    def __init__(
        self, dispatcher: Dispatcher, choice: Choice, on_token: OnToken, emit: events.Listener
    ) -> None:
        super().__init__(dispatcher, choice.ticket, emit)
        self._choice = choice
        self._on_token = on_token
        self._tokens = array("i")

    async def _route(self) -> tuple[Planned, Route]:
        choice = self._choice
        planned = choice.planned.extended(self._tokens)
        route = await self._dispatcher.router.route(
            planned.plan,
            planned.group,
            choice.least_len,
            self._avoid,
            choice.known_prefixes,
            planned.on_missing,
        )
        return planned, route

    async def _first_worker(self, route: Route) -> Member:
        return await route.decode()

    async def _attempt(
        self, planned: Planned, ticket: Ticket, route: Route, contacts: Contacts
    ) -> None:
        attempt = Attempt(planned, ticket, route, self._dispatcher.calls, contacts, self._emit)
        await attempt.run(self._recoverable(route), len(self._tokens), self._take)

    def _recoverable(self, route: Route) -> Sampling:
        """Stops decode at the longest sequence that could be prefilled again if it died."""
        planned, sampling = self._choice.planned, self._choice.sampling
        longest = max(self._cluster.longest_lately(planned.group), route.least_len)
        room = longest - len(planned.plan.tokens)
        return replace(sampling, max_tokens=min(sampling.max_tokens, room))

    async def _take(self, token: Token, member: Member) -> bool:
        if token.position != len(self._tokens):
            raise RequestError(f"expected token {len(self._tokens)}, and got {token.position}")
        self._tokens.append(token.token)
        if self._deaths or self._retries:
            await self._advanced()
        if token.finish_reason != FINISH_REASON_LENGTH or not await self._fits_elsewhere():
            return await self._on_token(token, member)
        if await self._on_token(token._replace(finish_reason=FINISH_REASON_UNSPECIFIED), member):
            return True
        outgrown = Preempted("the sequence has reached the worker's --max-model-len")
        outgrown.worker = member.address
        raise outgrown

    async def _fits_elsewhere(self) -> bool:
        """Whether the limit that was reached is only this worker's, so the answer can go on."""
        planned = self._choice.planned
        if len(self._tokens) >= self._choice.sampling.max_tokens:
            return False
        length = len(planned.plan.tokens) + len(self._tokens) + 1
        return await self._cluster.will_hold(planned.group, length)
