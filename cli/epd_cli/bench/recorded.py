"""The user's own requests, read from a file in the format of `epd batch`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epd.errors import StartupError
from epd_cli.terminal.batch.requests import read_requests
from epd_cli.terminal.gateway import CommandError


@dataclass(frozen=True)
class Recorded:
    name: str
    route: str  # below /v1/
    body: dict[str, Any]

    def salted(self, salt: str) -> dict[str, Any]:
        """The body, kept from what other passes over the file left in a server's caches."""
        return self.body | {"cache_salt": f"{salt}{self.body.get('cache_salt') or ''}"}


def read_recorded(path: Path) -> list[Recorded]:
    if path.is_dir():
        raise StartupError(f"--requests: {path} is a folder, and not a JSONL file")
    try:
        loaded = [(item.custom_id, *item.load()) for item in read_requests(path).items]
    except (CommandError, OSError) as error:
        raise StartupError(f"--requests: {error}") from None
    return [Recorded(name, route.removeprefix("/v1/"), body) for name, route, body in loaded]
