"""Starts `epd` services for a benchmark."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from epd_cli.process import LISTENING


class Service:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.pid = process.pid
        self._output = process.stdout

    def address(self) -> str:
        """Waits until it listens. Call it once."""
        for line in self._output or ():
            if line.startswith(LISTENING):
                return line.removeprefix(LISTENING).strip()
        raise SystemExit("a service did not start")


@contextlib.contextmanager
def service(*arguments: str) -> Iterator[Service]:
    command = [sys.executable, "-m", "epd_cli", *arguments, "--port", "0"]
    environment = os.environ | {"EPD_LOG_LEVEL": "warning"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield Service(process)
        finally:
            process.kill()
