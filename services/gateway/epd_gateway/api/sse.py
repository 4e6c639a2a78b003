"""Server-sent events."""

import asyncio
from itertools import chain
from typing import Any

from pydantic_core import to_json
from starlette.types import Send

from epd_gateway.api.pieces import Large, in_pieces, json_fragments

_LINE_SEPARATORS = [(each.encode(), b"\\u%04x" % ord(each)) for each in "\x85\u2028\u2029"]
"""Clients that split lines as Python does would end an event at these, so they are escaped."""


class EventStream:
    """The status goes out with the first event, so an early error keeps its own."""

    def __init__(self, send: Send, direct_send: Send) -> None:
        self._send = send
        self._direct_send = direct_send
        self.begun = False

    async def write(self, data: bytes, *, last: bool = False) -> None:
        await self._write(b"data: %b\n\n" % data, last)

    async def write_named(self, event: dict[str, Any]) -> None:
        """Under the name in its `type`. A `Large` one goes out a piece at a time."""
        fragments = json_fragments(event) if isinstance(event, Large) else [to_json(event)]
        head = b"event: %b\ndata: " % event["type"].encode()
        for piece, is_final in in_pieces(chain([head], fragments, [b"\n\n"])):
            await self._write(piece, last=False)
            if not is_final:
                await asyncio.sleep(0)

    async def close(self) -> None:
        await self._write(b"", last=True)

    async def _write(self, body: bytes, last: bool) -> None:
        if not self.begun:
            self.begun = True
            headers = [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if not body.isascii():
            for separator, escape in _LINE_SEPARATORS:
                body = body.replace(separator, escape)
        send = self._send if last else self._direct_send
        await send({"type": "http.response.body", "body": body, "more_body": not last})
