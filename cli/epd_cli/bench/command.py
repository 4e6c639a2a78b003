"""`epd bench`."""

from typing import Annotated

import typer

from epd_cli import process
from epd_cli.bench.settings import LoadSettings, OutputSettings, TargetSettings
from epd_cli.flags import with_settings
from epd_cli.help import GroupedHelp

app = typer.Typer()

_TARGETS = (
    "Each is a server's URL, a topology to start here (e/p/d, e/pd, ep/d, epd) or an earlier "
    "--json file. A topology may have flags of `epd serve`, as in 'e/p/d --no-speculation'. "
    "NAME=TARGET names it. Ratios are against the first."
)


@app.command(cls=GroupedHelp, epilog="A topology is started with the EPD_* variables that are set.")
@with_settings
def bench(
    *,
    targets: Annotated[list[str], typer.Argument(help=_TARGETS, show_default=False)],
    servers: TargetSettings,
    load: LoadSettings,
    output: OutputSettings,
) -> None:
    """Measure OpenAI-style servers, or epd's topologies, side by side."""
    from epd_cli.bench.comparison import compare

    with process.reporting("bench", "warning"):
        if not compare(targets, servers, load, output):
            raise typer.Exit(1)
