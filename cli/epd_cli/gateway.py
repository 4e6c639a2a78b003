"""`epd gateway`: one process, or with --api-server-count the parent of several on the same ports.

Each child listens with SO_REUSEPORT, so the kernel spreads new connections over those that are up.
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from prometheus_client import ProcessCollector
from prometheus_client.metrics_core import Metric

from epd.errors import StartupError
from epd.fleet.channels import join_address
from epd.fleet.credentials import cluster_token
from epd.models.registry import open_model
from epd.settings import FleetSettings, ModelSettings
from epd.tasks import race
from epd.telemetry.exposition import serve_metrics
from epd.telemetry.settings import TelemetrySettings
from epd_cli import process
from epd_cli.flags import ENV_PREFIX, environment
from epd_cli.ports import reserve_port
from epd_cli.supervisor import Child, process_group, service_child
from epd_gateway.api.tls import PublicTls
from epd_gateway.dispatch.siblings import Siblings
from epd_gateway.media.settings import MediaSettings
from epd_gateway.settings import DEFAULT_GRPC_PORT, GatewaySettings, LimitSettings
from epd_gateway.telemetry.exposition import FOLDER_VARIABLE, Exposition

_CHILD_VARIABLE = "_EPD_GATEWAY_CHILD"
"""A child's number. The parent sets it, and no user does."""


def run_gateway(
    name: str,
    naming: ModelSettings,
    gateway: GatewaySettings,
    limits: LimitSettings,
    media: MediaSettings,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
    watchdog_timeout_s: float,
) -> None:
    if not fleet.redis and not gateway.workers:
        raise StartupError("the gateway finds its workers through --redis or --workers: give one")
    PublicTls.of(gateway)  # refuses a bad file once, and before anything is fetched
    model = open_model(name, naming.revision, weights=False, download_dir=naming.download_dir)
    names, length = naming.names(name), model.context_length(naming.max_model_len)
    gateway = replace(gateway, model_root=gateway.model_root or name)
    if gateway.api_server_count > 1:
        cluster_token(fleet)  # made once, if it is new
        naming = replace(naming, revision=None, served_model_name=names)
        media = replace(
            media, pixel_cache_bytes=media.pixel_cache_bytes // gateway.api_server_count
        )
        settings = environment(naming, limits, media, fleet, replace(telemetry, metrics_port=None))
        # As a folder, so that a restart gets the same files without the hub.
        settings[f"{ENV_PREFIX}MODEL"] = str(model.checkpoint.folder)
        settings[f"{ENV_PREFIX}WATCHDOG_TIMEOUT_S"] = str(watchdog_timeout_s)
        asyncio.run(_supervise(names[0], gateway, settings, fleet, telemetry, watchdog_timeout_s))
        return

    from epd_gateway.service import serve_gateway

    siblings = Siblings()
    if number := os.environ.get(_CHILD_VARIABLE):
        siblings = Siblings(Path(os.environ[FOLDER_VARIABLE]), int(number))
    process.run(
        serve_gateway(
            model,
            names,
            length,
            gateway,
            limits,
            media,
            fleet,
            siblings,
            partial(process.listening, watchdog_timeout_s=watchdog_timeout_s),
            metrics_port=telemetry.metrics_port,
        )
    )


async def _supervise(
    name: str,
    gateway: GatewaySettings,
    settings: dict[str, str],
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
    watchdog_timeout_s: float,
) -> None:
    """Returns once every child has drained."""
    if sys.platform != "linux":
        raise StartupError("--api-server-count needs Linux, which spreads a port's connections")
    with contextlib.ExitStack() as stack:
        gateway = _claim_ports(stack, gateway)
        group = stack.enter_context(process_group())
        siblings = Siblings.create(group.folder, gateway.api_server_count)
        settings = settings | environment(replace(gateway, api_server_count=1))
        settings[FOLDER_VARIABLE] = str(group.folder)
        children = [_child(n, settings, siblings) for n in range(gateway.api_server_count)]
        if telemetry.metrics_port is not None:
            whole = Exposition(name, siblings, group.folder)
            read = partial(_metrics, whole, children)
            serve_metrics(gateway.host, telemetry.metrics_port, read, of_process=False)

        async def serve_until_drained() -> None:
            for child in children:
                await child.ready.wait()
            address = join_address(gateway.host, gateway.port)
            await process.listening(address, watchdog_timeout_s).wait()
            await asyncio.gather(*(child.stop(fleet.drain_timeout_s + 3) for child in children))

        async def keep_running(child: Child) -> None:
            await child.keep_running(group.id, watchdog_timeout_s)
            await asyncio.Event().wait()  # it has drained, and the others may not have

        await race(serve_until_drained(), *map(keep_running, children))


def _child(number: int, settings: dict[str, str], siblings: Siblings) -> Child:
    own = settings | {_CHILD_VARIABLE: str(number)}
    child = service_child(f"gateway process {number}", ["gateway"], own)
    child.on_exit = partial(siblings.strike_out, number)
    return child


def _metrics(whole: Exposition, children: Sequence[Child]) -> Iterator[Metric]:
    """With each child's CPU time, memory and files, under its number."""
    yield from whole.collect()
    families: dict[str, Metric] = {}
    for number, child in enumerate(children):
        for own in ProcessCollector(pid=partial(str, child.pid), registry=None).collect():
            family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
            family.samples += [s._replace(labels={"process": str(number)}) for s in own.samples]
    yield from families.values()


def _claim_ports(stack: contextlib.ExitStack, gateway: GatewaySettings) -> GatewaySettings:
    claim = partial(reserve_port, stack, gateway.host, shared=True)
    port = claim(gateway.port, "--port")
    if gateway.grpc_port is not None:
        return replace(gateway, port=port, grpc_port=claim(gateway.grpc_port, "--grpc-port"))
    try:
        return replace(gateway, port=port, grpc_port=claim(DEFAULT_GRPC_PORT, "--grpc-port"))
    except StartupError:
        return replace(gateway, port=port, grpc_port=claim(0, "--grpc-port"))
