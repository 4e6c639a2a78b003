"""The routes that tokenise or count. A reply may be large, so it is sent while still charged."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from epd_gateway.api.body import admitted
from epd_gateway.api.errors import renaming
from epd_gateway.api.pieces import send_json
from epd_gateway.api.schema import DetokenizeBody, GenerationBody, TokenizeBody
from epd_gateway.budget import Account
from epd_gateway.lenient import validate
from epd_gateway.pipeline import Pipeline
from epd_gateway.request import Request as Prompt

T = TypeVar("T")


class _JsonResponse(Response, ABC, Generic[T]):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self._pipeline = pipeline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        async with admitted(request, self._pipeline, self._convert) as (both, account):
            model, parsed = both
            await self._pipeline.models.check(model)
            await send_json(await self._answer(parsed, account), send)

    @abstractmethod
    def _convert(self, data: object) -> tuple[str | None, T]:
        """The model that the body names, and what it asks."""

    @abstractmethod
    async def _answer(self, parsed: T, account: Account) -> dict[str, Any]: ...


class TokenizeResponse(_JsonResponse[tuple[Prompt, bool]]):
    def _convert(self, data: object) -> tuple[str | None, tuple[Prompt, bool]]:
        body = validate(TokenizeBody, data)
        return body.model, (body.request(), body.return_token_strs)

    async def _answer(self, parsed: tuple[Prompt, bool], account: Account) -> dict[str, Any]:
        prompt, wants_pieces = parsed
        tokens = await self._pipeline.tokenize(prompt, account)
        pieces = map(self._pipeline.planner.tokenizer.piece, tokens)
        return {
            "count": len(tokens),
            "max_model_len": self._pipeline.max_model_len,
            "tokens": tokens,
            "token_strs": pieces if wants_pieces else None,
        }


class CountResponse(_JsonResponse[Prompt]):
    """The length of the prompt that `body` would generate from. The reply also has `fields`."""

    def __init__(self, pipeline: Pipeline, body: type[GenerationBody], **fields: str) -> None:
        super().__init__(pipeline)
        self._body = body
        self._fields = fields

    def _convert(self, data: object) -> tuple[str | None, Prompt]:
        body = validate(self._body, data)
        (prompt,) = body.requests()
        return body.model, prompt

    async def _answer(self, parsed: Prompt, account: Account) -> dict[str, Any]:
        with renaming(self._body.own_names):
            tokens = await self._pipeline.tokenize(parsed, account)
        return {**self._fields, "input_tokens": len(tokens)}


class DetokenizeResponse(_JsonResponse[list[int]]):
    def _convert(self, data: object) -> tuple[str | None, list[int]]:
        body = validate(DetokenizeBody, data)
        return body.model, body.tokens

    async def _answer(self, parsed: list[int], account: Account) -> dict[str, Any]:
        return {"prompt": await self._pipeline.planner.detokenize(parsed, account)}
