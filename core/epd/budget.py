"""A fixed amount of something, which tasks take all or nothing and in a chosen order."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

Order = Callable[[int], Any]
"""A claim's sort key, given how many claims have been granted. The lowest is next."""


@dataclass(eq=False)
class _Claim:
    amount: int
    order: Order
    granted: asyncio.Event


class Budget:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._grants = 0
        self._waiting: dict[_Claim, None] = {}

    async def acquire(self, amount: int, order: Order) -> None:
        """Nobody passes a claim that is next but does not fit yet, so large ones cannot starve."""
        assert amount <= self.capacity
        if amount == 0:
            return
        claim = _Claim(amount, order, asyncio.Event())
        self._waiting[claim] = None
        self._grant()
        try:
            await claim.granted.wait()
        except asyncio.CancelledError:
            self._waiting.pop(claim, None)
            self.release(amount if claim.granted.is_set() else 0)
            raise

    def release(self, amount: int) -> None:
        self.used -= amount
        self._grant()

    @contextlib.asynccontextmanager
    async def hold(self, amount: int, order: Order) -> AsyncIterator[None]:
        await self.acquire(amount, order)
        try:
            yield
        finally:
            self.release(amount)

    def _grant(self) -> None:
        while self._waiting and self.used < self.capacity:
            claim = min(self._waiting, key=lambda claim: claim.order(self._grants))
            if self.used + claim.amount > self.capacity:
                return
            del self._waiting[claim]
            self.used += claim.amount
            self._grants += 1
            claim.granted.set()
