"""Parts for the GPU check's runner, each of which ends in its own way."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def sound(bench):
    bench.check("all is well", True)


def wrong(bench):
    bench.check("all is well", True)
    bench.check("two and two make four", False, "5")


def idle(bench):
    bench.note("nothing to do")


def raising(bench):
    bench.check("all is well", True)
    raise RuntimeError(f"no luck in {Path.home() / 'models'} with {os.environ['HF_TOKEN']}")


def _start_a_server(bench):
    """In a process group of its own, as the workers of `epd serve` are."""
    sleeper = subprocess.Popen(
        [sys.executable, "-c", "import time; time.sleep(600)"], process_group=0
    )
    bench.note(str(sleeper.pid))


def crashing(bench):
    _start_a_server(bench)
    os.kill(os.getpid(), signal.SIGKILL)


def hanging(bench):
    bench.check("all is well", True)
    _start_a_server(bench)
    time.sleep(600)


def clocked(bench):
    started = time.monotonic()
    time.sleep(0.3)
    bench.check("it ran", True, f"{started} {time.monotonic()}")
