"""A step's integer inputs, at fixed addresses, so that a captured graph can read them."""

import math
from collections.abc import Sequence

import torch

from epd.device.base import Device
from epd.engine.kv_store import KvStore, StateStore
from epd.engine.scheduler import Limits
from epd.engine.step import NO_STATE, Chunk
from epd.models.language import DecoderConfig
from epd.models.networks.layer import DecoderInputs
from epd_kernels.ops import PagedBatch, StateBatch

_ALIGNMENT = 32  # int32s


class _Section:
    """A part of an array that is filled on the host and read on the device."""

    def __init__(self, host: torch.Tensor, device: torch.Tensor, shape: Sequence[int]) -> None:
        size = math.prod(shape)
        self.host = host[:size].view(*shape).numpy()
        self.device = device[:size].view(*shape)


class StepBuffers:
    """All lie in one array, the block tables last, so that a step's inputs cross in one copy."""

    def __init__(
        self,
        config: DecoderConfig,
        store: KvStore,
        states: StateStore | None,
        limits: Limits,
        device: Device,
    ) -> None:
        self._store = store
        self._states = states.layers if states else []
        tokens = limits.max_num_batched_tokens + config.longest_two_way_span
        sequences = limits.max_num_seqs
        self._table_width = -(-limits.max_model_len // store.block_size)
        shapes = [(tokens,), (tokens, config.position_axes), (tokens,), (tokens,)]
        shapes += [(sequences,), (sequences + 1,), (sequences,), (sequences, self._table_width)]
        sizes = [-(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT for shape in shapes]
        self._tables_start = sum(sizes[:-1])
        self._host = device.host_buffer(sum(sizes), dtype=torch.int32).zero_()
        self._device = torch.zeros(sum(sizes), dtype=torch.int32, device=device.torch)
        sections = list(map(_Section, self._host.split(sizes), self._device.split(sizes), shapes))
        self._tokens, self._positions, self._slots, self._targets = sections[:4]
        self._sources, self._starts, self._lengths, self._tables = sections[4:]

    def fill(self, chunks: Sequence[Chunk], padding: int = 0) -> None:
        """Describe `chunks`, and after them `padding` one-token sequences in the scratch block."""
        size, scratch = self._store.block_size, self._store.scratch_block
        tokens: list[int] = []
        slots: list[int] = []
        ends = []
        for index, chunk in enumerate(chunks):
            row, table = len(tokens), chunk.block_table
            tokens += chunk.tokens
            slots += [
                table.item(i // size) * size + i % size for i in range(chunk.start, chunk.end)
            ]
            ends.append(len(tokens))
            self._positions.host[row : len(tokens)] = chunk.positions
            self._tables.host[index, : len(table)] = table

        row, count = len(tokens), len(chunks) + padding
        self._tables.host[len(chunks) : count, 0] = scratch
        self._positions.host[row : row + padding] = 0
        self._tokens.host[: row + padding] = tokens + [0] * padding
        self._slots.host[: row + padding] = slots + [scratch * size] * padding
        self._starts.host[1 : count + 1] = [*ends, *range(row + 1, row + padding + 1)]
        self._lengths.host[:count] = [chunk.end for chunk in chunks] + [1] * padding
        if self._states:
            self._fill_states(chunks, ends, padding)

        used = self._tables_start + count * self._table_width
        self._device[:used].copy_(self._host[:used], non_blocking=True)

    def inputs(
        self, sequences: int, tokens: int, max_query: int, max_context: int
    ) -> DecoderInputs:
        """Views of the buffers, which show whatever was filled in last."""
        batch = PagedBatch(
            self._starts.device[: sequences + 1],
            self._lengths.device[:sequences],
            self._tables.device[:sequences],
            max_query,
            max_context,
        )
        by_token = (self._tokens, self._positions, self._slots, self._targets)
        ids, positions, slots, targets = (section.device[:tokens] for section in by_token)
        recurrence = StateBatch(batch.query_starts, self._sources.device[:sequences], targets)
        caches = self._store.layers
        return DecoderInputs(ids, positions, slots, batch, caches, recurrence, self._states)

    def _fill_states(self, chunks: Sequence[Chunk], ends: list[int], padding: int) -> None:
        sources = [chunk.state for chunk in chunks] + [NO_STATE] * padding
        self._sources.host[: len(sources)] = sources
        self._targets.host[: max(ends, default=0) + padding] = NO_STATE
        for chunk, end in zip(chunks, ends, strict=True):
            for length, slot in chunk.next_states:
                self._targets.host[end - 1 - (chunk.end - length)] = slot
