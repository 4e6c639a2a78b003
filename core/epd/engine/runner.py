"""Computes one step on the device."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from epd.engine.device import Computation, Device
from epd.engine.kv_store import KvStore
from epd.engine.sampler import Sampler
from epd.engine.scheduler import Limits
from epd.engine.sequence import Chunk, Sample
from epd.engine.step_buffers import StepBuffers
from epd.models.family import Vision
from epd.models.networks.decoder import Decoder


def graph_sizes(largest: int) -> list[int]:
    """The batch sizes that decode steps are padded to."""
    sizes = itertools.chain([1, 2, 4], range(8, 64, 8), range(64, largest, 16))
    return [size for size in sizes if size < largest] + [largest]


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        vision: Vision | None,
        store: KvStore,
        limits: Limits,
        device: Device,
        launched: Callable[[], None],
    ) -> None:
        self.store = store
        self._decoder = decoder
        self._vision = vision
        self._limits = limits
        self._device = device
        self._launched = launched
        self._buffers = StepBuffers(store, limits, decoder.config.position_axes, device)
        self._sample = Sampler(device)
        self._graph_sizes: list[int] = []
        self._graphs: dict[int, Computation] = {}

    @torch.inference_mode()
    def capture_graphs(self, sizes: list[int]) -> None:
        """A decode step is padded to the next of these ascending sizes, or else runs eagerly."""
        self._graph_sizes = sizes
        record = self._device.graph_recorder(self._launched)
        for size in reversed(self._graph_sizes):
            self._buffers.fill([], padding=size)
            inputs = self._buffers.inputs(size, size, 1, self._limits.max_len)
            forward = partial(self._decoder.forward, inputs, self.store.layers)
            self._graphs[size] = record(forward)
            self._device.synchronize()

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Sample | None]:
        """Returns once the KV is in the pool. Running the same chunks again does no harm."""
        ends = list(itertools.accumulate(chunk.end - chunk.start for chunk in chunks))
        hidden = self._forward(chunks, ends)
        last_rows = {c.sequence: end - 1 for c, end in zip(chunks, ends, strict=True) if c.samples}
        if not last_rows:
            self._device.synchronize()
            return [None] * len(chunks)
        if len(last_rows) < ends[-1]:
            rows = self._device.upload(torch.tensor(list(last_rows.values())))
            hidden = hidden.index_select(0, rows)
        logits = self._decoder.logits(hidden[: len(last_rows)])  # without a graph's padding
        samples = dict(zip(last_rows, self._sample(logits, list(last_rows)), strict=True))
        return [samples.get(chunk.sequence) for chunk in chunks]

    def _forward(self, chunks: list[Chunk], ends: list[int]) -> Tensor:
        media = [
            (end - chunk.end + first, rows)
            for chunk, end in zip(chunks, ends, strict=True)
            for first, rows in self._media(chunk)
        ]
        if ends[-1] == len(chunks) <= max(self._graph_sizes, default=0) and not media:
            size = self._graph_sizes[bisect.bisect_left(self._graph_sizes, len(chunks))]
            self._buffers.fill(chunks, padding=size - len(chunks))
            return self._graphs[size]()
        self._launched()
        self._buffers.fill(chunks)
        inputs = self._buffers.inputs(
            len(chunks),
            ends[-1],
            max_query=max(chunk.end - chunk.start for chunk in chunks),
            max_context=max(chunk.end for chunk in chunks),
        )
        inputs = replace(inputs, media=media, samples=any(chunk.samples for chunk in chunks))
        return self._decoder.forward(inputs, self.store.layers)

    def _media(self, chunk: Chunk) -> Iterator[tuple[int, Tensor]]:
        """For each span in the chunk, its first token there and the input rows from it on."""
        sequence = chunk.sequence
        for span in sequence.plan.spans_within(chunk.start, chunk.end):
            assert self._vision is not None
            rows = self._vision.assemble(span, [sequence.embeddings[u.key] for u in span.units])
            first, last = max(span.start, chunk.start), min(span.end, chunk.end)
            yield first, self._device.upload(rows[first - span.start : last - span.start])
