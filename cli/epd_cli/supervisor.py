"""Keeps child processes running, and leaves none behind."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from epd.errors import StartupError
from epd.tasks import race
from epd_cli.flags import ENV_PREFIX
from epd_cli.process import LISTENING

log = logging.getLogger(__name__)

_FIRST_BACKOFF_S = 0.25
_LONGEST_BACKOFF_S = 30.0
_KILL_TIMEOUT_S = 10.0
_LOOK_S = 0.5
_STEADY_S = 10.0
"""A child that had been up this long is restarted without the delay that earlier deaths earned."""

# Leads the children's process group and waits on a pipe. The pipe closes when the supervisor
# ends, even by SIGKILL, and then the whole group is killed, stopped members included.
_REAPER = 'trap "" INT TERM HUP; read line; rm -rf "$0"; kill -s KILL 0'


@dataclass(frozen=True)
class ProcessGroup:
    """A process group, and a private folder, that do not outlive this process."""

    id: int
    folder: Path


@contextlib.contextmanager
def process_group() -> Iterator[ProcessGroup]:
    # The folder holds a Unix socket, whose path may have about 100 bytes.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 70 else "/tmp"
    folder = tempfile.mkdtemp(prefix="epd-", dir=parent)
    command = ["/bin/sh", "-c", _REAPER, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as reaper:
        yield ProcessGroup(reaper.pid, Path(folder))


@dataclass(eq=False)
class Child:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    ready_text: str  # on its standard output, when it is up
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    on_exit: Callable[[], None] = lambda: None
    _process: asyncio.subprocess.Process | None = None
    _stopping: bool = False
    _found_frozen: bool = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def keep_running(self, group: int, watchdog_timeout_s: float) -> None:
        """Raises if the child dies before it was ever ready, and restarts it after that.

        A stopped process is surely not at work, so it gets only half of the watchdog's time.
        """
        try:
            await race(self._restart_forever(group), self._kill_when_frozen(watchdog_timeout_s / 2))
        finally:
            if self._process is not None and self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError, TimeoutError):
                    self._process.kill()
                    async with asyncio.timeout(_KILL_TIMEOUT_S):
                        await self._process.communicate()

    async def _restart_forever(self, group: int) -> None:
        backoff_s = _FIRST_BACKOFF_S
        while not self._stopping:
            self._found_frozen = False
            self._process = process = await asyncio.create_subprocess_exec(
                *self.command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                process_group=group,
            )
            assert process.stdout is not None
            ready_at, last_line = None, b""
            async for last_line in process.stdout:
                if self.ready_text.lower().encode() in last_line.lower():
                    ready_at = time.monotonic()
                    self.ready.set()
            ending = exit_reason(await process.wait())
            self.on_exit()
            if self._stopping:
                return
            if not self.ready.is_set() and not self._found_frozen:
                last_words = f": {last_line.decode(errors='replace').strip()}" if last_line else ""
                raise StartupError(f"{self.name} {ending} while starting{last_words}")
            if ready_at is not None and time.monotonic() - ready_at > _STEADY_S:
                backoff_s = _FIRST_BACKOFF_S
            log.warning("%s %s; restarting it in %g s", self.name, ending, backoff_s)
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, _LONGEST_BACKOFF_S)

    async def _kill_when_frozen(self, timeout_s: float) -> None:
        """Covers what has no watchdog of its own: Redis, and a service that is still loading.

        It counts its looks and reads no clock, since it may itself be suspended between two.
        """
        frozen_s, mark = 0.0, None
        while True:
            await asyncio.sleep(_LOOK_S)
            earlier, mark = mark, _mark_if_stopped(self.pid)
            frozen_s = frozen_s + _LOOK_S if mark and mark == earlier else 0.0
            if frozen_s >= timeout_s and self._process is not None:
                log.warning("%s has been frozen for %g s", self.name, frozen_s)
                frozen_s, self._found_frozen = 0.0, True
                with contextlib.suppress(ProcessLookupError):
                    self._process.kill()

    async def stop(self, timeout_s: float) -> None:
        """Ask it to drain. One that does not is killed when `keep_running` is cancelled."""
        self._stopping = True
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                self._process.terminate()
                async with asyncio.timeout(timeout_s):
                    await self._process.wait()


def service_child(name: str, command: Sequence[str], settings: Mapping[str, str]) -> Child:
    """An `epd` command that has these settings, and none of this process's."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(ENV_PREFIX)}
    # -P: a folder named like one of our packages in the working directory must not be imported.
    python = [sys.executable, "-P", "-m", "epd_cli"]
    return Child(name, [*python, *command], {**inherited, **settings}, LISTENING)


def _mark_if_stopped(pid: int | None) -> object:
    """It changes if the process has run in between, as one does that `cpulimit` throttles."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if pid and (process := psutil.Process(pid)).status() == psutil.STATUS_STOPPED:
            return pid, process.cpu_times(), process.num_ctx_switches()
    return None


def exit_reason(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
