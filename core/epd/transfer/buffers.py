"""Tensors as bytes, and copies that leave the event loop free."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import numpy as np
import torch
from torch import Tensor

from epd.engine.kv_store import Store
from epd.tasks import in_thread
from epd.transfer.pacing import MESSAGE_BYTES

_KEEP_S = 5.0


class RunBuffers:
    """Host memory for runs of a store's blocks. To get or free one can take many milliseconds.

    So that is done on a thread, and a buffer is used again for as long as pulls keep coming.
    """

    def __init__(self, store: Store, *, reuse_after_error: bool = True) -> None:
        """`reuse_after_error` is unsafe if a borrower can leave a thread at work on its buffer."""
        self._reuse_after_error = reuse_after_error
        self.block_bytes = store.block_bytes
        self._store = store
        self._spare: list[Tensor] = []
        self._expiry: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def lend(self, blocks: int) -> AsyncIterator[Tensor]:
        """uint8 [rows, block_bytes], for one run at a time of a pull of `blocks` blocks."""
        rows = min(max(blocks, 1), self._store.run_blocks)
        buffer = self._spare.pop() if self._spare else None
        if buffer is None or len(buffer) < rows:
            # Zeroed, so that no page of it is first touched on the loop.
            buffer = await asyncio.to_thread(lambda: self._store.run_buffer(rows).zero_())
        reusable = self._reuse_after_error
        try:
            yield buffer
            reusable = True
        finally:
            if reusable:
                self._keep(buffer)

    def _keep(self, buffer: Tensor) -> None:
        self._spare.append(buffer)
        if self._expiry is None:
            self._expiry = asyncio.get_running_loop().call_later(_KEEP_S, self._free_spare)

    def _free_spare(self) -> None:
        spare, self._spare, self._expiry = self._spare, [], None
        asyncio.get_running_loop().run_in_executor(None, spare.clear)


def tensor_bytes(tensor: Tensor) -> memoryview:
    """A view, if the tensor is contiguous."""
    return tensor.contiguous().view(torch.uint8).flatten().numpy().data


async def copy_into(target: memoryview, source: memoryview) -> None:
    """Fill the start of `target`."""

    def copy() -> None:  # by NumPy, which lets go of the GIL
        np.frombuffer(target, np.uint8, len(source))[:] = np.frombuffer(source, np.uint8)

    if len(source) <= MESSAGE_BYTES:  # which is done sooner than a thread wakes
        target[: len(source)] = source
    else:
        await in_thread(copy)
