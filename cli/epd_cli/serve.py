"""`epd serve`: a whole stack on one machine."""

import asyncio
import contextlib
import os
import shutil
import signal
from dataclasses import replace

import httpx

from epd.errors import StartupError
from epd.fleet.channels import join_address
from epd.fleet.credentials import cluster_token
from epd.memory import Footprint
from epd.models.adapters import with_fetched_adapters
from epd.models.draft import with_fetched_draft
from epd.models.family import Model
from epd.models.registry import open_model
from epd.roles import Roles
from epd.settings import Compute, FleetSettings, ModelSettings
from epd.tasks import race, task_group
from epd.telemetry.settings import TelemetrySettings
from epd_cli import console, machine, process
from epd_cli.flags import ENV_PREFIX, environment
from epd_cli.placement import Assignment, Placement, place
from epd_cli.ports import reserve_port
from epd_cli.quantization import as_published
from epd_cli.settings import ListenSettings, ServeSettings, SwitchSettings
from epd_cli.supervisor import Child, ProcessGroup, process_group, service_child
from epd_gateway.api.tls import PublicTls
from epd_gateway.media.options import ProcessorOptions
from epd_gateway.media.settings import MediaSettings
from epd_gateway.planning.defaults import GenerationDefaults
from epd_gateway.settings import GatewaySettings, LimitSettings

_LOOPBACK = "127.0.0.1"
_HEALTHY_TIMEOUT_S = 30.0


def serve_all(
    name: str,
    naming: ModelSettings,
    layout: ServeSettings,
    compute: Compute,
    gateway: GatewaySettings,
    limits: LimitSettings,
    media: MediaSettings,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
) -> None:
    with contextlib.ExitStack() as stack:
        gateway = replace(gateway, port=reserve_port(stack, gateway.host, gateway.port))
        layout.check()
        media.item_limits()
        gateway.prefix()
        cluster_token(fleet)
        scheme = "https" if PublicTls.of(gateway).http else "http"
        console.say(f"Fetching {name}")
        model = open_model(name, naming.revision, download_dir=naming.download_dir)
        # These refuse a bad flag before anything is loaded.
        ProcessorOptions(model.vision, media)
        GenerationDefaults.of(model.checkpoint, gateway)
        compute = as_published(compute, model)
        compute = with_fetched_adapters(compute, model, naming.names(name), naming.download_dir)
        compute = with_fetched_draft(compute, model, naming.download_dir)
        placement = _place(model, naming.max_model_len, layout, compute, gateway.api_server_count)
        naming = replace(naming, revision=None, served_model_name=naming.names(name))

        children = stack.enter_context(process_group())
        redis: list[Child] = []
        if not fleet.redis:
            url, redis = _private_redis(children)
            fleet = replace(fleet, redis=url, redis_password=None)
        # The children's MODEL is a folder, so that a restart gets the same files without the hub.
        shared = {f"{ENV_PREFIX}MODEL": str(model.checkpoint.folder), **environment(naming, fleet)}
        # A length that was shortened to fit is the workers' alone: the gateway's sizes pictures.
        fitted = shared | environment(replace(naming, max_model_len=placement.max_len))
        ports = [reserve_port(stack, _LOOPBACK, 0) for _ in placement.workers]
        addresses = (*gateway.workers, *(join_address(_LOOPBACK, port) for port in ports))
        fitted |= environment(SwitchSettings(peers=addresses))
        workers = [
            _worker(worker, port, compute, fitted | environment(_nth(telemetry, number)))
            for number, (worker, port) in enumerate(zip(placement.workers, ports, strict=True), 1)
        ]
        gateway = replace(gateway, workers=addresses, model_root=gateway.model_root or name)
        settings = environment(gateway, limits, media, telemetry)
        watchdog_s = compute.device.watchdog_timeout_s
        settings[f"{ENV_PREFIX}WATCHDOG_TIMEOUT_S"] = str(watchdog_s)
        front = service_child("gateway", ["gateway"], shared | settings)

        host = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(gateway.host, gateway.host)
        url = f"{scheme}://{join_address(host, gateway.port)}"
        greeting = console.greeting(
            url,
            chats=bool(gateway.chat_template) or model.checkpoint.has_chat_template,
            sees_pictures=model.vision is not None,
            needs_key=bool(gateway.api_key),
        )
        stages = [redis, [*workers, front]]
        asyncio.run(_supervise(children, stages, url, greeting, fleet.drain_timeout_s, watchdog_s))


