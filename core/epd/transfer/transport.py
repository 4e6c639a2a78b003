"""How the bytes of a pull travel, and the default way: on the peer's gRPC port."""

from collections.abc import AsyncGenerator
from typing import Any, NamedTuple, Protocol

from epd.fleet.channels import Channels, attributed_to
from epd.transfer.pacing import Receiving, Turns
from epd.v1.transfer_pb2 import PullBlocksRequest, PullEmbeddingRequest
from epd.v1.transfer_pb2_grpc import TransferServiceStub

PullRequest = PullBlocksRequest | PullEmbeddingRequest


class Piece(NamedTuple):
    """The next bytes of a pull. They belong to the puller."""

    data: memoryview
    dtype: str  # an embedding's; empty for blocks


class Transport(Protocol):
    def pull(self, address: str, request: PullRequest) -> AsyncGenerator[Piece, None]:
        """Ends, or raises a `RequestError`, when the peer has no more to send."""


class GrpcTransport:
    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._receiving = Receiving()
        self._openings = Turns()

    async def pull(self, address: str, request: PullRequest) -> AsyncGenerator[Piece, None]:
        await self._openings.take()  # a call costs the loop as much as a message
        stub: Any = TransferServiceStub(self._channels.to(address))
        method = stub.PullBlocks if isinstance(request, PullBlocksRequest) else stub.PullEmbedding
        call = method(request, metadata=self._channels.metadata)
        try:
            with attributed_to(address):
                while True:
                    async with self._receiving.turn(address):
                        if not (message := await call.read()):
                            return
                    yield Piece(memoryview(message.data), getattr(message, "dtype", ""))
        finally:
            call.cancel()
