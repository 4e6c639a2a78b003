"""Runs the workloads on servers that are up together, and take turns round by round."""

import contextlib
import platform
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from epd import host
from epd_cli.bench.client import Client, Failure, Unsupported, connect
from epd_cli.bench.content import Content
from epd_cli.bench.quiet import until_quiet
from epd_cli.bench.recorded import Recorded
from epd_cli.bench.results import Figure, Run, medians
from epd_cli.bench.round import Round
from epd_cli.bench.settings import LoadSettings, TargetSettings
from epd_cli.bench.stack import serving
from epd_cli.bench.workloads import WORKLOADS
from epd_cli.console import say
from epd_cli.settings import Topology

TOPOLOGIES = get_args(Topology)


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    place: str  # a URL or a topology
    flags: tuple[str, ...] = ()  # for a topology's `epd serve`


@dataclass(frozen=True, eq=False)
class _Server:
    run: Run
    client: Client


async def measure(
    targets: Sequence[Target],
    settings: TargetSettings,
    load: LoadSettings,
    recorded: Sequence[Recorded],
) -> dict[Target, Run]:
    """A target that cannot be reached is reported, and left out."""
    servers: dict[Target, _Server] = {}
    async with contextlib.AsyncExitStack() as resources:
        for target in targets:
            try:
                servers[target] = await _open(target, settings, load, resources)
            except Failure as failure:
                say(f"epd bench: {target.name}: {failure}")
        names = ", ".join(target.name for target in servers)
        chosen = list(dict.fromkeys(load.workload)) if servers else []
        for number, workload in enumerate(chosen, start=1):
            say(f"{names}: {workload} ({number} of {len(chosen)})")
            await _take_turns(list(servers.values()), workload, load, recorded)
    return {target: server.run for target, server in servers.items()}


async def _open(
    target: Target,
    settings: TargetSettings,
    load: LoadSettings,
    resources: contextlib.AsyncExitStack,
) -> _Server:
    stack = None
    if target.place in TOPOLOGIES:
        say(f"{target.name}: starting")
        stack = await resources.enter_async_context(serving(target.place, settings, target.flags))
    url = stack.url if stack else target.place
    client = await resources.enter_async_context(connect(url, settings))
    run = Run(
        name=target.name, model=client.model, client_machine=_machine(), settings=asdict(load)
    )
    warm_up = _round(client, load, "warm-up", 0)
    await client.chat(warm_up.story(), 8)
    if stack:
        with contextlib.suppress(Unsupported):
            await warm_up.first_token_s(warm_up.question(warm_up.content.photo()))
        run.figures += await stack.figures(settings.idle_s)
    return _Server(run, client)


async def _take_turns(
    servers: Sequence[_Server], workload: str, load: LoadSettings, recorded: Sequence[Recorded]
) -> None:
    rounds: dict[_Server, list[list[Figure]]] = {server: [] for server in servers}
    for repeat in range(load.repeats):
        for server in list(rounds):
            if len(servers) > 1:
                await until_quiet()
            try:
                round = _round(server.client, load, workload, repeat, recorded)
                rounds[server].append(await WORKLOADS[workload](round))
            except Failure as failure:
                run = server.run
                reasons = run.unsupported if isinstance(failure, Unsupported) else run.failures
                reasons[workload] = str(failure)
                del rounds[server]
    for server, figures_by_round in rounds.items():
        server.run.figures += medians(figures_by_round)


def _round(
    client: Client,
    load: LoadSettings,
    workload: str,
    repeat: int,
    recorded: Sequence[Recorded] = (),
) -> Round:
    """Its content does not depend on the server, nor on which other workloads run."""
    content = Content(load.seed, load.nonce or 0, repeat, *workload.encode())
    return Round(client, content, load, recorded)


def _machine() -> str:
    processor = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    return f"{host.cores()} CPU cores ({processor})"
