"""Reads the targets, has them measured, and reports them side by side."""

import asyncio
import importlib.util
import os
import re
import secrets
import shlex
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import httpx
from pydantic import ValidationError
from rich.console import Console
from rich.table import Table
from rich.text import Text

from epd.errors import StartupError
from epd_cli.bench.measuring import TOPOLOGIES, Target, measure
from epd_cli.bench.recorded import read_recorded
from epd_cli.bench.results import Results, Run, rows
from epd_cli.bench.settings import LoadSettings, OutputSettings, TargetSettings
from epd_cli.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS

_STACK = re.compile(rf"({'|'.join(TOPOLOGIES)})(\s+-.*)?", re.DOTALL)
"""A topology, and perhaps flags."""


def compare(
    targets: Sequence[str], servers: TargetSettings, load: LoadSettings, output: OutputSettings
) -> bool:
    """Whether every workload that a server supports was measured."""
    load = replace(load, workload=_chosen(load))
    recorded = read_recorded(load.requests) if load.requests else ()
    _check(output)
    entries = [entry for target in targets for entry in _read(target)]
    if load.nonce is None:
        load = replace(load, nonce=secrets.randbits(32))
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))

    live = [entry for entry in entries if isinstance(entry, Target)]
    measured: dict[Target, Run] = {}
    runs: list[Run] = []
    for together in [live] if servers.alternate or not live else [[target] for target in live]:
        measured |= asyncio.run(measure(together, servers, load, recorded))
        found = (measured.get(entry) if isinstance(entry, Target) else entry for entry in entries)
        runs = [run for run in found if run]
        if output.json and runs:  # after each, so that an interruption loses little
            output.json.write_text(Results(runs=runs).model_dump_json(indent=1) + "\n")
    if runs:
        _print(runs)
    if output.chart and rows(runs):
        from epd_cli.bench.chart import draw

        draw(runs, output.chart)
    return len(runs) == len(entries) and not any(run.failures for run in runs)


def _chosen(load: LoadSettings) -> tuple[str, ...]:
    names = load.workload or (("replay",) if load.requests else DEFAULT_WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise StartupError(f"--workload {unknown[0]}: choose from {', '.join(WORKLOADS)}")
    if "replay" in names and not load.requests:
        raise StartupError("--workload replay needs --requests FILE")
    if load.requests and not {"replay", "sweep"} & set(names):
        raise StartupError("--requests is used only by --workload replay and sweep")
    return names


def _check(output: OutputSettings) -> None:
    """Before the minutes of measuring, and not after them."""
    for flag, path in (("--json", output.json), ("--chart", output.chart)):
        if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
            raise StartupError(f"{flag}: cannot write a file at {path}")
    if output.chart and output.chart.suffix.lower() not in (".png", ".svg"):
        raise StartupError("--chart must end in .png or .svg")
    if output.chart and not importlib.util.find_spec("matplotlib"):
        raise StartupError("--chart needs matplotlib: install epd-serve[charts]")


def _read(target: str) -> Sequence[Run | Target]:
    """The runs in a file, or a server to measure."""
    is_unnamed = _STACK.fullmatch(target) or Path(target).is_file()
    named = None if is_unnamed else re.fullmatch(r"([^=:]+)=(.+)", target)
    name, place = named.groups() if named else (None, target)
    if _STACK.fullmatch(place):
        try:
            topology, *flags = shlex.split(place)
        except ValueError as error:
            raise StartupError(f"cannot read a topology's flags: {error}") from None
        return [Target(name or place, topology, tuple(flags))]
    if place.startswith(("http://", "https://")):
        try:
            return [Target(name or httpx.URL(place).netloc.decode(), place)]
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
            # A file from an earlier release lacks the newer settings.
            if name not in ignored and str(value) != str(runs[0].settings.get(name, value)):
                notes.append(f"{run.name} ran with another --{name.replace('_', '-')}: {value}")
    for note in notes:
        console.print(note, soft_wrap=True)
