"""Both ends of a NIXL pull: a `Borrow` call names each piece, and NIXL moves it if it can."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from epd.errors import Miss
from epd.fleet.channels import Channels, StreamCall
from epd.fleet.server import expect
from epd.transfer.buffers import copy_into
from epd.transfer.nixl_agent import BUFFER_BYTES, Agent, Declined, ReadFailed
from epd.transfer.pacing import Receiving, Sending
from epd.transfer.transport import Piece, PullRequest
from epd.v1.transfer_pb2 import (
    RECEIPT_ABANDONED,
    RECEIPT_DECLINED,
    RECEIPT_READ,
    BorrowRequest,
    BorrowResponse,
    PullBlocksRequest,
)
from epd.v1.transfer_pb2_grpc import TransferServiceStub


class NixlTransport:
    def __init__(self, agent: Agent, channels: Channels) -> None:
        self._agent = agent
        self._channels = channels
        self._receiving = Receiving()

    async def pull(self, address: str, request: PullRequest) -> AsyncGenerator[Piece, None]:
        if isinstance(request, PullBlocksRequest):
            start = BorrowRequest(blocks=request)
        else:
            start = BorrowRequest(embedding=request)
        counters, method = self._agent.counters, TransferServiceStub(self._channels.to(address))
        with contextlib.closing(StreamCall(address, method.Borrow, self._channels, start)) as call:
            while True:
                async with self._receiving.turn(address):
                    response = await call.receive()
                if not response.HasField("loan"):
                    data = memoryview(response.data)
                    counters.nixl_fallback_bytes += len(data)
                    yield Piece(data, response.dtype)
                    continue
                try:
                    data = await self._agent.read(response.loan)
                except Declined:
                    call.send(BorrowRequest(receipt=RECEIPT_DECLINED))
                except ReadFailed:
                    call.send(BorrowRequest(receipt=RECEIPT_ABANDONED))
                else:
                    call.send(BorrowRequest(receipt=RECEIPT_READ))
                    if not (response := await call.receive()).intact:
                        raise Miss("the peer did not confirm the read")
                    counters.nixl_bytes += len(data)
                    yield Piece(data, response.dtype)


async def serve_reads(
    agent: Agent | None,
    sending: Sending,
    data: memoryview,
    dtype: str,
    requests: AsyncIterator[BorrowRequest],
    context: Any,
) -> None:
    """Offer `data` for reading a piece at a time, and send each piece that was not read."""
    for start in range(0, len(data), BUFFER_BYTES):
        piece = data[start : start + BUFFER_BYTES]
        if agent and await _offer(agent, piece, requests, context):
            await context.write(BorrowResponse(intact=True, dtype=dtype))
            continue
        async for chunk in sending.chunks(piece):
            await context.write(BorrowResponse(data=chunk, dtype=dtype))


async def _offer(
    agent: Agent, piece: memoryview, requests: AsyncIterator[BorrowRequest], context: Any
) -> bool:
    """Whether the caller has read it."""
    if (buffer := agent.outbound.take()) is None:
        return False
    receipt = RECEIPT_DECLINED  # nobody can be reading before the offer is out
    try:
        await copy_into(memoryview(buffer.memory), piece)
        receipt = RECEIPT_ABANDONED
        offer = BorrowResponse.Loan(
            agent=agent.name, metadata=buffer.metadata, address=buffer.address, size=len(piece)
        )
        await context.write(BorrowResponse(loan=offer))
        receipt = (await expect(requests, "receipt")).receipt
    finally:
        if receipt in (RECEIPT_READ, RECEIPT_DECLINED):
            agent.outbound.give_back(buffer)
        else:
            agent.outbound.retire(buffer)
    return receipt == RECEIPT_READ
