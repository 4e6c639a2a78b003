"""A step's integer inputs, at fixed addresses, so that a captured graph can read them."""

import torch

from epd.engine.device import Device
from epd.engine.kv_store import KvStore
from epd.engine.scheduler import Limits
from epd.engine.sequence import Chunk
from epd.models.networks.decoder import StepInputs
from epd_kernels.ops import PagedBatch


class _Mirrored:
    """An int32 array that is filled on the host and read on the device."""

    def __init__(self, device: Device, *shape: int) -> None:
        self._staging = device.staging(*shape, dtype=torch.int32)
        self.host = self._staging.numpy()
        self.device = torch.zeros(shape, dtype=torch.int32, device=device.torch)

    def send(self, rows: int) -> None:
        self.device[:rows].copy_(self._staging[:rows], non_blocking=True)


class StepBuffers:
    def __init__(self, store: KvStore, limits: Limits, axes: int, device: Device) -> None:
        self._store = store
        self._tokens = _Mirrored(device, limits.step_tokens)
        self._positions = _Mirrored(device, limits.step_tokens, axes)
        self._slots = _Mirrored(device, limits.step_tokens)
        self._starts = _Mirrored(device, limits.step_sequences + 1)
        self._lengths = _Mirrored(device, limits.step_sequences)
        table_width = -(-limits.max_len // store.block_size)
        self._tables = _Mirrored(device, limits.step_sequences, table_width)

    def fill(self, chunks: list[Chunk], padding: int = 0) -> None:
        """Describe `chunks`, and after them `padding` one-token sequences in the scratch block."""
        size = self._store.block_size
        row = 0
        for index, chunk in enumerate(chunks):
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            rows = slice(row, row + end - start)
            blocks = sequence.blocks
            self._tokens.host[rows] = sequence.tokens[start:end]
            self._positions.host[rows] = sequence.plan.positions_of(start, end)
            self._slots.host[rows] = [
                blocks[i // size] * size + i % size for i in range(start, end)
            ]
            self._tables.host[index, : len(blocks)] = blocks
            self._lengths.host[index] = end
            self._starts.host[index + 1] = row = rows.stop

        count, tokens = len(chunks) + padding, row + padding
        self._tokens.host[row:tokens] = self._positions.host[row:tokens] = 0
        self._slots.host[row:tokens] = self._store.scratch_block * size
        self._tables.host[len(chunks) : count, 0] = self._store.scratch_block
        self._lengths.host[len(chunks) : count] = 1
        self._starts.host[len(chunks) + 1 : count + 1] = range(row + 1, tokens + 1)

        for buffer in (self._tokens, self._positions, self._slots):
            buffer.send(tokens)
        self._starts.send(count + 1)
        self._lengths.send(count)
        self._tables.send(count)

    def inputs(self, sequences: int, tokens: int, max_query: int, max_context: int) -> StepInputs:
        """Views of the buffers, which show whatever was filled in last."""
        batch = PagedBatch(
            self._starts.device[: sequences + 1],
            self._lengths.device[:sequences],
            self._tables.device[:sequences],
            max_query,
            max_context,
        )
        by_token = (self._tokens, self._positions, self._slots)
        token_ids, positions, slots = (buffer.device[:tokens] for buffer in by_token)
        return StepInputs(token_ids, positions, slots, batch)
