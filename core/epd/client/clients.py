"""The blocking and the asyncio client. They raise the errors of `epd.errors`."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from typing import Any, Self, Unpack, cast

import grpc

from epd.client.reply import Reply, collect
from epd.client.requests import ChatOptions, Options, Part, chat_request, complete_request
from epd.errors import InvalidRequest, Unavailable
from epd.status import error_from
from epd.v1 import gateway_pb2 as pb
from epd.v1.gateway_pb2_grpc import GatewayServiceStub

_ADDRESS = "127.0.0.1:50051"
_SIZE_FLAGS = "--max-body-bytes or its share of --request-memory-bytes"
_CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1),)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as rpc_error:
        error = error_from(cast(grpc.aio.AioRpcError, rpc_error))
        # gRPC itself refuses a message that is too large, before the gateway sees it.
        if isinstance(error, Unavailable) and "larger than max" in str(error):
            error = InvalidRequest(f"the request passes {_SIZE_FLAGS}: {rpc_error.details()}")
        raise error from None


def _call_options(api_key: str | None, timeout_s: float | None) -> dict[str, Any]:
    metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
    return {"metadata": metadata, "timeout": timeout_s}


class Client:
    """`timeout_s` bounds each call. For TLS, give `grpc.ssl_channel_credentials()`."""

    def __init__(
        self,
        address: str = _ADDRESS,
        api_key: str | None = None,
        *,
        timeout_s: float | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        if credentials:
            self._channel = grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = GatewayServiceStub(self._channel)
        self._call = _call_options(api_key, timeout_s)

    def chat(self, *items: Part | pb.Message, **options: Unpack[ChatOptions]) -> Reply:
        """`items` are messages, or the parts of a user's message."""
        with _plain_errors():
            return collect(self._stub.Chat(chat_request(items, options), **self._call))

    def stream(
        self, *items: Part | pb.Message, **options: Unpack[ChatOptions]
    ) -> Generator[pb.Delta, None, None]:
        """`chat`, token by token. Closing the generator stops the work."""
        call = self._stub.Chat(chat_request(items, options), **self._call)
        try:
            with _plain_errors():
                yield from (event.delta for event in call if event.HasField("delta"))
        finally:
            call.cancel()

    def complete(self, *prompts: str | Sequence[int], **options: Unpack[Options]) -> Reply:
        with _plain_errors():
            return collect(self._stub.Complete(complete_request(prompts, options), **self._call))

    def tokenize(self, text: str) -> list[int]:
        with _plain_errors():
            return list(self._stub.Tokenize(pb.TokenizeRequest(text=text), **self._call).tokens)

    def detokenize(self, tokens: Sequence[int]) -> str:
        with _plain_errors():
            return self._stub.Detokenize(pb.DetokenizeRequest(tokens=tokens), **self._call).text

    def model(self) -> pb.GetModelResponse:
        with _plain_errors():
            return self._stub.GetModel(pb.GetModelRequest(), **self._call)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncClient:
    """`Client`, for asyncio. Make it in the event loop that uses it."""

    def __init__(
        self,
        address: str = _ADDRESS,
        api_key: str | None = None,
        *,
        timeout_s: float | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        if credentials:
            self._channel = grpc.aio.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = GatewayServiceStub(self._channel)
        self._call = _call_options(api_key, timeout_s)

    async def chat(self, *items: Part | pb.Message, **options: Unpack[ChatOptions]) -> Reply:
        call = self._stub.Chat(chat_request(items, options), **self._call)
        with _plain_errors():
            return collect([event async for event in call])

    async def stream(
        self, *items: Part | pb.Message, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[pb.Delta, None]:
        call = self._stub.Chat(chat_request(items, options), **self._call)
        try:
            with _plain_errors():
                async for event in call:
                    if event.HasField("delta"):
                        yield event.delta
        finally:
            call.cancel()

    async def complete(self, *prompts: str | Sequence[int], **options: Unpack[Options]) -> Reply:
        call = self._stub.Complete(complete_request(prompts, options), **self._call)
        with _plain_errors():
            return collect([event async for event in call])

    async def tokenize(self, text: str) -> list[int]:
        with _plain_errors():
            response = await self._stub.Tokenize(pb.TokenizeRequest(text=text), **self._call)
        return list(response.tokens)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        with _plain_errors():
            request = pb.DetokenizeRequest(tokens=tokens)
            return (await self._stub.Detokenize(request, **self._call)).text

    async def model(self) -> pb.GetModelResponse:
        with _plain_errors():
            return await self._stub.GetModel(pb.GetModelRequest(), **self._call)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
