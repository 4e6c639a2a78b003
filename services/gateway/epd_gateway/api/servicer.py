"""GatewayService: the pipeline over gRPC."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any

import grpc

from epd import wire
from epd.status import status_of
from epd.telemetry import tracing
from epd.v1 import gateway_pb2 as pb
from epd_gateway.api import admin, messages
from epd_gateway.api.policy import RequestPolicy, fail
from epd_gateway.api.schema import DetokenizeBody, TokenizeBody, validate
from epd_gateway.output import Delta, Output, Progress
from epd_gateway.pipeline import Pipeline
from epd_gateway.request import Request
from epd_gateway.telemetry.request_log import RequestRecord

SERVICE = pb.DESCRIPTOR.services_by_name["GatewayService"]


class GatewayServicer:
    def __init__(self, pipeline: Pipeline, identity: admin.Identity, policy: RequestPolicy) -> None:
        self._pipeline = pipeline
        self._identity = identity
        self._policy = policy

    async def Chat(self, request: pb.ChatRequest, context: Any) -> None:
        async with self._call("Chat", context) as record:
            requests = [messages.chat_request(request, self._pipeline.limits)]
            await self._generate(record, requests, request.options, pb.ChatResponse, context)

    async def Complete(self, request: pb.CompleteRequest, context: Any) -> None:
        async with self._call("Complete", context) as record:
            requests = messages.completion_requests(request, self._pipeline.limits)
            await self._generate(record, requests, request.options, pb.CompleteResponse, context)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with self._call("Tokenize", context):
            if request.HasField("chat"):
                prompt = messages.chat_request(request.chat, self._pipeline.limits)
            else:
                body = wire.set_fields(request) | {"prompt": request.text}
                prompt = validate(TokenizeBody, body).request()
            with self._pipeline.admit() as account:
                tokens = await self._pipeline.tokenize(prompt, account)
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
        async with self._call("GetModel", context, is_poll=True):
            return pb.GetModelResponse(
                id=self._identity.name,
                root=self._identity.root,
                max_model_len=self._pipeline.max_model_len,
                server_version=self._identity.version,
            )

    async def GetCluster(
        self, request: pb.GetClusterRequest, context: Any
    ) -> pb.GetClusterResponse:
        async with self._call("GetCluster", context, is_poll=True):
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
    async def _call(
        self, method: str, context: Any, is_poll: bool = False
    ) -> AsyncIterator[RequestRecord]:
        """Every method runs within this, which applies the request policy."""
        metadata = dict(context.invocation_metadata())
        with self._policy.recording(f"gRPC {method}", metadata, is_poll=is_poll) as record:
            tracing.annotate(request_id=record.id)
            try:
                self._policy.authenticate(metadata)
                await context.send_initial_metadata([("x-request-id", record.public_id)])
                yield record
                record.outcome = "OK"
            except grpc.aio.BaseError:  # a write to a caller that has left
                raise
            except Exception as error:
                reported = fail(record, error)
                record.outcome = status_of(reported).grpc.name
                raise reported from None

    async def _generate(
        self,
        record: RequestRecord,
        requests: Sequence[Request],
        options: pb.Options,
        response: type[pb.ChatResponse] | type[pb.CompleteResponse],
        context: Any,
    ) -> None:
        writing = asyncio.Lock()  # gRPC allows one write at a time, and choices run together

        async def send(output: Output) -> None:
            async with writing:
                if isinstance(output, Delta):
                    await context.write(response(delta=messages.delta_message(output)))
                elif isinstance(output, Progress):
                    await context.write(pb.ChatResponse(progress=pb.Progress(**asdict(output))))
                elif options.return_token_ids:
                    for tokens in output.prompts:
                        await context.write(response(prompt=pb.Prompt(tokens=tokens)))

        with self._pipeline.admit() as account:
            record.summary = await self._pipeline.generate(
                record.id, requests, send, account, progress=options.return_progress
            )
        await context.write(response(usage=messages.usage_message(record.summary)))
