"""The REST routes."""

from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from epd_gateway.api import admin
from epd_gateway.api.admin import Identity
from epd_gateway.api.anthropic.routes import message_routes
from epd_gateway.api.anthropic.schema import MessagesBody
from epd_gateway.api.errors import routing_error_response
from epd_gateway.api.generation import GenerationResponse
from epd_gateway.api.middleware import AccessMiddleware, RecordingMiddleware
from epd_gateway.api.openapi import document_bodies, takes
from epd_gateway.api.origins import allowed_origins
from epd_gateway.api.policy import RequestPolicy
from epd_gateway.api.replies import ChatReplies, CompletionReplies
from epd_gateway.api.responses.routes import response_routes
from epd_gateway.api.responses.schema import ResponsesBody
from epd_gateway.api.root_path import RootPathMiddleware
from epd_gateway.api.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from epd_gateway.api.tokens import DetokenizeResponse, TokenizeResponse
from epd_gateway.page.docs import add_docs
from epd_gateway.page.routes import page_router
from epd_gateway.pipeline import Pipeline
from epd_gateway.settings import GatewaySettings

Json = dict[str, Any]


def create_app(
    pipeline: Pipeline, identity: Identity, policy: RequestPolicy, settings: GatewaySettings
) -> FastAPI:
    async def report(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        return routing_error_response(error, request.method, request.scope["path"])

    prefix = settings.prefix()
    app = FastAPI(
        title="epd",
        version=identity.version,
        docs_url=None,
        redoc_url=None,
        servers=[{"url": prefix}] if prefix else None,
        # Its own would trace every health check, and record URLs and errors that may quote a user.
        telemetry={"tracing": False, "operation_spans": False, "metrics": False, "logs": False},
    )
    app.add_exception_handler(HTTPException, report)
    app.include_router(_generation_routes(pipeline, identity))
    app.include_router(response_routes(pipeline))
    app.include_router(message_routes(pipeline))
    app.include_router(_token_routes(pipeline, settings))
    app.include_router(_admin_routes(pipeline, identity))
    app.include_router(page_router(), include_in_schema=False)
    add_docs(app)
    document_bodies(
        app, [ChatBody, CompletionBody, ResponsesBody, MessagesBody, TokenizeBody, DetokenizeBody]
    )

    # The last one added is the outermost.
    app.add_middleware(AccessMiddleware, policy=policy)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins(settings),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-ID", "Request-ID", "Retry-After"],
        )
    app.add_middleware(RecordingMiddleware, policy=policy)
    if prefix:
        app.add_middleware(RootPathMiddleware, root=prefix)
    return app


def _generation_routes(pipeline: Pipeline, identity: Identity) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["OpenAI"])

    served = pipeline.models

    def card(name: str) -> Json:
        adapter = served.adapter_of(name)
        group = pipeline.cluster.group(media=False, adapter=adapter)
        return {
            "id": name,
            "object": "model",
            "created": identity.started,
            "owned_by": "epd",
            "root": identity.root,
            "parent": identity.name if adapter else None,
            "max_model_len": (group or pipeline).max_model_len,
        }

    @routes.post("/chat/completions", openapi_extra=takes(ChatBody))
    async def chat_completions() -> Response:
        """Answer a chat, whole or as server-sent events."""
        return GenerationResponse(pipeline, ChatBody, ChatReplies)

    @routes.post("/completions", openapi_extra=takes(CompletionBody))
    async def completions() -> Response:
        """Continue one or more prompts, whole or as server-sent events."""
        return GenerationResponse(pipeline, CompletionBody, CompletionReplies)

    @routes.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": list(map(card, (*served.names, *served.adapters)))}

    @routes.get("/models/{name:path}")
    async def model(name: str) -> Json:
        await served.check(name)
        return card(name or identity.name)

    return routes


def _token_routes(pipeline: Pipeline, settings: GatewaySettings) -> APIRouter:
    routes = APIRouter(tags=["Tokens"])

    @routes.post("/tokenize", openapi_extra=takes(TokenizeBody))
    async def tokenize() -> Response:
        """The tokens of a prompt or a chat, its media included."""
        return TokenizeResponse(pipeline)

    @routes.post("/detokenize", openapi_extra=takes(DetokenizeBody))
    async def detokenize() -> Response:
        return DetokenizeResponse(pipeline)

    async def tokenizer_info() -> Json:
        """The special tokens and the chat template, for a client that has no tokenizer."""
        planner = pipeline.planner
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        tokens = {name: getattr(planner.tokenizer.transformers, name) for name in names}
        return tokens | {"chat_template": planner.template.source}

    # lm-eval prefers this route to its own tokenizer, and then cannot apply a chat template.
    if settings.enable_tokenizer_info_endpoint:
        routes.get("/tokenizer_info")(tokenizer_info)
    return routes


def _admin_routes(pipeline: Pipeline, identity: Identity) -> APIRouter:
    routes = APIRouter(tags=["Operation"])
    cluster = pipeline.cluster

    @routes.head("/health", include_in_schema=False)
    @routes.get("/health")
    async def health() -> Response:
        """200 once a request can be served, and otherwise 503 with the reason."""
        if problem := cluster.problem():
            return JSONResponse({"status": "unavailable", "reason": problem}, 503)
        return JSONResponse({"status": "ok"})

    @routes.get("/version")
    async def version() -> Json:
        return {"version": identity.version}

    @routes.get("/metrics")
    async def metrics() -> Response:
        """This gateway's metrics, for Prometheus."""
        return Response(generate_latest(pipeline.metrics.whole), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/cluster")
    async def describe_cluster() -> Json:
        """Every worker with its load and counters at this moment, and what they offer."""
        return {
            **await admin.describe_fleet(pipeline),
            "model": identity.name,
            "requests": pipeline.requests,
            "redis": admin.redis_state(cluster),
            "grpc_address": identity.grpc_address,
        }

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Json:
        """Empty the caches of this gateway and of every worker."""
        await admin.reset_caches(pipeline)
        return {"status": "ok"}

    return routes
