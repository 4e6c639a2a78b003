"""The routes of the Responses API."""

from fastapi import APIRouter, Response

from epd.errors import InvalidRequest
from epd_gateway.api.generation import GenerationResponse
from epd_gateway.api.openapi import takes
from epd_gateway.api.responses.answer import ResponseAnswer
from epd_gateway.api.responses.schema import ResponsesBody
from epd_gateway.api.tokens import CountResponse
from epd_gateway.pipeline import Pipeline

_STORED_PATHS = (
    *("/responses/{id}", "/responses/{id}/{rest:path}"),
    *("/conversations", "/conversations/{rest:path}"),
)


def response_routes(pipeline: Pipeline) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["OpenAI"])

    @routes.post("/responses", openapi_extra=takes(ResponsesBody))
    async def responses() -> Response:
        """Answer a conversation that is sent whole, at once or as server-sent events."""
        return GenerationResponse(pipeline, ResponsesBody, ResponseAnswer)

    @routes.post("/responses/input_tokens", openapi_extra=takes(ResponsesBody))
    async def input_tokens() -> Response:
        """How many tokens a response's prompt has, its media included."""
        return CountResponse(pipeline, ResponsesBody, object="response.input_tokens")

    async def stored() -> Response:
        raise InvalidRequest(
            "this server stores no responses or conversations; "
            "send the whole conversation as the input of POST /v1/responses"
        )

    for path in _STORED_PATHS:
        routes.add_api_route(
            path, stored, methods=["GET", "POST", "DELETE"], include_in_schema=False
        )
    return routes
