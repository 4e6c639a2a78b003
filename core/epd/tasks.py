"""Structured concurrency whose errors keep their type."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, TypeVar

T = TypeVar("T")


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first error itself, and not a group of them.

    It leaves no cycle between the group, its errors and its task, which would keep all that their
    frames hold, such as a video, until a collection.
    """
    group = asyncio.TaskGroup()
    try:
        async with group:
            yield group
    except BaseExceptionGroup as errors:
        errors.__traceback__ = None
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    except asyncio.CancelledError as cancelled:
        cancelled.__traceback__ = None
        raise
    finally:
        vars(group)["_parent_task"] = None


async def race(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run until one returns or raises, and then cancel the others and wait for them."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()


async def in_thread(
    function: Callable[..., T], *arguments: object, threads: Executor | None = None
) -> T:
    """A cancelled caller still waits for the call's end, so the memory that it uses outlives it."""
    call = asyncio.get_running_loop().run_in_executor(threads, function, *arguments)
    try:
        return await asyncio.shield(call)
    finally:
        while not call.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([call])
        del call  # its error refers to this frame, and the cycle would keep the arguments
