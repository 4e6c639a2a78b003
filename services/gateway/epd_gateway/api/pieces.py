"""Sends JSON a piece at a time, so that a large reply is never whole in memory or in one turn."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

_PIECE_BYTES = 64 << 10
_ITEMS = 32
_CHARACTERS = 16 << 10


async def send_json(value: Any, send: Send) -> None:
    """A long array in `value` should be an iterator, and then its items are made as they go out."""
    headers = [(b"content-type", b"application/json")]
    for piece, is_last in in_pieces(json_fragments(value)):
        if headers:
            headers += [(b"content-length", b"%d" % len(piece))] * is_last
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            headers = []
        await send({"type": "http.response.body", "body": piece, "more_body": not is_last})
        if not is_last:
            await asyncio.sleep(0)


def json_fragments(value: Any) -> Iterator[bytes]:
    """They add up to `to_json(value)`."""
    if isinstance(value, dict) and value:
        for number, (key, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + to_json(key) + b":"
            yield from json_fragments(item)
        yield b"}"
    elif isinstance(value, Iterator | list | tuple):
        yield b"["
        yield from _items(iter(value))
        yield b"]"
    elif isinstance(value, str) and len(value) > _CHARACTERS:
        yield b'"'
        for start in range(0, len(value), _CHARACTERS):
            yield to_json(value[start : start + _CHARACTERS])[1:-1]
        yield b'"'
    else:
        yield value if isinstance(value, Verbatim) else to_json(value)


class Large(dict[str, Any]):
    """An object in an array that is itself written in pieces. Others there are written whole."""


class Verbatim(bytes):
    """A value that is JSON already. If it is in an array's object, that must be `Large`."""


def _items(items: Iterator[Any]) -> Iterator[bytes]:
    for number, first in enumerate(items):
        if number:
            yield b","
        if isinstance(first, Large):
            yield from json_fragments(first)
        else:
            yield to_json([first, *itertools.islice(items, _ITEMS - 1)])[1:-1]


def in_pieces(fragments: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Each piece, and whether it is the last. Only that one is short."""
    piece = bytearray()
    for fragment in fragments:
        piece += fragment
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece), False
            piece.clear()
    yield bytes(piece), True
