"""Measures each target in turn, and reports them side by side."""

import asyncio
import contextlib
import importlib.util
import os
import platform
import re
import secrets
import signal
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import get_args

import httpx
from pydantic import ValidationError
from rich.console import Console
from rich.table import Table
from rich.text import Text

from epd import host
from epd.errors import StartupError
from epd_cli.bench.client import Client, Failure, Unsupported, connect
from epd_cli.bench.content import Content
from epd_cli.bench.results import Results, Run, medians, rows
from epd_cli.bench.settings import LoadSettings, OutputSettings, TargetSettings
from epd_cli.bench.stack import serving
from epd_cli.bench.workloads import WORKLOADS, Round
from epd_cli.console import say
from epd_cli.settings import Topology

_TOPOLOGIES = get_args(Topology)


def compare(
    targets: Sequence[str], servers: TargetSettings, load: LoadSettings, output: OutputSettings
) -> bool:
    """Whether every workload that a server supports was measured."""
    if unknown := [name for name in load.workload if name not in WORKLOADS]:
        raise StartupError(f"--workload {unknown[0]}: choose from {', '.join(WORKLOADS)}")
    _check(output)
    entries = [entry for target in targets for entry in _read(target)]
    if load.nonce is None:
        load = replace(load, nonce=secrets.randbits(32))
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))

    runs, complete = [], True
    for entry in entries:
        try:
            run = entry if isinstance(entry, Run) else asyncio.run(_measure(*entry, servers, load))
        except Failure as failure:
            say(f"epd bench: {failure}")
            complete = False
            continue
        runs.append(run)
        complete &= not run.failures
        if output.json:  # after each, so that an interruption loses little
            output.json.write_text(Results(runs=runs).model_dump_json(indent=1) + "\n")
    if runs:
        _print(runs)
    if output.chart and rows(runs):
        from epd_cli.bench.chart import draw

        draw(runs, output.chart)
    return complete


def _check(output: OutputSettings) -> None:
    """Before the minutes of measuring, and not after them."""
    for flag, path in (("--json", output.json), ("--chart", output.chart)):
        if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise StartupError(f"{flag}: cannot write a file at {path}")
    if output.chart and output.chart.suffix.lower() not in (".png", ".svg"):
        raise StartupError("--chart must end in .png or .svg")
    if output.chart and not importlib.util.find_spec("matplotlib"):
        raise StartupError("--chart needs matplotlib: install epd-serve[charts]")


def _read(target: str) -> Sequence[Run | tuple[str, str]]:
    """The runs in a file, or the name and place of a server to measure."""
    named = None if Path(target).is_file() else re.fullmatch(r"([^=:]+)=(.+)", target)
    name, place = named.groups() if named else (None, target)
    if place in _TOPOLOGIES:
        return [(name or place, place)]
    if place.startswith(("http://", "https://")):
        try:
            return [(name or httpx.URL(place).netloc.decode(), place)]
        except httpx.InvalidURL as error:
            raise StartupError(f"bad URL: {error}") from None
    try:
        runs = Results.model_validate_json(Path(place).read_bytes()).runs
    except OSError as error:
        raise StartupError(
            f"{place} is no http(s) URL, topology or readable file ({error.strerror})"
        ) from None
    except ValidationError:
        raise StartupError(f"{place} was not written by epd bench --json") from None
    if name:
        for run in runs:
            run.name = name if len(runs) == 1 else f"{name} {run.name}"
    return runs


async def _measure(name: str, place: str, servers: TargetSettings, load: LoadSettings) -> Run:
    async with contextlib.AsyncExitStack() as resources:
        try:
            stack = None
            if place in _TOPOLOGIES:
                say(f"{name}: starting")
                stack = await resources.enter_async_context(serving(place, servers))
            client = await resources.enter_async_context(
                connect(stack.url if stack else place, servers)
            )
            run = Run(
                name=name, model=client.model, client_machine=_machine(), settings=asdict(load)
            )
            warm_up = _round(client, load, "warm-up", 0)
            await client.chat(warm_up.story(), 8)
            if stack:
                with contextlib.suppress(Unsupported):
                    await warm_up.first_token_s(warm_up.question(warm_up.content.photo()))
                run.figures += await stack.figures(servers.idle_s)
        except Failure as failure:
            raise Failure(f"{name}: {failure}") from failure
        await _run_workloads(run, client, load)
    return run


async def _run_workloads(run: Run, client: Client, load: LoadSettings) -> None:
    chosen = list(dict.fromkeys(load.workload or WORKLOADS))
    for number, workload in enumerate(chosen, start=1):
        say(f"{run.name}: {workload} ({number} of {len(chosen)})")
        try:
            rounds = [
                await WORKLOADS[workload](_round(client, load, workload, repeat))
                for repeat in range(load.repeats)
            ]
        except Unsupported as refusal:
            run.unsupported[workload] = str(refusal)
        except Failure as failure:
            run.failures[workload] = str(failure)
        else:
            run.figures += medians(rounds)


def _round(client: Client, load: LoadSettings, workload: str, repeat: int) -> Round:
    """Its content does not depend on the server, nor on which other workloads run."""
    return Round(client, Content(load.seed, load.nonce or 0, repeat, *workload.encode()), load)


def _machine() -> str:
    processor = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    return f"{host.cores()} CPU cores ({processor})"


def _print(runs: Sequence[Run]) -> None:
    table = Table("Measure", box=None, pad_edge=False)
    for run in runs:
        table.add_column(Text(run.name), justify="right")
    for row in rows(runs):
        table.add_row(Text(row.figure.name), *(Text(row.text(i)) for i in range(len(runs))))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 500
    console.print(table)

    notes = [f"In brackets: how many times better than {runs[0].name}."] * (len(runs) > 1)
    for run in runs:
        notes += [f"{run.name} refused {name}: {why}" for name, why in run.unsupported.items()]
        notes += [f"{run.name} failed {name}: {why}" for name, why in run.failures.items()]
        ignored = ("nonce", "repeats", "workload")
        for name, value in run.settings.items():
            if name not in ignored and value != runs[0].settings.get(name):
                notes.append(f"{run.name} ran with another --{name.replace('_', '-')}: {value}")
    for note in notes:
        console.print(note, soft_wrap=True)
