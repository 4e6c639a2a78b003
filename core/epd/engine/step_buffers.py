"""A step's integer inputs, at fixed addresses, so that a captured graph can read them."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.device.base import Device
from epd.engine.block_tables import BlockTables, padding_row
from epd.engine.kv_store import Stores
from epd.engine.scheduler import Limits
from epd.engine.step import NO_STATE, Chunk, Step
from epd.models.language import DecoderConfig
from epd.models.networks.layer import DecoderInputs, LayerCache
from epd_kernels.ops import PagedBatch, StateBatch

_ALIGNMENT = 32  # int32s


class Shape(NamedTuple):
    """A step's size with its padding. The last two are upper bounds."""

    sequences: int
    tokens: int
    max_query_len: int
    max_context_len: int

    @staticmethod
    def of(step: Step) -> "Shape":
        longest = int(step.decodes.indexes.max(initial=0)) + 1
        return Shape(
            len(step),
            step.tokens,
            max((len(chunk.tokens) for chunk in step.chunks), default=1),
            max([longest, *(chunk.end for chunk in step.chunks)]),
        )


class _Section:
    """A part of an array that is filled on the host and read on the device."""

    def __init__(self, host: Tensor, device: Tensor, shape: Sequence[int]) -> None:
        size = math.prod(shape)
        self.host = host[:size].view(*shape).numpy()
        self.device = device[:size].view(*shape)


class StepBuffers:
    """All lie in one array, so that they cross in one copy."""

    def __init__(
        self, config: DecoderConfig, stores: Stores, limits: Limits, device: Device
    ) -> None:
        self._config = config
        self._stores = stores
        self._limits = limits
        self._upload = device.upload
        paged = [stores.kv, stores.window] if stores.window else [stores.kv]
        self._tables = [BlockTables(store, limits, device) for store in paged]
        tokens = limits.max_num_batched_tokens + config.longest_two_way_span
        sequences = limits.max_num_seqs + 1  # one for padding
        shapes = [(tokens,), (tokens, config.position_axes), (len(paged), tokens), (tokens,)]
        shapes += [(tokens,), (sequences,), (sequences + 1,), (sequences,), (sequences,)]
        sizes = [-(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT for shape in shapes]
        self._host = torch.zeros(sum(sizes), dtype=torch.int32)
        self._device = torch.zeros(sum(sizes), dtype=torch.int32, device=device.torch)
        sections = list(map(_Section, self._host.split(sizes), self._device.split(sizes), shapes))
        self._tokens, self._positions, self._slots, self._targets, self._span_ends = sections[:5]
        self._sources, self._starts, self._lengths, self._table_rows = sections[5:]

    def fill(self, step: Step, shape: Shape, latest_tokens: Tensor | None) -> None:
        """`latest_tokens` are those of the step's decodes, which only the device may know yet."""
        decodes, count = step.decodes, len(step.decodes.seats)
        ends = [*itertools.accumulate((len(chunk.tokens) for chunk in step.chunks), initial=count)]
        self._starts.host[: count + 1] = np.arange(count + 1)
        self._lengths.host[:count] = decodes.indexes + 1
        self._positions.host[:count] = decodes.positions[:, None]
        self._span_ends.host[:count] = decodes.indexes
        if len(decodes.states):
            self._sources.host[:count] = decodes.states
            self._targets.host[:count] = decodes.next_states
        for number, chunk in enumerate(step.chunks):
            self._fill_chunk(chunk, count + number, slice(*ends[number : number + 2]))
        if shape[:2] != (len(step), ends[-1]):
            self._pad(len(step), ends[-1], shape)
        if len(step):
            self._fill_pages(step, ends)
        self._device.copy_(self._upload(self._host))
        if latest_tokens is not None:
            self._tokens.device[:count] = latest_tokens

    def inputs(self, shape: Shape) -> DecoderInputs:
        """Of whatever was filled in last. A graph must capture this call, which launches work."""
        sequences, tokens, *bounds = shape
        starts, lengths = self._starts.device[: sequences + 1], self._lengths.device[:sequences]
        by_pool = []
        for pool, tables in enumerate(self._tables):
            slots, rows = self._slots.device[pool, :tokens], self._table_rows.device[:sequences]
            batch = PagedBatch(starts, lengths, tables.of(rows), *bounds)
            by_pool.append(iter([LayerCache(layer, slots, batch) for layer in tables.store.layers]))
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

    def _fill_chunk(self, chunk: Chunk, number: int, rows: slice) -> None:
        self._starts.host[number + 1] = rows.stop
        self._lengths.host[number] = chunk.end
        self._tokens.host[rows] = chunk.tokens
        self._positions.host[rows] = chunk.positions
        if self._config.longest_two_way_span:
            self._span_ends.host[rows] = _span_ends(chunk)
        self._sources.host[number] = chunk.state
        self._targets.host[rows] = NO_STATE
        for length, slot in chunk.next_states:
            self._targets.host[rows.stop - 1 - (chunk.end - length)] = slot

    def _pad(self, sequences: int, tokens: int, shape: Shape) -> None:
        """With sequences in the scratch block: a token each while they last, the last the rest."""
        added, rows = slice(sequences, shape.sequences), slice(tokens, shape.tokens)
        starts = np.minimum(np.arange(shape.sequences - sequences + 1) + tokens, shape.tokens)
        starts[-1] = shape.tokens
        lengths = starts[1:] - starts[:-1]
        self._starts.host[sequences : shape.sequences + 1] = starts
        self._lengths.host[added] = lengths
        self._table_rows.host[added] = padding_row(self._limits)
        self._tokens.host[rows] = self._positions.host[rows] = 0
        self._sources.host[added] = self._targets.host[rows] = NO_STATE
        self._span_ends.host[rows] = np.repeat(lengths - 1, lengths)
        for slots, tables in zip(self._slots.host, self._tables, strict=True):
            slots[rows] = tables.store.scratch_block * tables.store.block_size

    def _fill_pages(self, step: Step, ends: list[int]) -> None:
        decodes, chunks, size = step.decodes, step.chunks, self._stores.kv.block_size
        rows = decodes.seats
        if chunks:
            unseated = itertools.count(self._limits.max_num_seqs + 1)  # after the scratch seat
            own = [c.first_token.seat if c.first_token else next(unseated) for c in chunks]
            rows = np.concatenate([rows, own])
        self._table_rows.host[: len(rows)] = rows

        pages = [(decodes.blocks, [chunk.block_table for chunk in chunks])]
        if self._stores.window:
            windows = [c.window_table for c in chunks if c.window_table is not None]
            pages.append((decodes.window_blocks, windows))
        for slots, on_device, (blocks, tables) in zip(
            self._slots.host, self._tables, pages, strict=True
        ):
            on_device.write(rows, decodes.indexes, blocks, tables)
            slots[: ends[0]] = blocks * size + decodes.indexes % size
            for chunk, table, end in zip(chunks, tables, ends[1:], strict=True):
                block, offset = np.divmod(np.arange(chunk.start, chunk.end), size)
                slots[end - len(block) : end] = table[block] * size + offset


def _span_ends(chunk: Chunk) -> NDArray[np.int32]:
    ends = np.arange(chunk.start, chunk.end, dtype=np.int32)
    for span, _ in chunk.media:
        ends[max(span.start - chunk.start, 0) : span.end - chunk.start] = span.end - 1
    return ends
