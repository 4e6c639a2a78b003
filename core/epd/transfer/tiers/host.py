"""The tier in a worker's own host memory."""

from collections.abc import AsyncGenerator, Mapping, Sequence

import numpy as np
from torch import Tensor

from epd.engine.kv_store import Store
from epd.engine.pool import BlockPool
from epd.tasks import in_thread
from epd.transfer.buffers import RunBuffers
from epd.transfer.pool import Lease


class HostTier:
    """A second pool. It is pageable, so the system backs it only as it fills."""

    def __init__(self, store: Store, blocks: int) -> None:
        self._pool = BlockPool(blocks)
        self._memory = np.empty((blocks, store.block_bytes), np.uint8)
        self._buffers = RunBuffers(store)

    async def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return [self._pool.find(key) is not None for key in keys]

    async def renew(self, keys: Sequence[bytes]) -> list[bytes]:
        held = [block for key in keys if (block := self._pool.find(key)) is not None]
        for block in held:
            self._pool.pin(block)
        self._pool.release(held)
        return [key for key in keys if self._pool.find(key) is None]

    async def put(self, blocks: Mapping[bytes, Tensor]) -> int:
        places = {key: self._pool.allocate() for key in list(blocks)[: self._pool.free]}

        def copy() -> None:
            for key, place in places.items():
                self._memory[place] = blocks[key].numpy()

        try:
            await in_thread(copy)
            for key, place in places.items():
                self._pool.publish(place, key, 0)
        finally:
            self._pool.release(places.values())
        return len(places)

    async def clear(self) -> None:
        self._pool.forget_all()

    async def runs(self, keys: Sequence[bytes]) -> AsyncGenerator[Tensor, None]:
        async with self._buffers.lend(len(keys)) as buffer:
            sent = 0
            while (lease := Lease(self._pool, keys[sent : sent + len(buffer)])).blocks:
                await in_thread(self._read, lease.blocks, buffer)
                if intact := lease.intact():
                    yield buffer[:intact]
                    sent += intact

    def _read(self, blocks: list[int], run: Tensor) -> None:
        for row, block in zip(run.numpy(), blocks, strict=False):
            row[:] = self._memory[block]
