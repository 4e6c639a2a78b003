"""GatewayService: the pipeline over gRPC."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from epd import wire
from epd.errors import InvalidRequest
from epd.fleet.server import reads_its_request
from epd.status import status_of
from epd.telemetry import tracing
from epd.v1 import gateway_pb2 as pb
from epd_gateway import costs
from epd_gateway.api import admin, messages
from epd_gateway.api.extent import Extent
from epd_gateway.api.policy import RequestPolicy, fail
from epd_gateway.api.schema import DetokenizeBody, TokenizeBody
from epd_gateway.budget import Account
from epd_gateway.lenient import validate
from epd_gateway.output import Delta, Origin, Output, Progress, PromptScores
from epd_gateway.pipeline import Pipeline
from epd_gateway.request import Request
from epd_gateway.telemetry.request_log import RequestRecord

SERVICE = pb.DESCRIPTOR.services_by_name["GatewayService"]

T = TypeVar("T")
Asked = TypeVar("Asked", bound=Message)
Read = Callable[[], Awaitable[bytes]]


@dataclass(frozen=True)
class _Generation:
    requests: Sequence[Request]
    return_token_ids: bool
    return_progress: bool

    @classmethod
    def of(cls, requests: Sequence[Request], options: pb.Options) -> "_Generation":
        """It does not keep `options`, which would keep the whole message."""
        return cls(requests, options.return_token_ids, options.return_progress)


class GatewayServicer:
    def __init__(self, pipeline: Pipeline, identity: admin.Identity, policy: RequestPolicy) -> None:
        self._pipeline = pipeline
        self._limits = pipeline.limits
        self._identity = identity
        self._policy = policy

    @reads_its_request
    async def Chat(self, read: Read, context: Any) -> None:
        def convert(request: pb.ChatRequest) -> _Generation:
            return _Generation.of([messages.chat_request(request, self._limits)], request.options)

        async with (
            self._call("Chat", context) as record,
            self._admitted(read, pb.ChatRequest, convert) as (generation, account),
        ):
            await self._generate(record, generation, account, pb.ChatResponse, context)

    @reads_its_request
    async def Complete(self, read: Read, context: Any) -> None:
        def convert(request: pb.CompleteRequest) -> _Generation:
            requests = messages.completion_requests(request, self._limits)
            return _Generation.of(requests, request.options)

        async with (
            self._call("Complete", context) as record,
            self._admitted(read, pb.CompleteRequest, convert) as (generation, account),
        ):
            await self._generate(record, generation, account, pb.CompleteResponse, context)

    @reads_its_request
    async def Tokenize(self, read: Read, context: Any) -> pb.TokenizeResponse:
        def convert(request: pb.TokenizeRequest) -> tuple[Request, bool]:
            if request.HasField("chat"):
                prompt = messages.chat_request(request.chat, self._limits)
            else:
                body = wire.set_fields(request)
                body["prompt"] = body.pop("text", "")
                prompt = validate(TokenizeBody, body).request()
            return prompt, request.return_token_strs

        async with (
            self._call("Tokenize", context),
            self._admitted(read, pb.TokenizeRequest, convert) as ((prompt, wants_pieces), account),
        ):
            await self._pipeline.models.check(prompt.options.model)
            tokens = await self._pipeline.tokenize(prompt, account)
            pieces = map(self._pipeline.planner.tokenizer.piece, tokens if wants_pieces else ())
            respond = partial(pb.TokenizeResponse, tokens=tokens, token_strs=pieces)
            needed = len(tokens) * costs.DETOKENISED_TOKEN
            return await account.budget.run(needed, "the reply", respond)

    @reads_its_request
    async def Detokenize(self, read: Read, context: Any) -> pb.DetokenizeResponse:
        def convert(request: pb.DetokenizeRequest) -> list[int]:
            return validate(DetokenizeBody, {"tokens": list(request.tokens)}).tokens

        async with (
            self._call("Detokenize", context),
            self._admitted(read, pb.DetokenizeRequest, convert) as (tokens, account),
        ):
            text = await self._pipeline.planner.detokenize(tokens, account)
            return pb.DetokenizeResponse(text=text)

    @reads_its_request
    async def GetModel(self, read: Read, context: Any) -> pb.GetModelResponse:
        async with self._call("GetModel", context, is_poll=True):
            return pb.GetModelResponse(
                id=self._identity.name,
                root=self._identity.root,
                max_model_len=self._pipeline.max_model_len,
                server_version=self._identity.version,
                adapters=self._pipeline.models.adapters,
            )

    @reads_its_request
    async def GetCluster(self, read: Read, context: Any) -> pb.GetClusterResponse:
        async with self._call("GetCluster", context, is_poll=True):
            return pb.GetClusterResponse(
                workers=await admin.ask_workers(self._pipeline.cluster),
                requests=self._pipeline.requests,
                redis=admin.redis_state(self._pipeline.cluster),
                offers=[pb.Offer(**asdict(each)) for each in self._pipeline.offers.describe()],
            )

    @reads_its_request
    async def ResetPrefixCache(self, read: Read, context: Any) -> pb.ResetPrefixCacheResponse:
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

    @contextlib.asynccontextmanager
    async def _admitted(
        self, read: Read, kind: type[Asked], convert: Callable[[Asked], T]
    ) -> AsyncIterator[tuple[T, Account]]:
        """Yields what `convert` makes of the message, whose fields are counted first."""
        self._pipeline.check_place()
        data = await read()
        with self._pipeline.place(), self._pipeline.budget.account() as account:
            account.take(received := len(data) * costs.RECEIVED_MESSAGE_BYTE, "the message")
            extent = await Extent.of_message(
                data, kind.DESCRIPTOR, self._pipeline.most_values, account
            )
            try:
                parsed = await extent.parse(
                    account, lambda: convert(kind.FromString(data)), received
                )
            except DecodeError:
                raise InvalidRequest(f"the message is not a valid {kind.__name__}") from None
            data = b""
            yield parsed, account

    async def _generate(
        self,
        record: RequestRecord,
        generation: _Generation,
        account: Account,
        response: type[pb.ChatResponse] | type[pb.CompleteResponse],
        context: Any,
    ) -> None:
        writing = asyncio.Lock()  # gRPC allows one write at a time, and choices run together
        origin = Origin("", ())

        async def send(output: Output) -> None:
            nonlocal origin
            async with writing:
                if isinstance(output, Delta):
                    await context.write(response(delta=messages.delta_message(output, origin)))
                elif isinstance(output, Origin):
                    origin = output
                elif isinstance(output, Progress):
                    await context.write(pb.ChatResponse(progress=pb.Progress(**asdict(output))))
                elif isinstance(output, PromptScores):
                    for message in messages.score_messages(output):
                        await context.write(response(prompt_logprobs=message))
                elif generation.return_token_ids:
                    for tokens in output.prompts:
                        await context.write(response(prompt=pb.Prompt(tokens=tokens)))

        record.summary = await self._pipeline.generate(
            record, generation.requests, send, account, progress=generation.return_progress
        )
        usage = messages.usage_message(record.summary)
        usage.model = self._pipeline.models.in_replies(generation.requests[0].options.model)
        await context.write(response(usage=usage))
