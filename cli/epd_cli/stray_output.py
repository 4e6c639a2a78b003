"""A small process beside each service with JSON logs, which wraps whatever else it prints.

C libraries, `print` and stack dumps write straight to a file descriptor. A thread that read them
would lose a crash's last words, and block a writer that holds the GIL. This file is run as a
script, with only the standard library.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from datetime import UTC, datetime

_MARK = "\0caught up?\n"
_CATCH_UP_S = 2.0


class StrayOutput:
    """Takes over standard output and error, for this process and its children.

    The relay ends when the last of them has. Its own session keeps signals to the group from it.
    """

    def __init__(self, service: str) -> None:
        self._relay = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, service],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._relay.stdin
        for descriptor in (1, 2):
            os.dup2(self._relay.stdin.fileno(), descriptor)

    def catch_up(self) -> None:
        """Waits until all is written, since a container ends with its first process."""
        assert self._relay.stdout
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            os.write(2, f"\n{_MARK}".encode())
            select.select([self._relay.stdout], [], [], _CATCH_UP_S)


def _as_record(line: str, service: str) -> str:
    """A child's own records pass as they are."""
    with contextlib.suppress(ValueError):
        if line.startswith('{"time": ') and json.loads(line):
            return line
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": "warning", "service": service, "message": line})


def _relay(service: str) -> None:
    with open(0, encoding="utf-8", errors="backslashreplace") as lines:
        for line in lines:
            if line == _MARK:
                with contextlib.suppress(OSError):
                    os.write(1, b".")
            elif line.strip():
                sys.stderr.write(_as_record(line.rstrip(), service) + "\n")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process of a unit
    _relay(sys.argv[1])
