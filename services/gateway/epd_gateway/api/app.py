"""The REST routes."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from epd.errors import RequestError, Unauthenticated
from epd.fleet.credentials import is_bearer_of
from epd_gateway.api import admin
from epd_gateway.api.errors import error_response
from epd_gateway.api.exchange import Endpoint, Exchange
from epd_gateway.api.replies import ChatReplies, CompletionReplies
from epd_gateway.api.schema import ChatBody, CompletionBody
from epd_gateway.pipeline import Pipeline
from epd_gateway.settings import LimitSettings

_CHAT = Endpoint("chatcmpl", ChatBody, ChatReplies)
_COMPLETIONS = Endpoint("cmpl", CompletionBody, CompletionReplies)


def create_app(
    pipeline: Pipeline, model: str, limits: LimitSettings, api_key: str | None, grpc_address: str
) -> FastAPI:
    async def authenticate(request: Request) -> None:
        if api_key and not is_bearer_of(api_key, request.headers.get("authorization")):
            raise Unauthenticated("the API key is missing or wrong")

    async def report(request: Request, error: Exception) -> Response:
        return error_response(error)

    app = FastAPI(title="epd", version=version("epd-serve"), openapi_url=None)
    app.add_exception_handler(RequestError, report)
    app.add_exception_handler(HTTPException, report)
    guarded = APIRouter(dependencies=[Depends(authenticate)])
    cluster, started = pipeline.cluster, int(time.time())

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if problem := cluster.problem():
            return JSONResponse({"status": "unavailable", "reason": problem}, 503)
        return JSONResponse({"status": "ok"})

    @guarded.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(pipeline, model, limits, _CHAT)

    @guarded.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(pipeline, model, limits, _COMPLETIONS)

    @guarded.get("/v1/models")
    async def models() -> dict[str, Any]:
        card = {"id": model, "object": "model", "created": started, "owned_by": "epd"}
        longest = (cluster.group(media=False) or cluster).max_model_len
        return {"object": "list", "data": [card | {"root": model, "max_model_len": longest}]}

    @guarded.get("/cluster")
    async def describe_cluster() -> dict[str, Any]:
        directory = cluster.directory
        return {
            "workers": await admin.describe_workers(cluster),
            "model": model,
            "requests": pipeline.requests,
            "redis": "none" if directory is None else "up" if directory.up else "down",
            "grpc_address": grpc_address,
        }

    @guarded.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> dict[str, str]:
        await admin.reset_caches(pipeline)
        return {"status": "ok"}

    app.include_router(guarded)
    return app
