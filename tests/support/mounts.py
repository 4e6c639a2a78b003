"""Disks that really fill up, become read-only, hang or fall behind."""

import asyncio
import contextlib
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from epd.disk.folder import BoundedFolder
from epd.transfer.tiers.writer import TierWriter

_SCRIPT = """mount -t tmpfs -o size=$1 none "$0" && echo &&
while read options; do mount -o remount,$options "$0" && echo || exit; done"""


@dataclass
class Mount:
    path: Path
    shell: subprocess.Popen

    def remount(self, options):
        print(options, file=self.shell.stdin, flush=True)
        assert self.shell.stdout.readline()


@contextlib.contextmanager
def small_disk(folder, size_bytes):
    """It is mounted in a namespace that ends with the test, and is reached through /proc."""
    if not shutil.which("unshare"):
        pytest.skip("it needs Linux's namespaces")
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        _SCRIPT,
        folder,
        str(size_bytes),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sh:
        if not sh.stdout.readline():
            pytest.skip("this user may not mount in a namespace")
        yield Mount(Path(f"/proc/{sh.pid}/root{folder}"), sh)


def hang_writes(fifo):
    """A `prepare` hook. Every write to a cache folder opens `fifo`, and so never returns."""
    BoundedFolder.write = lambda *_: fifo.read_bytes()


def write_only_when_drained():
    """A `prepare` hook. It stands for a folder that has fallen behind."""
    TierWriter.run = lambda _: asyncio.Event().wait()
