"""A worker's view of the other workers: what Redis lists, and what they say when asked."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable

import grpc

from epd.fleet.channels import Channels
from epd.fleet.directory import Directory, DirectoryDown
from epd.v1 import worker_pb2, worker_pb2_grpc

_TIMEOUT_S = 3.0

Describe = Callable[[str], Awaitable[worker_pb2.Worker | None]]
"""Asks the worker at an address. None if it does not answer."""


async def describe_at(channels: Channels, address: str) -> worker_pb2.Worker | None:
    stub: worker_pb2_grpc.WorkerServiceAsyncStub
    stub = worker_pb2_grpc.WorkerServiceStub(channels.to(address))
    request = worker_pb2.DescribeRequest()
    with contextlib.suppress(grpc.aio.AioRpcError):
        return (await stub.Describe(request, metadata=channels.metadata, timeout=_TIMEOUT_S)).worker
    return None


class Peers:
    """The worker itself may be among them."""

    def __init__(
        self, fixed: Collection[str], directory: Directory | None, describe: Describe
    ) -> None:
        self._fixed = set(fixed)
        self._directory = directory
        self._describe = describe
        self._known: set[str] = set()  # from Redis, and kept for as long as it is away

    async def listed(self) -> list[worker_pb2.Worker] | None:
        """As of their last heartbeats. None if Redis is away, or lacks one that it once had."""
        if self._directory and self._directory.up:
            with contextlib.suppress(DirectoryDown):
                workers = await self._directory.members()
                addresses = {worker.address for worker in workers}
                self._known |= addresses
                # A restarted worker's old entry stays at its address for a few seconds.
                if len(workers) == len(addresses) and self._known | self._fixed <= addresses:
                    return workers
        return None

    async def are_alive(self, workers: Iterable[worker_pb2.Worker]) -> bool:
        ids = {worker.address: worker.id for worker in workers}
        answers = await asyncio.gather(*map(self._describe, ids))
        return [answer and answer.id for answer in answers] == list(ids.values())

    async def ask(self) -> list[worker_pb2.Worker]:
        """Those that answer now."""
        addresses = sorted(self._known | self._fixed)
        answers = await asyncio.gather(*map(self._describe, addresses))
        if self._directory and self._directory.up:
            self._known -= {a for a, answer in zip(addresses, answers, strict=True) if not answer}
        return list({answer.id: answer for answer in answers if answer}.values())
