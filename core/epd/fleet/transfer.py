"""Both ends of TransferService: tensors are served and pulled by content key."""

import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from epd.engine.loop import Engine, Reservation
from epd.errors import InvalidRequest, Miss, RequestError
from epd.fleet import loans
from epd.fleet.channels import Channels, blaming
from epd.fleet.nixl_agent import Agent
from epd.plan import Unit
from epd.telemetry.timing import timed
from epd.v1 import plan_pb2, transfer_pb2, transfer_pb2_grpc
from epd.v1.transfer_pb2 import BorrowRequest, PullBlocksRequest, PullEmbeddingRequest
from epd.wire import chunks

SERVICE = transfer_pb2.DESCRIPTOR.services_by_name["TransferService"]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def tensor_bytes(tensor: Tensor) -> bytes:
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


class TransferServicer:
    """A block is found and copied without yielding, so its key cannot go stale in between."""

    def __init__(self, counters: Counter[str], nixl: Agent | None = None) -> None:
        """The worker's roles set the two look-ups."""
        self.read_block: Callable[[bytes], bytes | None] = lambda key: None
        self.find_embedding: Callable[[bytes], Tensor | None] = lambda key: None
        self._counters = counters
        self._nixl = nixl

    async def PullBlocks(self, request: PullBlocksRequest, context: Any) -> None:
        for block in self._blocks(request):
            for data in chunks(block):
                await context.write(transfer_pb2.PullBlocksResponse(data=data))

    async def PullEmbedding(self, request: PullEmbeddingRequest, context: Any) -> None:
        embedding, dtype = self._embedding(request)
        for data in chunks(embedding):
            await context.write(transfer_pb2.PullEmbeddingResponse(data=data, dtype=dtype))

    async def Borrow(self, requests: AsyncIterator[BorrowRequest], context: Any) -> None:
        start = await anext(requests, BorrowRequest())
        if start.HasField("blocks"):
            await loans.lend(self._nixl, self._blocks(start.blocks), "", requests, context)
        elif start.HasField("embedding"):
            embedding, dtype = self._embedding(start.embedding)
            await loans.lend(self._nixl, [embedding], dtype, requests, context)
        else:
            raise InvalidRequest("the first message must set `blocks` or `embedding`")

    def _blocks(self, request: PullBlocksRequest) -> Iterator[bytes]:
        for key in request.keys:
            if (block := self.read_block(key)) is None:
                return
            self._counters["served_blocks"] += 1
            yield block

    def _embedding(self, request: PullEmbeddingRequest) -> tuple[bytes, str]:
        if (embedding := self.find_embedding(request.key)) is None:
            raise Miss("this worker does not hold the embedding")
        self._counters["served_units"] += 1
        return tensor_bytes(embedding), str(embedding.dtype).removeprefix("torch.")


class _Pull:
    """The bytes of one pull. Whatever is wrong with the peer, to the puller it is a miss."""

    def __init__(self, address: str, pieces: AsyncIterator[loans.Piece]) -> None:
        self.dtype = ""
        self.unread = memoryview(b"")
        self._address = address
        self._pieces = pieces

    async def wait(self) -> None:
        """Until some bytes are unread."""
        try:
            while not self.unread:
                data, self.dtype = await anext(self._pieces)
                self.unread = memoryview(data)
        except StopAsyncIteration:
            raise Miss(f"{self._address} does not hold what was pulled") from None
        except RequestError as error:
            raise Miss(f"a pull from {self._address} failed: {error}") from None

    async def take(self, size: int) -> list[memoryview]:
        parts = []
        while size:
            await self.wait()
            part, self.unread = self.unread[:size], self.unread[size:]
            parts.append(part)
            size -= len(part)
        return parts


class Puller:
    def __init__(
        self,
        engine: Engine,
        channels: Channels,
        link_bytes_per_second: float,
        nixl: Agent | None = None,
    ) -> None:
        self._engine = engine
        self._channels = channels
        self._nixl = nixl
        store = engine.store
        self._seconds_per_token = store.block_bytes / store.block_size / link_bytes_per_second

    async def prefix_if_cheaper(
        self, reservation: Reservation, source: plan_pb2.PrefixSource
    ) -> None:
        """Take what `source` has of the prefix, unless computing it would be quicker."""
        sequence = reservation.sequence
        if not source.address or not self._engine.scheduler.cache.enabled:
            return
        saves_encoding = any(sequence.plan.spans_within(sequence.computed, source.tokens))
        computing = self._engine.seconds_per_token
        if saves_encoding or computing is None or self._seconds_per_token < computing:
            held = sequence.computed
            with contextlib.suppress(Miss):
                await self.prefix(reservation, source)
            self._engine.counters["peer_cached_tokens"] += sequence.computed - held

    async def prefix(self, reservation: Reservation, source: plan_pb2.PrefixSource) -> None:
        """Bring the sequence's KV up to `source.tokens`. Blocks that came before a miss stay."""
        sequence, store = reservation.sequence, self._engine.store
        if source.tokens > sequence.prefill_len:
            raise InvalidRequest(f"at most {sequence.prefill_len} tokens can be pulled")
        if source.tokens <= sequence.computed:
            return
        keys = sequence.keys.blocks(sequence.computed // store.block_size, source.tokens)
        async with self._pull(source.address, PullBlocksRequest(keys=keys)) as pull:
            while sequence.computed < source.tokens:
                with timed(self._engine.counters, "block_pull_us"):
                    block = b"".join(await pull.take(store.block_bytes))
                block_end = (sequence.computed // store.block_size + 1) * store.block_size
                self._engine.import_block(reservation, min(block_end, source.tokens), block)
                self._engine.counters.update(pulled_blocks=1, pulled_block_bytes=len(block))

    async def embedding(self, address: str, unit: Unit, width: int) -> Tensor:
        async with self._pull(address, PullEmbeddingRequest(key=unit.key)) as pull:
            with timed(self._engine.counters, "unit_pull_us"):
                await pull.wait()
                dtype = _DTYPES[pull.dtype]
                data = bytearray().join(await pull.take(unit.rows * width * dtype.itemsize))
        if pull.unread:
            raise InvalidRequest(f"the unit's embedding does not have {unit.rows} rows")
        self._engine.counters.update(pulled_units=1, pulled_unit_bytes=len(data))
        return torch.frombuffer(data, dtype=dtype).view(unit.rows, width)

    @contextlib.asynccontextmanager
    async def _pull(self, address: str, request: loans.PullRequest) -> AsyncIterator[_Pull]:
        if self._nixl:
            pieces = loans.borrow(self._nixl, self._channels, address, request)
        else:
            pieces = _stream(self._channels, address, request)
        async with contextlib.aclosing(pieces):
            yield _Pull(address, pieces)


async def _stream(
    channels: Channels, address: str, request: loans.PullRequest
) -> AsyncGenerator[loans.Piece, None]:
    stub: Any = transfer_pb2_grpc.TransferServiceStub(channels.to(address))
    method = stub.PullBlocks if isinstance(request, PullBlocksRequest) else stub.PullEmbedding
    call = method(request, metadata=channels.metadata)
    try:
        with blaming(address):
            while message := await call.read():
                yield message.data, getattr(message, "dtype", "")
    finally:
        call.cancel()
