"""Copies what a pool publishes to a tier, in the background."""

import asyncio
from collections import OrderedDict
from collections.abc import Mapping

from torch import Tensor

from epd.engine.kv_store import Store
from epd.engine.pool import BlockPool
from epd.tasks import in_thread
from epd.telemetry.counters import Counters
from epd.transfer.buffers import RunBuffers
from epd.transfer.pool import Lease
from epd.transfer.source import SourceFailed
from epd.transfer.tiers.layout import BlockLayout
from epd.transfer.tiers.tier import Tier

RETRY_S = 5.0

_BATCH_KEYS = 64
_KEYS_PER_BLOCK = 4  # at most, on average: a whole block's key, and those of its first rows


class TierWriter:
    """It pins nothing and queues only keys. A tier that falls behind loses blocks, and no more."""

    def __init__(
        self,
        name: str,
        tier: Tier,
        pool: BlockPool,
        store: Store,
        layout: BlockLayout,
        counters: Counters,
    ) -> None:
        self._name = name
        self._tier = tier
        self._pool = pool
        self._store = store
        self._layout = layout
        self._counters = counters
        self._buffers = RunBuffers(store, reuse_after_error=False)
        self._pending: OrderedDict[bytes, int] = OrderedDict()  # with each prefix's length
        self._offered = asyncio.Event()
        self._writing = asyncio.Lock()
        pool.listeners.append(self.offer)

    def offer(self, key: bytes, length: int) -> None:
        """Have the tier keep the last block of a prefix of `length` tokens, if the pool has it."""
        if self._pool.find(key) is None:
            return
        self._pending[key] = length
        if len(self._pending) > _KEYS_PER_BLOCK * self._pool.size:
            self._pending.popitem(last=False)
            self._drop(1)
        self._offered.set()

    async def run(self) -> None:
        while True:
            await self._offered.wait()
            if await self.flush():
                self._offered.clear()
            else:
                await asyncio.sleep(RETRY_S)

    async def flush(self) -> bool:
        """Write all that was offered. False if the tier failed."""
        while True:
            async with self._writing:
                if not self._pending:
                    return True
                try:
                    await self._write_batch()
                except SourceFailed:
                    return False

    async def clear(self) -> None:
        """What was on its way is not written afterwards."""
        self._pending.clear()
        async with self._writing:
            await self._tier.clear()

    async def _write_batch(self) -> None:
        count = min(len(self._pending), _BATCH_KEYS)
        lengths = dict(self._pending.popitem(last=False) for _ in range(count))
        lacking, written = list(lengths), 0
        try:
            lacking = await self._tier.renew(lacking)
            for first in range(0, len(lacking), self._store.run_blocks):
                keys = lacking[first : first + self._store.run_blocks]
                written += await self._write_run({key: lengths[key] for key in keys})
        finally:
            self._counters.add(f"{self._name}_written_bytes", written * self._store.block_bytes)
            self._drop(len(lacking) - written)

    async def _write_run(self, lengths: Mapping[bytes, int]) -> int:
        async with self._buffers.lend(len(lengths)) as run:
            leases = {key: lease for key in lengths if (lease := Lease(self._pool, [key])).blocks}
            blocks = [lease.blocks[0] for lease in leases.values()]
            await in_thread(self._copy, blocks, [lengths[key] for key in leases], run)
            rows = enumerate(leases.items())
            return await self._tier.put({key: run[n] for n, (key, lease) in rows if lease.intact()})

    def _copy(self, blocks: list[int], lengths: list[int], run: Tensor) -> None:
        if blocks:
            self._store.read(blocks, run)
        for row, length in enumerate(lengths):
            self._layout.blank(run[row], length)

    def _drop(self, blocks: int) -> None:
        self._counters.add(f"{self._name}_dropped_blocks", blocks)
