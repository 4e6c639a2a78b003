"""Block tables that stay on the device, so that a decode sends one entry and not its context's."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.device.base import Device
from epd.engine.kv_store import KvStore
from epd.engine.scheduler import Limits
from epd.engine.step import NO_BLOCK


class BlockTables:
    """One pool's. Rows are the seats, one for each chunk of a step, and then the padding's."""

    def __init__(self, store: KvStore, limits: Limits, device: Device) -> None:
        self.store = store
        self._device = device
        self._width = -(-limits.max_model_len // store.block_size)
        shape = padding_row(limits) + 1, self._width
        self._rows = torch.full(shape, store.scratch_block, dtype=torch.int32, device=device.torch)
        self._entries = self._rows.view(-1)

    def write(
        self,
        rows: NDArray[np.int64],  # of the step's sequences, those with `indexes` first
        indexes: NDArray[np.int64],  # a token of each
        blocks: NDArray[np.int64],  # and its block
        tables: Sequence[NDArray[np.int32]],  # the others' whole tables
    ) -> None:
        firsts, count = rows * self._width, len(indexes)
        cells = firsts[:count] + indexes // self.store.block_size
        if tables:
            whole = zip(firsts[count:].tolist(), tables, strict=True)
            cells = np.concatenate([cells, *(np.arange(at, at + len(t)) for at, t in whole)])
            blocks = np.concatenate([blocks, *tables])
            blocks[blocks == NO_BLOCK] = self.store.scratch_block
        upload = self._device.upload_array
        self._entries.index_copy_(0, upload(cells, np.int64), upload(blocks, np.int32))

    def of(self, rows: Tensor) -> Tensor:
        """int32 [rows, blocks]"""
        return self._rows.index_select(0, rows)


def padding_row(limits: Limits) -> int:
    return 2 * limits.max_num_seqs + 1
