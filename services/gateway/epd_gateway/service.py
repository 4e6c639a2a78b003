"""Runs the gateway: HTTP and gRPC in front of one pipeline."""

import asyncio
import logging
from collections.abc import Callable, Sequence

import grpc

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
from epd_gateway.api.listener import Listener, fit_connections, listen
from epd_gateway.api.origins import Origins
from epd_gateway.api.policy import RequestPolicy
from epd_gateway.api.tls import PublicTls
from epd_gateway.budget import default_capacity
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.offers import Offers
from epd_gateway.dispatch.served_models import ServedModels
from epd_gateway.dispatch.siblings import Siblings
from epd_gateway.media.settings import MediaSettings
from epd_gateway.pipeline import Pipeline
from epd_gateway.planning.defaults import GenerationDefaults
from epd_gateway.planning.fingerprint import GatewayParts
from epd_gateway.planning.planner import Planner
from epd_gateway.planning.sampling import SamplingRules
from epd_gateway.settings import DEFAULT_GRPC_PORT, GatewaySettings, LimitSettings

log = logging.getLogger(__name__)


async def serve_gateway(
    model: Model,
    names: Sequence[str],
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
    name = names[0]
    tls, limits = PublicTls.of(settings), fit_connections(limits, host.open_files_limit())
    directory = Directory.of(fleet, name)
    channels = Channels(fleet)
    cluster = Cluster(
        model, name, max_model_len, settings.workers, directory, channels, settings.worker_wait_s
    )
    planner = Planner(model, max_model_len, media, limits, settings)
    budget = siblings.new_budget(
        (limits.request_memory_bytes or 0) // siblings.processes
        or default_capacity(siblings.processes, media.pixel_cache_bytes)
    )
    rules = SamplingRules(
        GenerationDefaults.of(model.checkpoint, settings), planner, limits, budget
    )
    if settings.seed is not None:
        log.info("With --seed, equal requests get equal answers. Send seed -1 for a new one")
    offers = Offers(cluster, GatewayParts(model, planner, rules.defaults, settings, media))
    models = ServedModels(names, cluster)
    pipeline = Pipeline(planner, rules, cluster, offers, limits, models, siblings, budget)

    # Only now, since a shared port gives this process its part of the connections at once.
    shares_ports = siblings.folder is not None
    port = listen(settings.host, settings.port, shared=shares_ports)
    callers = CallerLimits(
        # gRPC's Python layer copies a message twice.
        min(limits.max_body_bytes, budget.most_held // 3),
        budget.room,
        limits.max_connections,
        limits.client_timeout_s,
        limits.keep_alive_timeout_s,
    )
    # The servicer checks the key, so that a refusal is logged like any other request.
    rpc = Server(None, callers, Unavailable, shares_ports)
    grpc_address = join_address(settings.host, _bind_grpc(rpc, settings, tls.rpc))
    if metrics_port is not None:
        serve_metrics(settings.host, metrics_port, pipeline.metrics.whole.collect)
    root = settings.model_root or name
    identity = Identity(name, root, grpc_address, siblings.started_s)
    policy = RequestPolicy(settings.api_key, Origins(settings), pipeline.metrics)
    gateway = servicer.GatewayServicer(pipeline, identity, policy)
    rpc.add(servicer.SERVICE, gateway, accepting=lambda: True)
    app = create_app(pipeline, identity, policy, settings)
    http = Listener(app, limits, tls.http, fleet.drain_timeout_s)
    await rpc.start(serving=False)
    stop = on_listening(join_address(settings.host, port.getsockname()[1]))

    async def report_health() -> None:
        while True:
            await rpc.set_serving(serving := cluster.problem() is None)
            await asyncio.sleep(1 if serving else 0.1)

    async def drain() -> None:
        await stop.wait()
        await rpc.drain(fleet.drain_timeout_s)

    async def serve() -> None:
        await asyncio.gather(http.serve(port, stop), drain())

    await race(serve(), cluster.run(), report_health())
    await pipeline.planner.media.close()


def _bind_grpc(
    server: Server, settings: GatewaySettings, tls: grpc.ServerCredentials | None
) -> int:
    if settings.grpc_port is not None:
        return server.bind(settings.host, settings.grpc_port, tls)
    try:
        return server.bind(settings.host, DEFAULT_GRPC_PORT, tls)
    except StartupError:
        return server.bind(settings.host, 0, tls)
