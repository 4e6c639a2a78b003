"""Tensors as bytes, and copies that leave the event loop free."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

import numpy as np
import torch
from torch import Tensor

from epd.engine.kv_store import Store
from epd.tasks import in_thread

_INLINE_BYTES = 256 << 10
"""Less than this is copied sooner than a thread wakes."""
_KEEP_S = 5.0


class RunBuffers:
    """Host memory for runs of a store's blocks. To get or free one can take many milliseconds.

    So that is done on a thread, and a buffer is used again for as long as pulls keep coming.
    """

    def __init__(self, store: Store) -> None:
        self.block_bytes = store.block_bytes
        self._store = store
        self._spare: list[Tensor] = []
        self._expiry: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[Tensor]:
        """uint8 [rows, block_bytes]."""
        if self._spare:
            buffer = self._spare.pop()
        else:
            buffer = await asyncio.to_thread(self._store.run_buffer)
        try:
            yield buffer
        finally:
            self._spare.append(buffer)
            if self._expiry is None:
                self._expiry = asyncio.get_running_loop().call_later(_KEEP_S, self._free_spare)

    def _free_spare(self) -> None:
        spare, self._spare, self._expiry = self._spare, [], None
        asyncio.get_running_loop().run_in_executor(None, spare.clear)


def tensor_bytes(tensor: Tensor) -> memoryview:
    """A view, if the tensor is contiguous."""
    return tensor.contiguous().view(torch.uint8).flatten().numpy().data


async def join_into(target: memoryview, parts: Sequence[memoryview]) -> None:
    """Fill the start of `target`."""

    def join() -> None:  # by NumPy, which lets go of the GIL
        sources = [np.frombuffer(part, np.uint8) for part in parts]
        np.concatenate(sources, out=np.frombuffer(target, np.uint8, size))

    if (size := sum(map(len, parts))) <= _INLINE_BYTES:
        join()
    else:
        await in_thread(join)
