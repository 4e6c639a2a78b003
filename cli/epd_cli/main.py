"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import io
import sys
from importlib import metadata
from typing import Annotated, Any, Literal

import typer

from epd import host
from epd.roles import Roles
from epd.settings import (
    DEFAULT_MODEL,
    Compute,
    DeviceSettings,
    EmbeddingSettings,
    EncoderSettings,
    EngineSettings,
    FleetSettings,
    ModelSettings,
)
from epd.telemetry.settings import TelemetrySettings
from epd_cli import process, verify
from epd_cli.bench import command as bench
from epd_cli.flags import with_settings
from epd_cli.line.command import ServerCommand
from epd_cli.line.variables import drop_service_links, unknown_variables
from epd_cli.settings import ListenSettings, ServeSettings, SwitchSettings
from epd_cli.terminal import commands as terminal
from epd_gateway.media.settings import MediaSettings
from epd_gateway.settings import GatewaySettings, LimitSettings

app = typer.Typer(
    help="Serve a vision-language model as encoder, prefill and decode services.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for module in (terminal, bench, verify):
    app.add_typer(module.app)

_ENVIRONMENT = (
    "Every flag is also a variable: --max-model-len is EPD_MAX_MODEL_LEN. "
    "The flags of `vllm serve` are understood too."
)

ModelName = Annotated[
    str, typer.Argument(envvar="EPD_MODEL", help="A Hugging Face model's name, or its folder.")
]


def _show_version(asked: bool) -> None:
    if asked:
        print("epd", metadata.version("epd-serve"))
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    drop_service_links()
    program: Any = context.command
    # A server logs them, once it knows in what format.
    if not isinstance(program.commands[context.invoked_subcommand], ServerCommand):
        for warning in unknown_variables(program):
            print(f"epd: {warning}", file=sys.stderr)


@app.command(cls=ServerCommand, epilog=_ENVIRONMENT)
@with_settings
def serve(
    *,
    model: ModelName = DEFAULT_MODEL,
    gateway: GatewaySettings,
    layout: ServeSettings,
    naming: ModelSettings,
    devices: DeviceSettings,
    engine: EngineSettings,
    embeddings: EmbeddingSettings,
    encoding: EncoderSettings,
    media: MediaSettings,
    limits: LimitSettings,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
) -> None:
    """Run and supervise the gateway and all workers on this machine."""
    from epd_cli.serve import serve_all

    compute = Compute(devices, engine, embeddings, encoding)
    with process.reporting("serve", fleet.log_level, telemetry.log_format):
        serve_all(model, naming, layout, compute, gateway, limits, media, fleet, telemetry)


@app.command(cls=ServerCommand, epilog=_ENVIRONMENT)
@with_settings
def gateway(
    *,
    model: ModelName,
    watchdog_timeout_s: Annotated[
        float,
        typer.Option(
            envvar="EPD_WATCHDOG_TIMEOUT_S",
            show_envvar=False,
            min=2,
            help="A process is killed if its event loop stands still for this long.",
        ),
    ] = DeviceSettings.watchdog_timeout_s,
    gateway: GatewaySettings,
    naming: ModelSettings,
    media: MediaSettings,
    limits: LimitSettings,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
) -> None:
    """Run one gateway: OpenAI's API in front of the workers."""
    from epd_cli.gateway import run_gateway

    with process.reporting("gateway", fleet.log_level, telemetry.log_format):
        run_gateway(model, naming, gateway, limits, media, fleet, telemetry, watchdog_timeout_s)


@app.command(cls=ServerCommand, epilog=_ENVIRONMENT)
@with_settings
def encoder(
    *,
    model: ModelName,
    listen: ListenSettings,
    naming: ModelSettings,
    devices: DeviceSettings,
    embeddings: EmbeddingSettings,
    encoding: EncoderSettings,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
) -> None:
    """Run one encoder: pixels to embeddings."""
    compute = Compute(devices, embeddings=embeddings, encoder=encoding)
    _work(Roles.ENCODER, model, naming, listen, compute, fleet, telemetry)


@app.command(cls=ServerCommand, epilog=_ENVIRONMENT)
@with_settings
def prefill(
    *,
    model: ModelName,
    listen: ListenSettings,
    naming: ModelSettings,
    devices: DeviceSettings,
    engine: EngineSettings,
    embeddings: EmbeddingSettings,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
) -> None:
    """Run one prefill worker: prompts to KV blocks."""
    compute = Compute(devices, engine, embeddings)
    _work(Roles.PREFILL, model, naming, listen, compute, fleet, telemetry)


@app.command(cls=ServerCommand, epilog=_ENVIRONMENT)
@with_settings
def decode(
    *,
    model: ModelName,
    listen: ListenSettings,
    naming: ModelSettings,
    devices: DeviceSettings,
    engine: EngineSettings,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
) -> None:
    """Run one decode worker: KV blocks to tokens."""
    compute = Compute(devices, engine)
    _work(Roles.DECODE, model, naming, listen, compute, fleet, telemetry)


@app.command(cls=ServerCommand, epilog=_ENVIRONMENT)
@with_settings
def worker(
    *,
    model: ModelName,
    roles: Annotated[
        Literal["ep", "pd", "epd", "auto"],
        typer.Option(
            envvar="EPD_ROLES",
            show_envvar=False,
            help="The roles, by their initials. auto holds all, and accepts the one most needed.",
        ),
    ],
    switching: SwitchSettings,
    listen: ListenSettings,
    naming: ModelSettings,
    devices: DeviceSettings,
    engine: EngineSettings,
    embeddings: EmbeddingSettings,
    encoding: EncoderSettings,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
) -> None:
    """Run one worker with several roles and one copy of the weights."""
    compute = Compute(devices, engine, embeddings, encoding)
    if roles == "auto":
        _work(Roles.ALL, model, naming, listen, compute, fleet, telemetry, switching)
    else:
        _work(Roles.from_initials(roles), model, naming, listen, compute, fleet, telemetry)


def _work(
    roles: Roles,
    model: str,
    naming: ModelSettings,
    listen: ListenSettings,
    compute: Compute,
    fleet: FleetSettings,
    telemetry: TelemetrySettings,
    switching: SwitchSettings | None = None,
) -> None:
    name = "auto" if switching else roles.label
    with process.reporting(name, fleet.log_level, telemetry.log_format):
        from epd_cli.worker import serve_worker

        process.run(
            serve_worker(roles, model, naming, listen, compute, fleet, telemetry, switching)
        )


def main() -> None:
    process.quieten_libraries()
    host.allow_more_open_files()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write any character
    app(prog_name="epd")
