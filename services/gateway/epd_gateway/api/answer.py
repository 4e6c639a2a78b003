"""What an API writes for a generation: the pipeline's outputs in its own shape."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from epd.errors import RequestError
from epd_gateway.api.sse import EventStream
from epd_gateway.api.transcript import Transcripts
from epd_gateway.output import Output, Summary

Json = dict[str, Any]

Generate = Callable[[Callable[[Output], Awaitable[None]]], Awaitable[Summary]]
"""Runs the request, and hands each output to its argument."""


class Answer(Protocol):
    """To one request. What it keeps until the end goes through `transcripts`, which charges it."""

    async def collect(self, generate: Generate, transcripts: Transcripts) -> Json: ...

    async def stream(
        self, generate: Generate, transcripts: Transcripts, events: EventStream, /
    ) -> None: ...

    async def break_off(self, error: RequestError, events: EventStream) -> None:
        """Ends a stream that has begun."""
