"""Runs work that learns from a file's headers how much memory it needs."""

import asyncio
import math
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor
from dataclasses import dataclass, field
from threading import Event
from typing import TypeVar

from epd.tasks import in_thread
from epd_gateway.budget import MemoryBudget

T = TypeVar("T")


class Shortfall(MemoryError):
    """The work must start over with a loan of `amount`."""

    def __init__(self, amount: int) -> None:
        self.amount = amount


@dataclass(frozen=True)
class Loan:
    """What a thread may take. Its size must never change the work's result."""

    amount: float = math.inf
    abandoned: Event = field(default_factory=Event)

    def need(self, amount: int) -> None:
        """To be called before the work's memory, all told, grows to `amount`."""
        if self.abandoned.is_set():
            raise CancelledError
        if amount > self.amount:
            raise Shortfall(amount)


async def run_on_loan(
    work: Callable[[Loan], T], amount: int, what: str, budget: MemoryBudget, threads: Executor
) -> T:
    """Starts with `amount`. To wait for more while holding that could deadlock, so it restarts."""
    while True:
        loan = Loan(amount)
        async with budget.borrow(amount, what):
            call: asyncio.Task[T] = asyncio.create_task(
                in_thread(_leaving_nothing, work, loan, threads=threads)
            )
            try:
                return await asyncio.shield(call)
            except Shortfall as shortfall:
                amount = shortfall.amount
            finally:
                loan.abandoned.set()
                await asyncio.gather(call, return_exceptions=True)
                del call  # its error refers to this frame, and the cycle would keep the file


def _leaving_nothing(work: Callable[[Loan], T], loan: Loan) -> T:
    """An error outlives the loan, and its traceback would keep the work's pixels."""
    try:
        loan.need(0)
        return work(loan)
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise
