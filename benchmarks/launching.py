"""Starts `epd` services for a benchmark."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from epd_cli.process import LISTENING


class Service:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.pid = process.pid
        self._output = process.stdout

    def address(self, announcement: str = LISTENING) -> str:
        """Waits until it listens. Call it once."""
        for line in self._output or ():
            if line.startswith(announcement):
                return line.removeprefix(announcement).strip()
        raise SystemExit("a service did not start")


@contextlib.contextmanager
def service(*arguments: str, **popen: Any) -> Iterator[Service]:
    command = [sys.executable, "-m", "epd_cli", *arguments, "--port", "0"]
    environment = os.environ | {"EPD_LOG_LEVEL": "warning"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, **popen
    ) as process:
        try:
            yield Service(process)
        finally:
            process.kill()
