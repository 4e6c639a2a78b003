"""The puller's end of CUDA IPC: a peer's blocks go from its card to this one."""

import contextlib
import time
from collections.abc import AsyncGenerator, Sequence

from torch import Tensor

from epd.device.cuda_ipc import IpcError
from epd.errors import RequestError
from epd.fleet.channels import StreamCall
from epd.tasks import in_thread
from epd.transfer.ipc_mapper import Mapper, Mapping
from epd.transfer.source import BlockSource, SourceFailed, count_pulled
from epd.v1.transfer_pb2 import LocateRequest, PullBlocksRequest
from epd.v1.transfer_pb2_grpc import TransferServiceStub

_MOST_BLOCKS = 256
"""In one run. Each is looked up on the holder's event loop."""


class IpcSource:
    """A `BlockSource` of KV blocks, or of `tails`, which leaves to `fallback` what it cannot map.

    A run goes to a buffer first, and not straight into the pool: it counts only once the holder
    has confirmed it, and its first block may already have rows here that others read.
    """

    def __init__(
        self, mapper: Mapper, address: str, block_bytes: int, tails: bool, fallback: BlockSource
    ) -> None:
        self._mapper = mapper
        self._address = address
        self._block_bytes = block_bytes
        self._tails = tails
        self._fallback = fallback

    async def runs(self, keys: Sequence[bytes]) -> AsyncGenerator[Tensor, None]:
        mapping, counters = await self._mapper.mapping(self._address), self._mapper.counters
        runs = self._mapped_runs(mapping, keys) if mapping else self._fallback.runs(keys)
        async with contextlib.aclosing(runs):
            async for run in runs:
                if mapping:
                    counters.ipc_bytes += run.nbytes
                else:
                    counters.ipc_fallback_bytes += run.nbytes
                yield run

    async def _mapped_runs(
        self, mapping: Mapping, keys: Sequence[bytes]
    ) -> AsyncGenerator[Tensor, None]:
        mapper, size, pool = self._mapper, self._block_bytes, mapping.pools.get(self._tails)
        if pool is None or pool.block_bytes != size:
            raise SourceFailed(f"{self._address} holds another kind of block")
        rows, started_s = min(mapper.buffer_bytes // size, _MOST_BLOCKS), time.perf_counter()
        pull = PullBlocksRequest(keys=keys, tails=self._tails)
        start = LocateRequest.Start(pull=pull, signature=pool.signature, most_blocks=rows)
        method = TransferServiceStub(mapper.channels.to(self._address)).Locate
        call = StreamCall(self._address, method, mapper.channels, LocateRequest(start=start))
        try:
            located = await call.receive()
            while blocks := list(located.blocks):
                async with mapping.turns, mapper.buffer() as buffer:
                    run = buffer[: rows * size].view(rows, size)
                    await in_thread(mapping.read, self._tails, blocks, run)
                    call.send(LocateRequest(copied=True))
                    located = await call.receive()
                    if intact := located.intact:
                        count_pulled(mapper.counters, intact, size, self._tails, started_s)
                        yield run[:intact]
                        started_s = time.perf_counter()
        except (RequestError, IpcError) as error:
            raise SourceFailed(f"a pull from {self._address} failed: {error}") from None
        finally:
            call.close()
