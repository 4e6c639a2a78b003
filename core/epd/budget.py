"""A fixed amount of something, which tasks take all or nothing and in a chosen order."""

import asyncio
import bisect
import contextlib
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Claim:
    amount: int
    ranks: tuple[Any, ...]
    number: int
    granted: asyncio.Event


class Budget:
    """A claim has a rank in each of `queues` queues, which take turns. The lowest is next.

    Nobody passes a claim that is next but does not fit yet, so large ones cannot starve.
    """

    def __init__(self, capacity: int, queues: int = 1) -> None:
        self.capacity = capacity
        self.used = 0
        self._queues: list[list[tuple[Any, int, _Claim]]] = [[] for _ in range(queues)]
        self._turn = 0
        self._numbers = itertools.count()

    async def acquire(self, amount: int, *ranks: Any) -> None:
        assert amount <= self.capacity
        if amount == 0:
            return
        claim = _Claim(amount, ranks, next(self._numbers), asyncio.Event())
        for queue, rank in zip(self._queues, ranks, strict=True):
            bisect.insort(queue, (rank, claim.number, claim))
        self._grant()
        try:
            await claim.granted.wait()
        except asyncio.CancelledError:
            if claim.granted.is_set():
                self.used -= amount
            else:
                self._dequeue(claim)
            self._grant()
            raise

    def release(self, amount: int) -> None:
        self.used -= amount
        self._grant()

    @contextlib.asynccontextmanager
    async def hold(self, amount: int, *ranks: Any) -> AsyncIterator[None]:
        await self.acquire(amount, *ranks)
        try:
            yield
        finally:
            self.release(amount)

    def _grant(self) -> None:
        while queue := self._queues[self._turn]:
            claim = queue[0][-1]
            if self.used + claim.amount > self.capacity:
                return
            self._dequeue(claim)
            self.used += claim.amount
            self._turn = (self._turn + 1) % len(self._queues)
            claim.granted.set()

    def _dequeue(self, claim: _Claim) -> None:
        for queue, rank in zip(self._queues, claim.ranks, strict=True):
            del queue[bisect.bisect_left(queue, (rank, claim.number))]
