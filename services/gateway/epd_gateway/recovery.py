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
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from epd.errors import Miss, Preempted, Refused, RequestError, Unauthenticated, Unavailable
from epd.plan import Sampling, Ticket
from epd.v1.decode_pb2 import DecodeResponse
from epd_gateway.attempt import Attempt, OnToken
from epd_gateway.cluster import Member
from epd_gateway.planner import Planned
from epd_gateway.routing import Router
from epd_gateway.trace import Trace

log = logging.getLogger(__name__)

_DEATHS_BEFORE_ALONE = 2
_SETBACKS_BEFORE_GIVING_UP = 8
_LAST_WORD_S = 1.0
"""A worker whose call broke counts as dead unless it answers within this time."""


class Choice:
    def __init__(
        self,
        router: Router,
        solitude: asyncio.Lock,
        planned: Planned,
        ticket: Ticket,
        trace: Trace,
        on_token: OnToken,
    ) -> None:
        """A request that is suspected of killing workers holds `solitude` until its next token."""
        self._router = router
        self._solitude = solitude
        self._planned = planned
        self._ticket = ticket
        self._trace = trace
        self._on_token = on_token
        self._tokens: list[int] = []
        self._avoid: set[str] = set()
        self._suspicion = contextlib.AsyncExitStack()
        # Since the last new token:
        self._deaths: Counter[frozenset[int]] = Counter()  # by the dead workers' roles
        self._setbacks = 0
        self._first_setback_at = 0.0

    async def run(self, sampling: Sampling, known: Mapping[str, int]) -> None:
        for number in itertools.count():
            alone = self._deaths.total() >= _DEATHS_BEFORE_ALONE
            ticket = replace(
                self._ticket,
                id=f"{self._ticket.id}.{number}",
                resumed=self._ticket.resumed or number > 0,
                alone=alone,
            )
            planned = replace(self._planned, plan=self._planned.plan.extended(self._tokens))
            route = await self._router.route(planned.plan, planned.group, self._avoid, known)
            attempt = Attempt(planned, ticket, route, self._trace)
            try:
                async with self._suspicion:
                    if alone:
                        await route.decode()  # a wait for workers is not spent holding the lock
                        await self._suspicion.enter_async_context(self._solitude)
                    await attempt.run(sampling, len(self._tokens), self._take)
                    return
            except Preempted:
                pass
            except (Miss, Refused, Unavailable, Unauthenticated) as error:
                if error.worker is None:
                    raise
                log.info("Request %s resumes after %s: %s", ticket.id, error.worker, error)
                await self._recover(error, error.worker, attempt.engaged)
            self._trace.recoveries += 1

    async def _take(self, token: DecodeResponse.Token, member: Member) -> bool:
        if token.index != len(self._tokens):
            raise RequestError(f"expected token {len(self._tokens)}, and got {token.index}")
        self._tokens.append(token.token)
        if self._deaths:
            self._deaths.clear()
            await self._suspicion.aclose()
        self._setbacks = 0
        return await self._on_token(token, member)

    async def _recover(
        self, error: RequestError, address: str, engaged: Mapping[str, Member]
    ) -> None:
        cluster = self._router.cluster
        self._avoid = {address}
        if isinstance(error, Miss):
            # Either end of the pull may be at fault, or just the link between the two.
            self._avoid = {other for other in engaged if random.random() < 0.5}
        answer = None
        with contextlib.suppress(TimeoutError):
            answer = await asyncio.wait_for(cluster.check(address), _LAST_WORD_S)
        member = engaged.get(address) if isinstance(error, Unavailable) else None
        if member and (answer is None or answer.worker.id != member.worker.id):
            # A request that kills does so in one stage. Deaths all over the fleet are bad luck.
            roles = frozenset(member.worker.roles)
            self._deaths[roles] += 1
            if (deaths := self._deaths[roles]) > _DEATHS_BEFORE_ALONE:
                raise RequestError(f"{deaths} workers died while serving this request")
            return

        # Misses and refusals cost no retry, but those that never end must not hang the request.
        if self._setbacks == 0:
            self._first_setback_at = time.monotonic()
        self._setbacks += 1
        overdue = time.monotonic() - self._first_setback_at > cluster.wait_s
        if overdue and self._setbacks >= _SETBACKS_BEFORE_GIVING_UP:
            raise Unavailable(f"the workers keep failing to serve the request: {error}")
        await asyncio.sleep(min(0.02 * (self._setbacks - 1) ** 2, 1.0))
