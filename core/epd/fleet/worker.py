"""A worker's life in the fleet: it serves its roles, announces itself, drains and leaves."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

from google.protobuf.descriptor import ServiceDescriptor

from epd import wire
from epd.demand import GPU_WINDOW_S, DemandMeter
from epd.fleet.announcer import HeldKeys, announce
from epd.fleet.directory import Directory, DirectoryDown
from epd.fleet.server import Server
from epd.pace import PaceMeter
from epd.roles import Roles
from epd.tasks import race
from epd.telemetry.counters import Counters
from epd.tracking import Tracker, track
from epd.v1 import worker_pb2

log = logging.getLogger(__name__)

SERVICE = worker_pb2.DESCRIPTOR.services_by_name["WorkerService"]

FLUSH_TIMEOUT_S = 3.0
"""How long a drained worker goes on writing to its cache folders."""


class Cache(Protocol):
    async def reset(self) -> None: ...

    async def run(self) -> None: ...


class Component(Cache, Protocol):
    """An engine or an encoder: it has a load, holds caches and runs a loop."""

    pace: PaceMeter
    tracker: Tracker

    def report(self, load: worker_pb2.Load) -> None: ...


class Worker:
    def __init__(
        self,
        identity: worker_pb2.Worker,
        server: Server,
        counters: Counters,
        demand_window_s: float = GPU_WINDOW_S,
    ) -> None:
        self.identity = identity
        self.roles = wire.roles_from_proto(identity.roles)
        """The roles whose weights it holds."""
        self.accepting = self.roles
        """Those of them for which it takes new calls. Calls that it has taken run on."""
        self.components: list[Component] = []
        self.reports: list[Callable[[worker_pb2.Load], None]] = []  # besides the components'
        self.caches: list[Cache] = []  # besides the components' own
        self.flushes: list[Callable[[], Awaitable[None]]] = []
        self.demand = DemandMeter(demand_window_s)
        self.switching: worker_pb2.Switching | None = None  # a Switcher's, if it has one
        self._server = server
        self._counters = counters
        server.add(SERVICE, self)

    def offer(self, role: Roles, service: ServiceDescriptor, servicer: object) -> None:
        self._server.add(service, servicer, accepting=lambda: role in self.accepting)

    def accept(self, roles: Roles, drain_timeout_s: float) -> None:
        """Calls for its other roles may run on for that long, and are then sent elsewhere."""
        self.accepting = roles
        self._server.dismiss(drain_timeout_s)

    def describe(self) -> worker_pb2.Worker:
        ready, draining = worker_pb2.WORKER_STATE_READY, worker_pb2.WORKER_STATE_DRAINING
        worker = worker_pb2.Worker(
            state=ready if self.accepting else draining,
            accepting=wire.roles_to_proto(self.accepting),
            tracks=True,
            paces={c.pace.stage: pace for c in self.components if (pace := c.pace.report())},
            demand={role.label: self.demand.means.get(role, 0.0) for role in self.roles},
            switching=self.switching,
        )
        worker.MergeFrom(self.identity)
        for report in (*(component.report for component in self.components), *self.reports):
            report(worker.load)
        return worker

    async def Describe(self, request: Any, context: Any) -> worker_pb2.DescribeResponse:
        worker = self.describe()
        counters = {name: total for name, _, total in self._counters.of(self.roles)}
        return worker_pb2.DescribeResponse(worker=worker, counters=counters)

    async def ResetCaches(self, request: Any, context: Any) -> worker_pb2.ResetCachesResponse:
        for cache in (*self.components, *self.caches):
            await cache.reset()
        return worker_pb2.ResetCachesResponse()

    async def Track(self, requests: AsyncIterator[worker_pb2.TrackRequest], context: Any) -> None:
        await track([component.tracker for component in self.components], requests, context.write)

    async def serve(
        self,
        directory: Directory | None,
        held: HeldKeys,
        stop: asyncio.Event,
        drain_timeout_s: float,
    ) -> None:
        """Returns once drained after `stop`. Raises if a component's loop does."""

        async def drain() -> None:
            await stop.wait()
            log.debug("Draining")
            self.accepting = Roles.NONE
            await self._server.drain(drain_timeout_s)
            try:
                async with asyncio.timeout(FLUSH_TIMEOUT_S):
                    await asyncio.gather(*(flush() for flush in self.flushes))
            except TimeoutError:
                log.warning("Leaving before all that was cached has reached its folder")

        announcing = [announce(directory, self.describe, held)] if directory else []
        loops = (each.run() for each in (*self.components, *self.caches))
        await race(drain(), self.demand.run(), *announcing, *loops)
        if directory:
            with contextlib.suppress(DirectoryDown):
                await directory.leave(self.identity.id)
