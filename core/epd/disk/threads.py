"""Calls into a file system that may never answer."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

READ_TIMEOUT_S = 5.0
WRITE_TIMEOUT_S = 30.0  # nobody waits for a write, and it may have to list the folder first

REST_S = 60.0
"""After a call has hung, no other is tried for this long, unless that one returns."""

_TIMER_STEP_S = 0.001  # by which a timer may be early


class _Daemons(Executor):
    """A process cannot exit while a `ThreadPoolExecutor` has a thread in a hung mount."""

    def __init__(self) -> None:
        self._calls = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]()
        self._count = 0

    def grow_to(self, count: int) -> None:
        while self._count < count:
            threading.Thread(target=self._serve, name="disk", daemon=True).start()
            self._count += 1

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future = Future[T]()
        future.set_running_or_notify_cancel()
        self._calls.put((future, partial(function, *arguments, **options)))
        return future

    def _serve(self) -> None:
        while True:
            _settle(*self._calls.get())  # so that an idle thread keeps no call's arguments


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)


class DiskThreads:
    """A call cannot be stopped, so it keeps its thread and its arguments until it returns."""

    def __init__(self, count: int, timeout_s: float) -> None:
        self._count = count
        self._timeout_s = timeout_s
        self._threads = _Daemons()
        self._free = asyncio.Semaphore(count)
        self._deadlines: dict[asyncio.Future[Any], float] = {}

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Raises `TimeoutError` if it takes too long, or at once if the disk is known to hang."""
        if self._hangs():
            raise TimeoutError
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._timeout_s
        async with asyncio.timeout_at(deadline + _TIMER_STEP_S):
            await self._free.acquire()
            self._threads.grow_to(len(self._deadlines) + 1)
            call = loop.run_in_executor(self._threads, function, *arguments)
            self._deadlines[call] = deadline
            call.add_done_callback(self._returned)
            return await asyncio.shield(call)

    def _hangs(self) -> bool:
        now = asyncio.get_running_loop().time()
        late_s = [now - deadline for deadline in self._deadlines.values() if deadline <= now]
        return len(late_s) == self._count or any(late < REST_S for late in late_s)

    def _returned(self, call: asyncio.Future[Any]) -> None:
        del self._deadlines[call]
        self._free.release()
        call.exception()  # or asyncio would log it, if the caller has left
