"""A small process beside each service, which kills the service if its heartbeats stop.

Nothing inside a process can do that job. A thread is frozen with it, or shut out by the GIL, and a
timer runs on through a suspension and fires on waking. This file is run as a script, with only the
standard library.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

BEAT_S = 0.5
STACKS_SIGNAL = signal.SIGUSR1
"""The service must answer it by printing its stacks."""


class Watchdog:
    """Lives as long as the calling process, whose end closes the pipe between them."""

    def __init__(self, timeout_s: float) -> None:
        beats, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(timeout_s)]
        self._process = subprocess.Popen(command, stdin=beats, stdout=subprocess.DEVNULL)
        os.close(beats)

    def beat(self) -> None:
        with contextlib.suppress(OSError):  # a service outlives a watchdog that is stopped or gone
            os.write(self._pipe, b".")


def _watch(service: int, timeout_s: float) -> None:
    """A wait counts for BEAT_S however long it took, so time spent suspended together does not."""
    silent_s = 0.0
    while os.getppid() == service:
        if select.select([sys.stdin], [], [], BEAT_S)[0]:
            if not os.read(sys.stdin.fileno(), 1 << 16):
                return
            silent_s = 0.0
        elif (silent_s := silent_s + BEAT_S) > timeout_s:
            reason = f"process {service} has stood still for {timeout_s:g} s (--watchdog-timeout-s)"
            try:
                print(f"epd: {reason}, and is killed", file=sys.stderr)
                os.kill(service, STACKS_SIGNAL)
                time.sleep(BEAT_S)
            finally:
                os.kill(service, signal.SIGKILL)
            return


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group, they start a drain
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ProcessLookupError):
        _watch(int(sys.argv[1]), float(sys.argv[2]))
