"""A batch's output, which is also its record of what is done."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from epd.atomic import write_atomically
from epd_cli.terminal.batch.items import Item
from epd_cli.terminal.gateway import CommandError, Json


@dataclass
class Earlier:
    """What earlier runs left, by custom_id."""

    done: set[str] = field(default_factory=set)
    cut_off: set[str] = field(default_factory=set)  # of those that are done
    others: int = 0  # results that belong to no item of this run


class Results(Protocol):
    """Opening them drops failures and a half-written end. A refused file stays as it is."""

    earlier: Earlier

    def add(self, item: Item, result: Json) -> None:
        """The result is in the file when this returns."""

    def finish(self) -> None:
        """Every item now has a result."""

    def close(self) -> None: ...


def is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def other_requests(path: Path, changed: str) -> CommandError:
    return CommandError(
        f"{path} answers other requests, since {changed} has changed: give another --output"
    )


def rewrite(path: Path, data: bytes) -> None:
    if not path.exists():
        write_atomically(path.resolve(), data)
    elif path.read_bytes() != data:
        write_atomically(path.resolve(), data, mode=path.stat().st_mode & 0o777)
