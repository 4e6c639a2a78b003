"""Reads blocks and embeddings from another worker. Whatever is wrong with it, that is a miss."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

import torch
from torch import Tensor

from epd.errors import InvalidRequest, Miss, RequestError
from epd.plan import Unit
from epd.telemetry.counters import Counters, microseconds_since
from epd.transfer.buffers import RunBuffers, copy_into, tensor_bytes
from epd.transfer.source import SourceFailed, count_pulled
from epd.transfer.transport import Piece, PullRequest, Transport
from epd.v1.transfer_pb2 import PullBlocksRequest, PullEmbeddingRequest

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class _Pull:
    """The bytes of one pull, however the transport cuts them."""

    def __init__(self, address: str, pieces: AsyncIterator[Piece]) -> None:
        self.dtype = ""
        self.unread = memoryview(b"")
        self.filled = 0  # how far the last `fill` got, also if it missed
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

    async def fill(self, target: memoryview) -> None:
        self.filled = 0
        while self.filled < len(target):
            await self.wait()
            part = self.unread[: len(target) - self.filled]
            await copy_into(target[self.filled :], part)
            self.unread, self.filled = self.unread[len(part) :], self.filled + len(part)


class Peer:
    """A `BlockSource` of KV blocks, or of `tails`."""

    def __init__(
        self,
        address: str,
        transport: Transport,
        buffers: RunBuffers,
        counters: Counters,
        tails: bool = False,
    ) -> None:
        self._address = address
        self._transport = transport
        self._buffers = buffers
        self._counters = counters
        self._tails = tails

    async def runs(self, keys: Sequence[bytes]) -> AsyncGenerator[Tensor, None]:
        request, size = PullBlocksRequest(keys=keys, tails=self._tails), self._buffers.block_bytes
        async with self._buffers.lend(len(keys)) as buffer, self._pull(request) as pull:
            for first in range(0, len(keys), len(buffer)):
                started_s, miss = time.perf_counter(), None
                try:
                    await pull.fill(tensor_bytes(buffer[: len(keys) - first]))
                except Miss as error:
                    miss = error
                if blocks := pull.filled // size:
                    count_pulled(self._counters, blocks, size, self._tails, started_s)
                    yield buffer[:blocks]
                if miss:
                    raise miss

    async def embedding(self, unit: Unit, width: int) -> Tensor:
        started_s = time.perf_counter()
        async with self._pull(PullEmbeddingRequest(key=unit.key)) as pull:
            await pull.wait()
            embedding = torch.empty(unit.rows, width, dtype=_DTYPES[pull.dtype])
            await pull.fill(tensor_bytes(embedding))
        if pull.unread:
            raise InvalidRequest(f"the unit's embedding does not have {unit.rows} rows")
        self._counters.pulled_units += 1
        self._counters.pulled_unit_bytes += embedding.nbytes
        self._counters.unit_pull_us += microseconds_since(started_s)
        return embedding

    @contextlib.asynccontextmanager
    async def _pull(self, request: PullRequest) -> AsyncIterator[_Pull]:
        async with contextlib.aclosing(self._transport.pull(self._address, request)) as pieces:
            yield _Pull(self._address, pieces)
