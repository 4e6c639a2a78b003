"""One HTTP request for a generation, from its first byte to its last or to the client's leaving."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from epd.tasks import race
from epd_gateway import request as pipeline_request
from epd_gateway.api.body import read_json
from epd_gateway.api.errors import UnknownModel, describe, error_response
from epd_gateway.api.replies import Replies
from epd_gateway.api.schema import ChatBody, CompletionBody, GenerationBody, validate
from epd_gateway.pipeline import Pipeline
from epd_gateway.request import Delta
from epd_gateway.settings import LimitSettings
from epd_gateway.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Endpoint:
    id_prefix: str
    body: type[ChatBody] | type[CompletionBody]
    replies: Callable[[str, str, Tokenizer, bool], Replies]


class _Events:
    """Server-sent events. The status goes out with the first, so an early error keeps its own."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.begun = False

    async def write(self, data: bytes, *, last: bool = False) -> None:
        if not self.begun:
            self.begun = True
            headers = [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        body = b"data: " + data + b"\n\n"
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


class Exchange(Response):
    """A response that does the work as it is sent, so that it can stop when the client leaves."""

    def __init__(
        self, pipeline: Pipeline, model: str, limits: LimitSettings, endpoint: Endpoint
    ) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._model = model
        self._limits = limits
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = _Events(send)

        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def answer(request: pipeline_request.Request, body: GenerationBody) -> None:
            tokenizer = self._pipeline.planner.tokenizer
            replies = self._endpoint.replies(request.id, self._model, tokenizer, body.return_stats)
            if body.stream:
                await self._stream(request, body, replies, events)
            else:
                whole = to_json(await self._collect(request, replies))
                await Response(whole, media_type="application/json")(scope, receive, send)

        try:
            with self._pipeline.admit():
                data = await read_json(Request(scope, receive), self._limits)
                body: Any = validate(self._endpoint.body, data)
                if body.model and body.model != self._model:
                    raise UnknownModel(f"the only model here is {self._model!r}", "model")
                request = body.request(f"{self._endpoint.id_prefix}-{secrets.token_hex(12)}")
                await race(answer(request, body), client_leaves())
        except ClientDisconnect:
            pass
        except Exception as error:
            if events.begun:
                await events.write(to_json(describe(error)[1]), last=True)
            else:
                await error_response(error)(scope, receive, send)

    async def _stream(
        self,
        request: pipeline_request.Request,
        body: GenerationBody,
        replies: Replies,
        events: _Events,
    ) -> None:
        async def emit(delta: Delta) -> None:
            await events.write(to_json(replies.chunk(delta)))

        summary = await self._pipeline.generate(request, emit)
        if body.stream_options.include_usage or body.return_stats:
            await events.write(to_json(replies.last_chunk(summary)))
        await events.write(b"[DONE]", last=True)

    async def _collect(self, request: pipeline_request.Request, replies: Replies) -> object:
        deltas: list[Delta] = []

        async def emit(delta: Delta) -> None:
            deltas.append(delta)

        summary = await self._pipeline.generate(request, emit)
        return replies.whole(deltas, summary)
