"""Runs a program that parses a client's file, and so may crash, loop or grow without end."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import psutil

from epd.errors import Overloaded

Watch = Callable[[int], None]
"""Is told the program's resident bytes while it runs, and may stop it by raising."""

_WATCH_INTERVAL_S = 0.01
_TIMEOUT_S = 300.0  # only against a program that is stuck: each limits its own CPU time
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
"""No fault of the file's: they come from an operator, or from a machine that lacks memory."""


class ChildFailed(Exception):
    """The program ended without an answer."""


class ChildTimedOut(ChildFailed):
    pass


def run_child(
    program: str, arguments: Sequence[object], data: bytes, watch: Watch = lambda _: None
) -> bytes:
    """Blocks, and returns what the Python file `program` wrote. It must first read all of `data`.

    Memory is watched and not capped, because a decoder that is denied some may leave a part of
    its picture out and report success.
    """
    command = [sys.executable, "-P", program, *map(str, arguments)]
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError as error:
        raise Overloaded(f"the process that reads a file cannot start: {error.strerror}") from None
    with child:
        try:
            assert child.stdin is not None
            # `communicate` would write it 4 KiB at a time, and take the GIL for each.
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.write(data)
            child.stdin = None
            output = _output(child, watch)
        finally:
            child.kill()
    if -child.returncode in _OUTSIDE_SIGNALS:
        raise Overloaded("the process that reads a file was killed")
    if child.returncode:
        raise ChildTimedOut if child.returncode == -signal.SIGXCPU else ChildFailed
    return output


def _output(child: subprocess.Popen[bytes], watch: Watch) -> bytes:
    deadline = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=_WATCH_INTERVAL_S)[0]
        with contextlib.suppress(psutil.NoSuchProcess):
            watch(psutil.Process(child.pid).memory_info().rss)
    raise ChildTimedOut
