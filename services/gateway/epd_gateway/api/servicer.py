"""GatewayService: the pipeline over gRPC."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any

import grpc

from epd import wire
from epd.errors import RequestError, Unauthenticated
from epd.fleet.credentials import is_bearer_of
from epd.fleet.status import status_code
from epd.telemetry import tracing
from epd.v1 import gateway_pb2 as pb
from epd_gateway.api import admin, messages
from epd_gateway.api.schema import DetokenizeBody, TokenizeBody, validate
from epd_gateway.journal import Entry
from epd_gateway.pipeline import Pipeline
from epd_gateway.request import Delta, Event, Progress, Request

SERVICE = pb.DESCRIPTOR.services_by_name["GatewayService"]


class GatewayServicer:
    def __init__(self, pipeline: Pipeline, identity: admin.Identity, api_key: str | None) -> None:
        self._pipeline = pipeline
        self._identity = identity
        self._api_key = api_key

    async def Chat(self, request: pb.ChatRequest, context: Any) -> None:
        async with self._call("Chat", context) as entry:
            requests = [messages.chat_request(request, self._pipeline.limits)]
            await self._generate(entry, requests, request.options, pb.ChatResponse, context)

    async def Complete(self, request: pb.CompleteRequest, context: Any) -> None:
        async with self._call("Complete", context) as entry:
            requests = messages.completion_requests(request, self._pipeline.limits)
            await self._generate(entry, requests, request.options, pb.CompleteResponse, context)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with self._call("Tokenize", context):
            if request.HasField("chat"):
                prompt = messages.chat_request(request.chat, self._pipeline.limits)
            else:
                body = wire.set_fields(request) | {"prompt": request.text}
                prompt = validate(TokenizeBody, body).request()
            with self._pipeline.admit():
                tokens = await self._pipeline.tokenize(prompt)
            pieces = map(self._pipeline.planner.tokenizer.piece, tokens)
            return pb.TokenizeResponse(
                tokens=tokens, token_strs=pieces if request.return_token_strs else ()
            )

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Any
    ) -> pb.DetokenizeResponse:
        async with self._call("Detokenize", context):
            body = validate(DetokenizeBody, {"tokens": list(request.tokens)})
            with self._pipeline.admit():
                text = await self._pipeline.planner.detokenize(body.tokens)
            return pb.DetokenizeResponse(text=text)

    async def GetModel(self, request: pb.GetModelRequest, context: Any) -> pb.GetModelResponse:
        async with self._call("GetModel", context, routine=True):
            return pb.GetModelResponse(
                id=self._identity.name,
                root=self._identity.root,
                max_model_len=self._pipeline.max_model_len,
                server_version=self._identity.version,
            )

    async def GetCluster(
        self, request: pb.GetClusterRequest, context: Any
    ) -> pb.GetClusterResponse:
        async with self._call("GetCluster", context, routine=True):
            return pb.GetClusterResponse(
                workers=await admin.ask_workers(self._pipeline.cluster),
                requests=self._pipeline.requests,
                redis=admin.redis_state(self._pipeline.cluster),
            )

    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, context: Any
    ) -> pb.ResetPrefixCacheResponse:
        async with self._call("ResetPrefixCache", context):
            await admin.reset_caches(self._pipeline)
            return pb.ResetPrefixCacheResponse()

    @contextlib.asynccontextmanager
    async def _call(self, method: str, context: Any, routine: bool = False) -> AsyncIterator[Entry]:
        """Every method runs within this, which checks the API key and logs the outcome."""
        metadata = dict(context.invocation_metadata())
        entry, outcome = Entry(f"gRPC {method}", metadata.get("x-request-id")), "cancelled"
        tracing.annotate(request_id=entry.id)
        try:
            if self._api_key and not is_bearer_of(self._api_key, metadata.get("authorization")):
                raise Unauthenticated("the API key is missing or wrong")
            await context.send_initial_metadata([("x-request-id", entry.client_id or entry.id)])
            yield entry
            outcome = "OK"
        except grpc.aio.BaseError:  # a write to a caller that has left
            raise
        except RequestError as error:
            entry.error, outcome = error, status_code(error).name
            raise
        except Exception as error:
            entry.error, outcome = error, "INTERNAL"
            raise RequestError(f"the gateway failed with {type(error).__name__}") from None
        finally:
            entry.write(outcome, routine=routine and outcome == "OK")
            if outcome != "OK" and not routine:
                self._pipeline.metrics.failed(entry.error or asyncio.CancelledError())

    async def _generate(
        self,
        entry: Entry,
        requests: Sequence[Request],
        options: pb.Options,
        response: type[pb.ChatResponse] | type[pb.CompleteResponse],
        context: Any,
    ) -> None:
        writing = asyncio.Lock()  # gRPC allows one write at a time, and choices run together

        async def emit(event: Event) -> None:
            async with writing:
                if isinstance(event, Delta):
                    await context.write(response(delta=messages.delta_message(event)))
                elif isinstance(event, Progress):
                    await context.write(pb.ChatResponse(progress=pb.Progress(**asdict(event))))
                elif options.return_token_ids:
                    for tokens in event.prompts:
                        await context.write(response(prompt=pb.Prompt(tokens=tokens)))

        with self._pipeline.admit():
            entry.summary = await self._pipeline.generate(
                entry.id, requests, emit, progress=options.return_progress
            )
        await context.write(response(usage=messages.usage_message(entry.summary)))