def _place(
    model: Model, max_model_len: int | None, layout: ServeSettings, compute: Compute, gateways: int
) -> Placement:
    devices = machine.devices(compute.device, gateways)
    footprint = Footprint.estimate(model, compute, on_gpu=devices[0].device != "cpu")
    length = model.context_length(max_model_len)
    ranks, may_shorten = compute.engine.tensor_parallel_size, max_model_len is None
    model.language.check_ranks(max(layout.ranks(role, ranks) for role in Roles.LANGUAGE))
    machine.check_host_caches(compute.engine, pools=1)  # first, so that the error names the flag
    placement = place(layout, footprint, devices, length, may_shorten=may_shorten, ranks=ranks)
    pools = sum(bool(worker.roles & Roles.LANGUAGE) for worker in placement.workers)
    machine.check_host_caches(compute.engine, pools)
    for note in placement.notes:
        console.say(note)
    if placement.max_len < length and model.vision:
        console.say(
            f"Pictures and video are still sized for {length} tokens, and those that then do not "
            f"fit are refused. Pass --max-model-len {placement.max_len} to have them made smaller"
        )
    return placement


def _nth(telemetry: TelemetrySettings, number: int) -> TelemetrySettings:
    first = telemetry.metrics_port
    return replace(telemetry, metrics_port=first and first + number)


def _private_redis(children: ProcessGroup) -> tuple[str | None, list[Child]]:
    if (program := shutil.which("redis-server")) is None:
        console.say("redis-server is not on PATH: serving from a fixed list of workers, no index")
        return None, []
    path = children.folder / "redis.sock"
    command = [program, "--port", "0", "--unixsocket", str(path), "--dir", str(children.folder)]
    return f"unix://{path}", [
        Child("redis", [*command, "--save", ""], os.environ, "ready to accept")
    ]


def _worker(worker: Assignment, port: int, compute: Compute, shared: dict[str, str]) -> Child:
    device = replace(
        compute.device, device=worker.device, gpu_memory_utilization=worker.memory_share
    )
    listen = ListenSettings(_LOOPBACK, port)
    engine = replace(compute.engine, tensor_parallel_size=worker.ranks)
    settings = environment(listen, device, engine, compute.embeddings, compute.encoder)
    if worker.switches:
        return service_child("auto", ["worker", "--roles", "auto"], shared | settings)
    name = worker.roles.label
    command = [name] if len(worker.roles) == 1 else ["worker", "--roles", worker.roles.initials]
    return service_child(name, command, shared | settings)


async def _supervise(
    children: ProcessGroup,
    stages: list[list[Child]],
    url: str,
    greeting: str,
    drain_timeout_s: float,
    watchdog_timeout_s: float,
) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    async def run() -> None:
        async with task_group() as running:
            for stage in stages:
                for child in stage:
                    running.create_task(child.keep_running(children.id, watchdog_timeout_s))
                await console.show_loading(stage)
            await _until_healthy(url)
            process.announce(greeting)
            await asyncio.Event().wait()

    async def stop() -> None:
        """The gateway drains first, while it still has workers."""
        *workers, gateway = stages[-1]
        await gateway.stop(drain_timeout_s + 5)
        for stage in (workers, *stages[:-1]):
            await asyncio.gather(*(child.stop(5) for child in stage))

    async def stop_when_asked() -> None:
        await signals.get()
        console.say("Stopping once running requests are done; interrupt again to stop now")
        await race(stop(), signals.get())

    await race(run(), stop_when_asked())


async def _until_healthy(url: str) -> None:
    reason = "the gateway does not answer"
    try:
        async with (
            asyncio.timeout(_HEALTHY_TIMEOUT_S),
            # It is our own child, whose certificate may be for any name, and is sent no secret.
            httpx.AsyncClient(trust_env=False, verify=False) as client,
        ):
            while True:
                with contextlib.suppress(httpx.TransportError):
                    response = await client.get(f"{url}/health")
                    if response.is_success:
                        return
                    reason = response.json()["reason"]
                await asyncio.sleep(0.05)
    except TimeoutError:
        raise StartupError(reason) from None
