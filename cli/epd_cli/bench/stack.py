"""Starts `epd serve` in one topology, and measures what the stack costs to keep."""

import asyncio
import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import psutil

from epd.roles import Roles
from epd_cli.bench.client import Failure
from epd_cli.bench.quiet import until_quiet
from epd_cli.bench.results import Figure, figure
from epd_cli.bench.settings import TargetSettings
from epd_cli.flags import environment

_WITHOUT_TLS = {"EPD_SSL_CERTFILE": "", "EPD_SSL_KEYFILE": ""}


@dataclass(frozen=True)
class Stack:
    url: str
    ready_s: float
    supervisor: psutil.Process

    async def figures(self, idle_s: float) -> list[Figure]:
        """Call this after few requests: a host's KV pool takes memory only as it is written."""
        await until_quiet()
        try:
            processes = [self.supervisor, *self.supervisor.children(recursive=True)]
            names = [_name(process) for process in processes]
            memory = [process.memory_full_info() for process in processes]
            before, started = [_cpu_s(process) for process in processes], time.perf_counter()
            await asyncio.sleep(idle_s)
            after, elapsed_s = (
                [_cpu_s(process) for process in processes],
                time.perf_counter() - started,
            )
        except psutil.Error as error:
            raise Failure(f"cannot watch the stack's processes: {error}") from error
        idle: dict[str, float] = {}
        for name, a, b in zip(names, before, after, strict=True):
            idle[name] = max(idle.get(name, 0), 100 * (b - a) / elapsed_s)
        # Linux can count a page that processes share, such as a library's, once.
        shared_once = sum(getattr(each, "pss", each.rss) for each in memory)
        return [
            figure("Start to ready", self.ready_s, "s"),
            figure("Host memory, KV pools aside", shared_once / 1e9, "GB", headline=True),
            figure("Host memory, sum of resident sets", sum(m.rss for m in memory) / 1e9, "GB"),
            *(
                figure(f"Idle CPU: {name}", idle[name], "% of a core", None)
                for name in sorted(idle)
            ),
        ]


@contextlib.asynccontextmanager
async def serving(
    topology: str, settings: TargetSettings, flags: Sequence[str] = ()
) -> AsyncIterator[Stack]:
    command = ["serve", settings.model, "--topology", topology, *flags, "--host", "127.0.0.1"]
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "epd_cli", *command, "--port", "0", "--grpc-port", "0"),
            env=os.environ | environment(settings) | _WITHOUT_TLS,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
        )
        try:
            assert child.stdout
            ready = re.search(r"http://[\d.]+:\d+", (await child.stdout.readline()).decode())
            if ready is None:
                await child.wait()
                log.seek(0)
                raise Failure(log.read().strip().rpartition("\n")[2])
            yield Stack(ready[0], time.perf_counter() - started, psutil.Process(child.pid))
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.terminate()
            await child.wait()


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _name(process: psutil.Process) -> str:
    match process.cmdline():
        case [_, "-P", "-m", "epd_cli", "worker", "--roles", roles]:
            return Roles.from_initials(roles).label
        case [_, "-P", "-m", "epd_cli", command, *_]:
            return command
        case _:
            return process.name()
