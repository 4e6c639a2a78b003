"""Runs the gateway: HTTP and gRPC in front of one pipeline."""

import asyncio
import contextlib
import math
import socket
from collections.abc import Callable, Iterator

import uvicorn

from epd import host
from epd.errors import StartupError, Unavailable
from epd.fleet.channels import Channels, join_address
from epd.fleet.directory import Directory
from epd.fleet.server import CallerLimits, Server
from epd.models.family import Model
from epd.settings import FleetSettings
from epd.tasks import race
from epd.telemetry.exposition import serve_metrics
from epd_gateway.api import servicer
from epd_gateway.api.admin import Identity
from epd_gateway.api.app import create_app
from epd_gateway.api.connection import http_protocol
from epd_gateway.api.policy import RequestPolicy
from epd_gateway.budget import default_capacity
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.siblings import Siblings
from epd_gateway.media.settings import MediaSettings
from epd_gateway.pipeline import Pipeline
from epd_gateway.planning.planner import Planner
from epd_gateway.settings import DEFAULT_GRPC_PORT, GatewaySettings, LimitSettings


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's, who stops both servers."""
        yield


async def serve_gateway(
    model: Model,
    name: str,
    max_model_len: int,
    settings: GatewaySettings,
    limits: LimitSettings,
    media: MediaSettings,
    fleet: FleetSettings,
    siblings: Siblings,
    on_listening: Callable[[str], asyncio.Event],
    *,
    metrics_port: int | None = None,
) -> None:
    """`on_listening` gets the HTTP address, and returns the event that asks for a drain."""
    host.return_large_buffers()
    directory = Directory(fleet.redis, name) if fleet.redis else None
    channels = Channels(fleet)
    cluster = Cluster(
        model, name, max_model_len, settings.workers, directory, channels, settings.worker_wait_s
    )
    planner = Planner(model, max_model_len, media, limits, settings)
    budget = siblings.new_budget(
        (limits.request_memory_bytes or 0) // siblings.processes
        or default_capacity(siblings.processes, media.pixel_cache_bytes)
    )
    pipeline = Pipeline(model, planner, cluster, limits, name, siblings, budget)

    # Only now, since a shared port gives this process its part of the connections at once.
    shares_ports = siblings.folder is not None
    listener = _listen(settings.host, settings.port, shares_ports)
    # The servicer checks the key, so that a refusal is logged like any other request.
    rpc = Server(None, CallerLimits(limits.max_body_bytes), Unavailable, shares_ports)
    grpc_address = join_address(settings.host, _bind_grpc(rpc, settings))
    if metrics_port is not None:
        serve_metrics(settings.host, metrics_port, pipeline.metrics.whole.collect)
    identity = Identity(name, settings.model_root or name, grpc_address, siblings.started_s)
    policy = RequestPolicy(settings.api_key, pipeline.metrics)
    gateway = servicer.GatewayServicer(pipeline, identity, policy)
    rpc.add(servicer.SERVICE, gateway, accepting=lambda: True)
    http = _HttpServer(
        uvicorn.Config(
            create_app(pipeline, identity, policy, settings),
            http=http_protocol(),
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_keep_alive=75,  # longer than clients', who would hit a closing connection
            timeout_graceful_shutdown=math.ceil(fleet.drain_timeout_s),
        )
    )
    await rpc.start(serving=False)
    stop = on_listening(join_address(settings.host, listener.getsockname()[1]))

    async def report_health() -> None:
        while True:
            await rpc.set_serving(serving := cluster.problem() is None)
            await asyncio.sleep(1 if serving else 0.1)

    async def drain() -> None:
        await stop.wait()
        http.should_exit = True
        await rpc.drain(fleet.drain_timeout_s)

    async def serve() -> None:
        await asyncio.gather(http.serve([listener]), drain())

    await race(serve(), cluster.run(), report_health())
    await pipeline.planner.media.close()


def _listen(address: str, port: int, shared: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=2048, reuse_port=shared)
    except OSError as error:
        raise StartupError(f"cannot listen on {join_address(address, port)}: {error}") from error


def _bind_grpc(server: Server, settings: GatewaySettings) -> int:
    if settings.grpc_port is not None:
        return server.bind(settings.host, settings.grpc_port)
    try:
        return server.bind(settings.host, DEFAULT_GRPC_PORT)
    except StartupError:
        return server.bind(settings.host, 0)
