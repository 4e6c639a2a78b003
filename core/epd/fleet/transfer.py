"""Both ends of TransferService: tensors are served and pulled by content key."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from epd.engine.loop import Engine, Reservation
from epd.errors import InvalidRequest, Miss, RequestError
from epd.fleet.channels import Channels, blaming
from epd.plan import Unit
from epd.telemetry.timing import timed
from epd.v1 import plan_pb2, transfer_pb2, transfer_pb2_grpc
from epd.wire import chunks

SERVICE = transfer_pb2.DESCRIPTOR.services_by_name["TransferService"]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def tensor_bytes(tensor: Tensor) -> bytes:
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


class TransferServicer:
    """A block is found and copied without yielding, so its key cannot go stale in between."""

    def __init__(self, counters: Counter[str]) -> None:
        """The worker's roles set the two look-ups."""
        self.read_block: Callable[[bytes], bytes | None] = lambda key: None
        self.find_embedding: Callable[[bytes], Tensor | None] = lambda key: None
        self._counters = counters

    async def PullBlocks(self, request: transfer_pb2.PullBlocksRequest, context: Any) -> None:
        for key in request.keys:
            if (block := self.read_block(key)) is None:
                return
            self._counters["served_blocks"] += 1
            for data in chunks(block):
                await context.write(transfer_pb2.PullBlocksResponse(data=data))

    async def PullEmbedding(self, request: transfer_pb2.PullEmbeddingRequest, context: Any) -> None:
        if (embedding := self.find_embedding(request.key)) is None:
            raise Miss("this worker does not hold the embedding")
        self._counters["served_units"] += 1
        dtype = str(embedding.dtype).removeprefix("torch.")
        for data in chunks(tensor_bytes(embedding)):
            await context.write(transfer_pb2.PullEmbeddingResponse(data=data, dtype=dtype))


class Puller:
    def __init__(self, engine: Engine, channels: Channels, link_bytes_per_second: float) -> None:
        self._engine = engine
        self._channels = channels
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
        request = transfer_pb2.PullBlocksRequest(keys=keys)
        call = self._stub(source.address).PullBlocks(request, metadata=self._channels.metadata)
        try:
            while sequence.computed < source.tokens:
                block = b""
                with timed(self._engine.counters, "block_pull_us"):
                    while len(block) < store.block_bytes:
                        block += (await _receive(call, source.address)).data
                block_end = (sequence.computed // store.block_size + 1) * store.block_size
                self._engine.import_block(reservation, min(block_end, source.tokens), block)
                self._engine.counters.update(pulled_blocks=1, pulled_block_bytes=len(block))
        finally:
            call.cancel()

    async def embedding(self, address: str, unit: Unit, width: int) -> Tensor:
        request = transfer_pb2.PullEmbeddingRequest(key=unit.key)
        call = self._stub(address).PullEmbedding(request, metadata=self._channels.metadata)
        try:
            with timed(self._engine.counters, "unit_pull_us"):
                first = await _receive(call, address)
                data, dtype = bytearray(first.data), _DTYPES[first.dtype]
                size = unit.rows * width * dtype.itemsize
                while len(data) < size:
                    data += (await _receive(call, address)).data
        finally:
            call.cancel()
        if len(data) != size:
            raise InvalidRequest(f"the unit's embedding does not have {unit.rows} rows")
        self._engine.counters.update(pulled_units=1, pulled_unit_bytes=size)
        return torch.frombuffer(data, dtype=dtype).view(unit.rows, width)

    def _stub(self, address: str) -> "transfer_pb2_grpc.TransferServiceAsyncStub":
        return transfer_pb2_grpc.TransferServiceStub(self._channels.to(address))


async def _receive(call: Any, address: str) -> Any:
    """The next message. Whatever is wrong with the peer, to the puller it is a miss."""
    try:
        with blaming(address):
            message = await call.read()
    except RequestError as error:
        raise Miss(f"a pull from {address} failed: {error}") from None
    if not message:  # the end of the stream
        raise Miss(f"{address} does not hold what was pulled")
    return message
