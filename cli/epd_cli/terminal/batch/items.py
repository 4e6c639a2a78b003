"""What a batch consists of. A request's body is held in memory only during its turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from blake3 import blake3

from epd_cli.terminal.gateway import CommandError, Json


@dataclass(frozen=True)
class Item:
    custom_id: str
    id: str  # a digest of what is asked, by which a later run knows its own results
    load: Callable[[], tuple[str, Json]]  # the route and the body; raises CommandError or OSError
    file: str | None = None
    page: int | None = None  # from 1, if the item is one page of its file


@dataclass(frozen=True)
class Batch:
    items: Sequence[Item]
    question: str  # a digest of what all the items have in common
    schema: Json | None = None
    per_page: bool = False
    skipped: Sequence[Path] = ()


def request_id(asked: bytes) -> str:
    return f"batch_req_{blake3(asked).hexdigest(12)}"


def refuse(reason: str) -> NoReturn:
    """The `load` of an item that is known to fail."""
    raise CommandError(reason)
