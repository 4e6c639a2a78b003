"""TransferService: serves a worker's blocks and embeddings by content key."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from torch import Tensor

from epd.errors import InvalidRequest, Miss
from epd.telemetry.counters import Counters
from epd.transfer.buffers import tensor_bytes
from epd.transfer.ipc_lender import Lender
from epd.transfer.nixl_agent import Agent
from epd.transfer.nixl_transport import serve_reads
from epd.transfer.pacing import Sending
from epd.transfer.source import BlockSource
from epd.v1 import transfer_pb2
from epd.v1.transfer_pb2 import (
    BorrowRequest,
    LocateRequest,
    PullBlocksRequest,
    PullEmbeddingRequest,
    ShareRequest,
)

SERVICE = transfer_pb2.DESCRIPTOR.services_by_name["TransferService"]


class TransferServicer:
    def __init__(
        self,
        blocks: BlockSource | None,
        tails: BlockSource | None,
        find_embedding: Callable[[bytes], Tensor | None] | None,
        counters: Counters,
        nixl: Agent | None,
        lender: Lender,
    ) -> None:
        """A worker has blocks, tails or embeddings as its roles and its model give it them."""
        self._blocks = blocks
        self._tails = tails
        self._find_embedding = find_embedding
        self._counters = counters
        self._nixl = nixl
        self._sending = Sending()
        self._lender = lender

    async def PullBlocks(self, request: PullBlocksRequest, context: Any) -> None:
        async with aclosing(self._runs(request)) as runs:
            async for run in runs:
                for block in run.numpy():
                    async for data in self._sending.chunks(block.data):
                        await context.write(transfer_pb2.PullBlocksResponse(data=data))

    async def PullEmbedding(self, request: PullEmbeddingRequest, context: Any) -> None:
        embedding, dtype = self._embedding(request)
        async for data in self._sending.chunks(embedding):
            await context.write(transfer_pb2.PullEmbeddingResponse(data=data, dtype=dtype))

    async def Borrow(self, requests: AsyncIterator[BorrowRequest], context: Any) -> None:
        start = await anext(requests, BorrowRequest())
        if start.HasField("blocks"):
            async with aclosing(self._runs(start.blocks)) as runs:
                async for run in runs:
                    await serve_reads(
                        self._nixl, self._sending, tensor_bytes(run), "", requests, context
                    )
        elif start.HasField("embedding"):
            await serve_reads(
                self._nixl, self._sending, *self._embedding(start.embedding), requests, context
            )
        else:
            raise InvalidRequest("the first message must set `blocks` or `embedding`")

    async def Share(self, request: ShareRequest, context: Any) -> None:
        await context.write(self._lender.share)
        await asyncio.Event().wait()  # the call's end tells the caller that this worker is gone

    async def Locate(self, requests: AsyncIterator[LocateRequest], context: Any) -> None:
        await self._lender.locate(requests, context)

    async def _runs(self, request: PullBlocksRequest) -> AsyncGenerator[Tensor, None]:
        if (source := self._tails if request.tails else self._blocks) is None:
            return
        async with aclosing(source.runs(list(request.keys))) as runs:
            async for run in runs:
                self._counters.served_blocks += 0 if request.tails else len(run)
                yield run

    def _embedding(self, request: PullEmbeddingRequest) -> tuple[memoryview, str]:
        embedding = self._find_embedding(request.key) if self._find_embedding else None
        if embedding is None:
            raise Miss("this worker does not hold the embedding")
        self._counters.served_units += 1
        return tensor_bytes(embedding), str(embedding.dtype).removeprefix("torch.")
