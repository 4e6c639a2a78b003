"""Reads blocks and embeddings from another worker. Whatever is wrong with it, that is a miss."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

import torch
from torch import Tensor

from epd.engine.kv_store import Store
from epd.errors import InvalidRequest, Miss, RequestError
from epd.plan import Unit
from epd.telemetry.counters import Counters, microseconds_since
from epd.transfer.buffers import join_into, tensor_bytes
from epd.transfer.source import SourceFailed
from epd.transfer.transport import Piece, PullRequest, Transport
from epd.v1.transfer_pb2 import PullBlocksRequest, PullEmbeddingRequest

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class _Pull:
    """The bytes of one pull, however the transport cuts them."""

    def __init__(self, address: str, pieces: AsyncIterator[Piece]) -> None:
        self.dtype = ""
        self.unread = memoryview(b"")
        self._address = address
        self._pieces = pieces

    async def wait(self) -> None:
        """Until some bytes are unread."""
        try:
            while not self.unread:
                self.unread, self.dtype = await anext(self._pieces)
        except StopAsyncIteration:
            raise Miss(f"{self._address} does not hold what was pulled") from None
        except RequestError as error:
            raise SourceFailed(f"a pull from {self._address} failed: {error}") from None

    async def take(self, size: int) -> list[memoryview]:
        parts = []
        while size:
            await self.wait()
            part, self.unread = self.unread[:size], self.unread[size:]
            parts.append(part)
            size -= len(part)
        return parts


class Peer:
    """A `BlockSource` of KV blocks, or of `tails`. `store` is where they are to go."""

    def __init__(
        self,
        address: str,
        transport: Transport,
        store: Store,
        counters: Counters,
        tails: bool = False,
    ) -> None:
        self._address = address
        self._transport = transport
        self._store = store
        self._counters = counters
        self._tails = tails

    async def runs(self, keys: Sequence[bytes]) -> AsyncGenerator[Tensor, None]:
        buffer, miss = self._store.run_buffer(len(keys)), None
        async with self._pull(PullBlocksRequest(keys=keys, tails=self._tails)) as pull:
            for first in range(0, len(keys), len(buffer)):
                started_s, blocks = time.perf_counter(), []
                try:
                    for _ in keys[first : first + len(buffer)]:
                        blocks.append(await pull.take(self._store.block_bytes))
                except Miss as error:
                    miss = error
                if blocks:
                    await join_into(tensor_bytes(buffer), [part for b in blocks for part in b])
                    if self._tails:
                        self._counters.pulled_tail_blocks += len(blocks)
                    else:
                        self._counters.pulled_blocks += len(blocks)
                    self._counters.pulled_block_bytes += len(blocks) * self._store.block_bytes
                    self._counters.block_pull_us += microseconds_since(started_s)
                    yield buffer[: len(blocks)]
                if miss:
                    raise miss

    async def embedding(self, unit: Unit, width: int) -> Tensor:
        started_s = time.perf_counter()
        async with self._pull(PullEmbeddingRequest(key=unit.key)) as pull:
            await pull.wait()
            dtype = _DTYPES[pull.dtype]
            parts = await pull.take(unit.rows * width * dtype.itemsize)
        if pull.unread:
            raise InvalidRequest(f"the unit's embedding does not have {unit.rows} rows")
        embedding = torch.empty(unit.rows, width, dtype=dtype)
        await join_into(tensor_bytes(embedding), parts)
        self._counters.pulled_units += 1
        self._counters.pulled_unit_bytes += embedding.nbytes
        self._counters.unit_pull_us += microseconds_since(started_s)
        return embedding

    @contextlib.asynccontextmanager
    async def _pull(self, request: PullRequest) -> AsyncIterator[_Pull]:
        async with contextlib.aclosing(self._transport.pull(self._address, request)) as pieces:
            yield _Pull(self._address, pieces)
