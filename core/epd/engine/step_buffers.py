"""A step's integer inputs, at fixed addresses, so that a captured graph can read them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from epd.device.base import Device
from epd.engine.kv_store import Stores
from epd.engine.scheduler import Limits
from epd.engine.step import NO_BLOCK, NO_STATE, Chunk
from epd.models.language import DecoderConfig
from epd.models.networks.layer import DecoderInputs, LayerCache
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
        self, config: DecoderConfig, stores: Stores, limits: Limits, device: Device
    ) -> None:
        self._config = config
        self._stores = stores
        self._paged = [stores.kv, stores.window] if stores.window else [stores.kv]
        tokens = limits.max_num_batched_tokens + config.longest_two_way_span
        sequences, pools = limits.max_num_seqs, len(self._paged)
        table_width = -(-limits.max_model_len // stores.kv.block_size)
        shapes = [(tokens,), (tokens, config.position_axes), (pools, tokens), (tokens,), (tokens,)]
        shapes += [(sequences,), (sequences + 1,), (sequences,), (sequences, pools, table_width)]
        sizes = [-(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT for shape in shapes]
        self._tables_start, self._tables_stride = sum(sizes[:-1]), pools * table_width
        self._host = device.host_buffer(sum(sizes), dtype=torch.int32).zero_()
        self._device = torch.zeros(sum(sizes), dtype=torch.int32, device=device.torch)
        sections = list(map(_Section, self._host.split(sizes), self._device.split(sizes), shapes))
        self._tokens, self._positions, self._slots, self._targets, self._span_ends = sections[:5]
        self._sources, self._starts, self._lengths, self._tables = sections[5:]

    def fill(self, chunks: Sequence[Chunk], padding: int = 0) -> None:
        """Describe `chunks`, and after them `padding` one-token sequences in the scratch block."""
        tokens: list[int] = []
        ends = []
        for chunk in chunks:
            row = len(tokens)
            tokens += chunk.tokens
            ends.append(len(tokens))
            self._positions.host[row : len(tokens)] = chunk.positions

        row, count = len(tokens), len(chunks) + padding
        self._positions.host[row : row + padding] = 0
        self._tokens.host[: row + padding] = tokens + [0] * padding
        self._starts.host[1 : count + 1] = [*ends, *range(row + 1, row + padding + 1)]
        self._lengths.host[:count] = [chunk.end for chunk in chunks] + [1] * padding
        self._fill_pages(0, chunks, [chunk.block_table for chunk in chunks], padding)
        if window := self._stores.window:
            tables = [_readable(chunk, window.scratch_block) for chunk in chunks]
            self._fill_pages(1, chunks, tables, padding)
        if self._stores.states:
            self._fill_states(chunks, ends, padding)
        if self._config.longest_two_way_span:
            self._span_ends.host[: row + padding] = np.concatenate(
                [*map(_span_ends, chunks), np.zeros(padding, np.int32)]
            )

        used = self._tables_start + count * self._tables_stride
        self._device[:used].copy_(self._host[:used], non_blocking=True)

    def inputs(
        self, sequences: int, tokens: int, max_query: int, max_context: int
    ) -> DecoderInputs:
        """Views of the buffers, which show whatever was filled in last."""
        starts, lengths = self._starts.device[: sequences + 1], self._lengths.device[:sequences]
        by_pool = []
        for pool, store in enumerate(self._paged):
            slots, tables = self._slots.device[pool, :tokens], self._tables.device[:sequences, pool]
            batch = PagedBatch(starts, lengths, tables, max_query, max_context)
            by_pool.append(iter([LayerCache(layer, slots, batch) for layer in store.layers]))
        return DecoderInputs(
            self._tokens.device[:tokens],
            self._positions.device[:tokens],
            [next(by_pool[bool(cache.window)]) for cache in self._config.caches],
            StateBatch(starts, self._sources.device[:sequences], self._targets.device[:tokens]),
            self._stores.states.layers if self._stores.states else (),
            span_ends=self._span_ends.device[:tokens]
            if self._config.longest_two_way_span
            else None,
        )

    def _fill_pages(
        self, pool: int, chunks: Sequence[Chunk], tables: list[NDArray[np.int32]], padding: int
    ) -> None:
        size, scratch = self._paged[pool].block_size, self._paged[pool].scratch_block
        slots: list[int] = []
        rows = self._tables.host[:, pool]
        for index, (chunk, table) in enumerate(zip(chunks, tables, strict=True)):
            slots += [
                table.item(i // size) * size + i % size for i in range(chunk.start, chunk.end)
            ]
            rows[index, : len(table)] = table
        rows[len(chunks) : len(chunks) + padding, 0] = scratch
        self._slots.host[pool, : len(slots) + padding] = slots + [scratch * size] * padding

    def _fill_states(self, chunks: Sequence[Chunk], ends: list[int], padding: int) -> None:
        sources = [chunk.state for chunk in chunks] + [NO_STATE] * padding
        self._sources.host[: len(sources)] = sources
        self._targets.host[: max(ends, default=0) + padding] = NO_STATE
        for chunk, end in zip(chunks, ends, strict=True):
            for length, slot in chunk.next_states:
                self._targets.host[end - 1 - (chunk.end - length)] = slot


def _span_ends(chunk: Chunk) -> NDArray[np.int32]:
    ends = np.arange(chunk.start, chunk.end, dtype=np.int32)
    for span, _ in chunk.media:
        ends[max(span.start - chunk.start, 0) : span.end - chunk.start] = span.end - 1
    return ends


def _readable(chunk: Chunk, scratch: int) -> NDArray[np.int32]:
    """The reference kernels load what lies before a window, though they never use it."""
    if chunk.window_table is None:
        return np.full_like(chunk.block_table, scratch)
    return np.where(chunk.window_table == NO_BLOCK, scratch, chunk.window_table)
