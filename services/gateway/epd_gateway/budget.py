"""The memory that requests may take in a gateway process. It is charged before it is spent.

Half is for what requests hold until they end, and a request that finds no room there is refused.
Half is lent for work that ends by itself, such as parsing or decoding, and that waits its turn.
Nobody waits for held memory, and no borrower waits for more, so nothing can deadlock.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

import psutil

from epd import host
from epd.budget import Budget
from epd.errors import Overloaded
from epd.status import TooLarge
from epd.tasks import in_thread

T = TypeVar("T")

FLAG = "--request-memory-bytes"

_DEFAULT_RANGE = (128 << 20, 4 << 30)
_DEFAULT_STEP = 16 << 20
SLIGHT_BYTES = 1 << 20
"""Work that needs no more is over in a moment, and never queues behind larger work."""
_LONG_WORK_BYTES = 16 << 20
"""Work that needs more may take seconds, and has threads of its own."""
_DELAY_S_PER_BYTE = 0.25 / 2**20
"""In a queue, work counts as that much younger: small work goes first, and large cannot starve."""


def default_capacity(processes: int, other_bytes: int) -> int:
    """For one of `processes`, once it has loaded. It may yet take `other_bytes` for its caches."""
    spare = host.memory_bytes() // processes - resident_bytes() - other_bytes
    least, most = _DEFAULT_RANGE
    # A quarter is left for connections, thread stacks and the holes in the heap.
    return min(max(spare * 3 // 4 // _DEFAULT_STEP * _DEFAULT_STEP, least), most)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


class MemoryBudget:
    """Used on the event loop only. `what` names the memory's purpose in a refusal."""

    def __init__(self, capacity: int, on_change: Callable[[int], None] = lambda _: None) -> None:
        """`on_change` is told each rise and fall of `used`."""
        self.capacity = capacity
        self.most_lent = capacity // 2
        self.most_held = capacity * 3 // 8
        """By one request, or by all large ones together. The last eighth is for small ones."""
        self._small_bytes = capacity // 256
        self._held = 0
        self._loans = Budget(self.most_lent)
        # Python's threads take turns with the event loop, so more would only slow the streams.
        threads = min(max(host.cores() // 2, 1), 4)
        self._short_turns, self._long_turns = Budget(threads), Budget(threads)
        self._on_change = on_change

    @property
    def used(self) -> int:
        return self._held + self._loans.used

    def room(self) -> int:
        """What large requests may still take."""
        return max(self.most_held - self._held, 0)

    @contextlib.contextmanager
    def account(self) -> Iterator["Account"]:
        """For one request. All that it took is given back at the end."""
        account = Account(self)
        try:
            yield account
        finally:
            account.give_back(account.held)

    @contextlib.asynccontextmanager
    async def borrow(self, amount: int, what: str) -> AsyncIterator[None]:
        """Waits for the memory, and fails only if there never is that much.

        The borrower must not wait for a client, a worker or another loan.
        """
        if amount > self.most_lent:
            raise self._too_large(what, amount, self.most_lent)
        async with self._loans.hold(amount, _rank(amount)):
            self._on_change(amount)
            try:
                yield
            finally:
                self._on_change(-amount)

    async def run(self, amount: int, what: str, work: Callable[[], T]) -> T:
        """Calls `work` on a thread, with `amount` lent to it until it returns."""
        if amount <= SLIGHT_BYTES:
            return await asyncio.to_thread(work)
        is_long = amount > _LONG_WORK_BYTES
        turns = self._long_turns if is_long else self._short_turns
        async with self.borrow(amount, what), turns.hold(1, _rank(amount)):
            return await (in_thread(_and_trim, work) if is_long else in_thread(work))

    def _check(self, held: int, more: int, what: str, unfinished: bool) -> None:
        self._check_alone(total := held + more, what)
        for_small = (self.most_held + self.most_lent) // 2 if unfinished else self.most_lent
        if self._held + more > (self.most_held if total > self._small_bytes else for_small):
            raise Overloaded(
                f"other requests hold the gateway's memory ({FLAG}): no room for {what}"
            )

    def _check_alone(self, total: int, what: str) -> None:
        if total > self.most_held:
            raise self._too_large(what, total, self.most_held)

    def _add(self, amount: int) -> None:
        self._held += amount
        self._on_change(amount)

    def _too_large(self, what: str, amount: int, most: int) -> TooLarge:
        return TooLarge(
            f"the request needs {amount} bytes of the gateway's memory, and may have {most} of "
            f"the {self.capacity} ({FLAG}): no room for {what}"
        )


class Account:
    """What one request holds."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.held = 0

    def check(self, amount: int, what: str, *, unfinished: bool = False) -> None:
        """Raises `TooLarge` if `amount` more can never fit, and `Overloaded` if it does not now.

        An `unfinished` upload may only look small, and gets half of what is kept for the small.
        """
        self.budget._check(self.held, amount, what, unfinished)

    def take(self, amount: int, what: str) -> None:
        """May refuse, as `check` does."""
        self.check(amount, what)
        self.overdraw(amount, what)

    def overdraw(self, amount: int, what: str) -> None:
        """For a stream that has begun, which others must not fail. New requests make way for it."""
        self.budget._check_alone(self.held + amount, what)
        self.held += amount
        self.budget._add(amount)

    def give_back(self, amount: int) -> None:
        self.held -= amount
        self.budget._add(-amount)


def _and_trim(work: Callable[[], T]) -> T:
    """What the work freed in its thread's heap could else not be lent to another."""
    try:
        return work()
    finally:
        host.return_freed_memory()


def _rank(amount: int) -> float:
    return time.monotonic() + amount * _DELAY_S_PER_BYTE
