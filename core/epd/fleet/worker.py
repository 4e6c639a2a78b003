"""A worker's life in the fleet: it serves, announces itself, drains and leaves."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from epd.fleet.announcer import Holdings, announce
from epd.fleet.directory import Directory, DirectoryDown
from epd.fleet.server import Server
from epd.tasks import race
from epd.v1 import worker_pb2

log = logging.getLogger(__name__)

SERVICE = worker_pb2.DESCRIPTOR.services_by_name["WorkerService"]


class Part(Protocol):
    """Something in a worker that holds caches and has a loop to run: an engine or an encoder."""

    async def reset(self) -> None: ...

    async def run(self) -> None: ...


class Worker:
    def __init__(
        self,
        identity: worker_pb2.Worker,
        server: Server,
        parts: Sequence[Part],
        reports: Sequence[Callable[[worker_pb2.Load], None]],
        counters: Counter[str],
    ) -> None:
        self._identity = identity
        self._server = server
        self._parts = parts
        self._reports = reports
        self._counters = counters
        server.add(SERVICE, self)

    def describe(self) -> worker_pb2.Worker:
        draining = self._server.draining
        worker = worker_pb2.Worker(
            state=worker_pb2.WORKER_STATE_DRAINING if draining else worker_pb2.WORKER_STATE_READY
        )
        worker.MergeFrom(self._identity)
        for report in self._reports:
            report(worker.load)
        return worker

    async def Describe(self, request: Any, context: Any) -> worker_pb2.DescribeResponse:
        return worker_pb2.DescribeResponse(worker=self.describe(), counters=self._counters)

    async def ResetCaches(self, request: Any, context: Any) -> worker_pb2.ResetCachesResponse:
        for part in self._parts:
            await part.reset()
        return worker_pb2.ResetCachesResponse()

    async def serve(
        self,
        directory: Directory | None,
        holdings: Holdings,
        stop: asyncio.Event,
        drain_timeout_s: float,
    ) -> None:
        """Returns once drained after `stop`. Raises if a part's loop does."""

        async def drain() -> None:
            await stop.wait()
            log.debug("Draining")
            await self._server.drain(drain_timeout_s)

        announcing = [announce(directory, self.describe, holdings)] if directory else []
        await race(drain(), *announcing, *(part.run() for part in self._parts))
        if directory:
            with contextlib.suppress(DirectoryDown):
                await directory.leave(self._identity.id)
