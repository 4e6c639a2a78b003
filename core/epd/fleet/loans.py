"""Both ends of a Borrow call: gRPC names each piece, and NIXL moves it if it can."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from typing import Any

from epd.errors import Miss
from epd.fleet.channels import Channels, Conversation
from epd.fleet.nixl_agent import BUFFER_BYTES, Agent, Declined, ReadFailed
from epd.fleet.server import expect
from epd.v1.transfer_pb2 import (
    RECEIPT_ABANDONED,
    RECEIPT_DECLINED,
    RECEIPT_READ,
    BorrowRequest,
    BorrowResponse,
    PullBlocksRequest,
    PullEmbeddingRequest,
)
from epd.v1.transfer_pb2_grpc import TransferServiceStub
from epd.wire import chunks

PullRequest = PullBlocksRequest | PullEmbeddingRequest
Piece = tuple[bytes, str]
"""The next bytes of a pull, and an embedding's dtype."""


async def lend(
    agent: Agent | None,
    items: Iterable[bytes],
    dtype: str,
    requests: AsyncIterator[BorrowRequest],
    context: Any,
) -> None:
    for parts in _regroup(items, BUFFER_BYTES):
        if agent and await _lend_piece(agent, parts, requests, context):
            await context.write(BorrowResponse(intact=True, dtype=dtype))
            continue
        for data in chunks(b"".join(parts)):
            await context.write(BorrowResponse(data=data, dtype=dtype))


async def _lend_piece(
    agent: Agent, parts: list[memoryview], requests: AsyncIterator[BorrowRequest], context: Any
) -> bool:
    """Whether the caller has read it."""
    if (buffer := agent.outbound.take()) is None:
        return False
    receipt = RECEIPT_ABANDONED
    try:
        size = buffer.fill(parts)
        loan = BorrowResponse.Loan(
            agent=agent.name, metadata=buffer.metadata, address=buffer.address, size=size
        )
        await context.write(BorrowResponse(loan=loan))
        receipt = (await expect(requests, "receipt")).receipt
    finally:
        if receipt in (RECEIPT_READ, RECEIPT_DECLINED):
            agent.outbound.give_back(buffer)
        else:
            agent.outbound.retire(buffer)
    return receipt == RECEIPT_READ


def _regroup(items: Iterable[bytes], size: int) -> Iterator[list[memoryview]]:
    """The items' bytes, `size` at a time."""
    parts, room = [], size
    for item in items:
        rest = memoryview(item)
        while rest:
            part, rest = rest[:room], rest[room:]
            parts.append(part)
            if not (room := room - len(part)):
                yield parts
                parts, room = [], size
    if parts:
        yield parts


async def borrow(
    agent: Agent, channels: Channels, address: str, request: PullRequest
) -> AsyncGenerator[Piece, None]:
    """Raises when asked for more than the peer holds."""
    if isinstance(request, PullBlocksRequest):
        start = BorrowRequest(blocks=request)
    else:
        start = BorrowRequest(embedding=request)
    method = TransferServiceStub(channels.to(address)).Borrow
    with contextlib.closing(Conversation(address, method, channels, start)) as call:
        while True:
            response = await call.receive()
            if not response.HasField("loan"):
                agent.counters["nixl_fallback_bytes"] += len(response.data)
                yield response.data, response.dtype
                continue
            try:
                data = await agent.read(response.loan)
            except Declined:
                call.send(BorrowRequest(receipt=RECEIPT_DECLINED))
            except ReadFailed:
                call.send(BorrowRequest(receipt=RECEIPT_ABANDONED))
            else:
                call.send(BorrowRequest(receipt=RECEIPT_READ))
                if not (response := await call.receive()).intact:
                    raise Miss("the loan was not confirmed")
                agent.counters["nixl_bytes"] += len(data)
                yield data, response.dtype
