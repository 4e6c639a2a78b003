"""The routes of the Messages API."""

from fastapi import APIRouter, Response

from epd_gateway.api.anthropic.answer import MessageAnswer
from epd_gateway.api.anthropic.schema import MessagesBody
from epd_gateway.api.generation import GenerationResponse
from epd_gateway.api.openapi import takes
from epd_gateway.api.tokens import CountResponse
from epd_gateway.pipeline import Pipeline


def message_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["Anthropic"])

    @routes.post("/messages", openapi_extra=takes(MessagesBody))
    async def messages() -> Response:
        """Answer a conversation, whole or as server-sent events."""
        return GenerationResponse(pipeline, MessagesBody, MessageAnswer)

    @routes.post("/messages/count_tokens", openapi_extra=takes(MessagesBody))
    async def count_tokens() -> Response:
        """How many tokens a conversation's prompt has, its media included."""
        return CountResponse(pipeline, MessagesBody)

    return routes
