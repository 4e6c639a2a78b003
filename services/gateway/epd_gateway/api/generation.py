"""One HTTP request for a generation, from its first byte to its last or to the client's leaving."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from fastapi import Request, Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from epd.tasks import race
from epd.telemetry import tracing
from epd_gateway.api.admin import Identity
from epd_gateway.api.body import admitted
from epd_gateway.api.errors import error_body
from epd_gateway.api.middleware import direct_send_of, record_of
from epd_gateway.api.pieces import send_json
from epd_gateway.api.policy import fail
from epd_gateway.api.replies import Replies
from epd_gateway.api.schema import ChatBody, CompletionBody
from epd_gateway.api.transcript import Transcripts
from epd_gateway.budget import Account
from epd_gateway.lenient import validate
from epd_gateway.output import Output, Summary
from epd_gateway.pipeline import Pipeline
from epd_gateway.request import Request as Prompt
from epd_gateway.telemetry.request_log import RequestRecord

_Body = ChatBody | CompletionBody

_LINE_SEPARATORS = [(each.encode(), b"\\u%04x" % ord(each)) for each in "\x85\u2028\u2029"]
"""Clients that split lines as Python does would end an event at these, so they are escaped."""


class _EventStream:
    """Server-sent events. The status goes out with the first, so an early error keeps its own."""

    def __init__(self, send: Send, direct_send: Send) -> None:
        self._send = send
        self._direct_send = direct_send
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
        if not data.isascii():
            for separator, escape in _LINE_SEPARATORS:
                data = data.replace(separator, escape)
        body = b"data: %b\n\n" % data
        send = self._send if last else self._direct_send
        await send({"type": "http.response.body", "body": body, "more_body": not last})


class GenerationResponse(Response):
    """A response that does the work as it is sent, so that it can stop when the client leaves."""

    def __init__(
        self,
        pipeline: Pipeline,
        identity: Identity,
        body: type[ChatBody] | type[CompletionBody],
        replies: type[Replies],
    ) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._identity = identity
        self._body = body
        self._replies = replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pipeline, record = self._pipeline, record_of(scope)

        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def answer(body: _Body, prompts: Sequence[Prompt], account: Account) -> None:
            generate = partial(pipeline.generate, record.id, prompts, account=account)
            replies = self._replies(
                record.id, self._identity.name, pipeline.planner.tokenizer, body
            )
            if body.stream:
                events = _EventStream(send, direct_send_of(scope))
                await self._stream(record, generate, body, replies, events)
            else:
                transcripts = Transcripts(account, prompts[0].logprobs)
                record.summary = await generate(transcripts.add)
                await send_json(replies.whole(transcripts, record.summary), send)

        request = Request(scope, receive)
        with tracing.serving(f"POST {scope['path']}", request.headers):
            tracing.annotate(request_id=record.id)
            async with admitted(request, pipeline, self._convert) as (parsed, account):
                await race(answer(*parsed, account), client_leaves())

    def _convert(self, data: object) -> tuple[_Body, Sequence[Prompt]]:
        body = validate(self._body, data)
        assert isinstance(body, _Body)
        self._identity.check_model(body.model)
        return body, body.requests()

    async def _stream(
        self,
        record: RequestRecord,
        generate: Callable[..., Awaitable[Summary]],
        body: _Body,
        replies: Replies,
        events: _EventStream,
    ) -> None:
        async def write(output: Output) -> None:
            if data := replies.event(output):
                await events.write(data)

        try:
            record.summary = await generate(write, progress=body.return_progress)
        except Exception as error:
            if not events.begun:
                raise
            await events.write(to_json(error_body(fail(record, error))), last=True)
            return
        if body.stream_options.include_usage or body.return_stats:
            await events.write(to_json(replies.last_chunk(record.summary)))
        await events.write(b"[DONE]", last=True)
