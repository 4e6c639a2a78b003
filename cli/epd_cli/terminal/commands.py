"""The commands that talk to a running gateway."""

from pathlib import Path
from typing import Annotated, Any

import typer

from epd_cli.flags import with_settings
from epd_cli.help import GroupedHelp
from epd_cli.terminal.settings import Asking, Connection, Extraction

app = typer.Typer()

_ENVIRONMENT = "Every flag is also a variable: --api-key is EPD_API_KEY."


def _flag(variable: str, help: str, **limits: Any) -> Any:
    return typer.Option(envvar=variable, show_envvar=False, help=help, **limits)


_Source = Annotated[
    Path,
    typer.Argument(
        exists=True,
        help="A picture, document or video, a folder of them, or an OpenAI batch JSONL file.",
    ),
]
_Prompt = Annotated[str | None, _flag("EPD_PROMPT", "The question about each file or page.")]
_Concurrency = Annotated[int, _flag("EPD_CONCURRENCY", "Requests at a time.", min=1)]
_Priority = Annotated[int, _flag("EPD_PRIORITY", "Lower goes first, and live requests have 0.")]


@app.command(cls=GroupedHelp, epilog=_ENVIRONMENT)
@with_settings
def chat(
    *,
    prompt: Annotated[
        str | None, typer.Argument(help="A question. Without one, a conversation starts.")
    ] = None,
    image: Annotated[
        list[str] | None, _flag("EPD_IMAGE", "A picture's file or URL. May be repeated.")
    ] = None,
    video: Annotated[
        list[str] | None, _flag("EPD_VIDEO", "A video's file or URL. May be repeated.")
    ] = None,
    file: Annotated[
        list[str] | None,
        _flag("EPD_FILE", "A PDF, TIFF or text file, or its URL. May be repeated."),
    ] = None,
    asking: Asking,
    connection: Connection,
) -> None:
    """Ask a running gateway about pictures, videos or documents, and stream its answer."""
    from epd_cli.terminal.chat import converse
    from epd_cli.terminal.gateway import reporting

    with reporting("chat", connection):
        files = {"image": image or [], "video": video or [], "file": file or []}
        converse(connection, asking, prompt, files)


@app.command(cls=GroupedHelp, epilog=_ENVIRONMENT)
@with_settings
def batch(
    *,
    source: _Source,
    prompt: _Prompt = None,
    output: Annotated[
        Path | None,
        _flag(
            "EPD_OUTPUT", "The results, as JSONL or as a .csv file. Default: SOURCE.results.jsonl."
        ),
    ] = None,
    concurrency: _Concurrency = 16,
    priority: _Priority = 10,
    extraction: Extraction,
    asking: Asking,
    connection: Connection,
) -> None:
    """Ask about many pictures, documents or videos, or run a batch file.

    Run again, it does only the requests that are missing or failed. Exits with 1 if any fails.
    """
    from epd_cli.terminal.batch.run import run_batch
    from epd_cli.terminal.batch.source import read_batch
    from epd_cli.terminal.gateway import reporting

    with reporting("batch", connection):
        work = read_batch(source, prompt, asking, extraction)
        output = output or Path(f"{source.resolve().name.removesuffix('.jsonl')}.results.jsonl")
        if run_batch(connection, work, output, concurrency, priority):
            raise typer.Exit(1)


@app.command(cls=GroupedHelp, epilog=_ENVIRONMENT)
@with_settings
def replay(
    *,
    requests: _Source,
    results: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="What `epd batch` wrote for them.")
    ],
    prompt: _Prompt = None,
    pin: Annotated[bool, _flag("EPD_PIN", "Ask for each result's own system_fingerprint.")] = False,
    concurrency: _Concurrency = 16,
    priority: _Priority = 10,
    extraction: Extraction,
    asking: Asking,
    connection: Connection,
) -> None:
    """Send a batch again, and show where its answers differ and why.

    Exits with 1 unless all are the same.
    """
    from epd_cli.terminal.batch.source import read_batch
    from epd_cli.terminal.gateway import reporting
    from epd_cli.terminal.replay import run_replay

    with reporting("replay", connection):
        items = read_batch(requests, prompt, asking, extraction).items
        if not run_replay(
            connection, items, results, concurrency=concurrency, priority=priority, pin=pin
        ):
            raise typer.Exit(1)


@app.command(cls=GroupedHelp, epilog=_ENVIRONMENT)
@with_settings
def status(*, connection: Connection) -> None:
    """Show a running gateway's workers. Exits with 1 if it cannot serve."""
    from epd_cli.terminal.gateway import reporting
    from epd_cli.terminal.status import show_status

    with reporting("status", connection):
        if not show_status(connection):
            raise typer.Exit(1)
