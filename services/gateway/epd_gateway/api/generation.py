"""One HTTP request for a generation, from its first byte to its last or to the client's leaving."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from epd.tasks import race
from epd.telemetry import tracing
from epd_gateway.api.answer import Answer
from epd_gateway.api.body import admitted
from epd_gateway.api.errors import renaming
from epd_gateway.api.middleware import direct_send_of, record_of
from epd_gateway.api.pieces import send_json
from epd_gateway.api.policy import fail
from epd_gateway.api.schema import GenerationBody
from epd_gateway.api.sse import EventStream
from epd_gateway.api.transcript import Transcripts
from epd_gateway.budget import Account
from epd_gateway.lenient import validate
from epd_gateway.output import Summary
from epd_gateway.pipeline import Pipeline
from epd_gateway.pipeline import Send as SendOutput
from epd_gateway.request import Request as Prompt
from epd_gateway.text.tokenizer import Tokenizer

Body = TypeVar("Body", bound=GenerationBody)


class GenerationResponse(Response, Generic[Body]):
    """A response that does the work as it is sent, so that it can stop when the client leaves.

    An API is its `body`, and an `answer` made from the request's id and the model's name.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        body: type[Body],
        answer: Callable[[str, str, Tokenizer, Body], Answer],
    ) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._body = body
        self._new_answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        request = Request(scope, receive)
        with tracing.serving(f"POST {scope['path']}", request.headers):
            tracing.annotate(request_id=record_of(scope).id)
            async with admitted(request, self._pipeline, self._convert) as (parsed, account):
                await race(self._answer(*parsed, account, scope, send), client_leaves())

    def _convert(self, data: object) -> tuple[Body, Sequence[Prompt]]:
        body = validate(self._body, data)
        return body, body.requests()

    async def _answer(
        self, body: Body, prompts: Sequence[Prompt], account: Account, scope: Scope, send: Send
    ) -> None:
        pipeline, record = self._pipeline, record_of(scope)

        async def generate(take: SendOutput) -> Summary:
            progress = body.stream and body.return_progress
            with renaming(body.own_names):
                record.summary = await pipeline.generate(
                    record, prompts, take, account, progress=progress
                )
            return record.summary

        model = pipeline.models.in_replies(body.model)
        answer = self._new_answer(record.id, model, pipeline.planner.tokenizer, body)
        transcripts = Transcripts(account, prompts[0].logprobs, streamed=body.stream)
        if not body.stream:
            return await send_json(await answer.collect(generate, transcripts), send)
        events = EventStream(send, direct_send_of(scope))
        try:
            await answer.stream(generate, transcripts, events)
        except Exception as error:
            if not events.begun:
                raise
            await answer.break_off(fail(record, error), events)
