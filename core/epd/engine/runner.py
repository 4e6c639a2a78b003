"""Computes one step on the device."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from epd.device.base import Computation, Device, Graph
from epd.engine.kv_store import Stores
from epd.engine.sampler import Sampler
from epd.engine.scheduler import Limits
from epd.engine.step import Chunk, Sample, Step
from epd.engine.step_buffers import StepBuffers
from epd.models.family import Vision
from epd.models.networks.decoder import Decoder


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        vision: Vision | None,
        sampler: Sampler | None,
        stores: Stores,
        limits: Limits,
        device: Device,
    ) -> None:
        """Without a `sampler`, no chunk may ask for a next token."""
        self.stores = stores
        self.sampler = sampler
        self.limits = limits
        self.most_tokens = limits.max_num_batched_tokens + decoder.config.longest_two_way_span
        self._decoder = decoder
        self._vision = vision
        self._device = device
        self._buffers = StepBuffers(decoder.config, stores, limits, device)
        self._graph_sizes: list[int] = []
        self._graphs: dict[int, Graph] = {}

    @torch.inference_mode()
    def capture_graphs(self, sizes: list[int]) -> None:
        """A decode step is padded to the next of these ascending sizes, or else runs eagerly."""
        self._graph_sizes = sizes
        record = self._device.graph_recorder()
        for size in reversed(sizes):
            self._buffers.fill((), padding=size)
            inputs = self._buffers.inputs(size, size, 1, self.limits.max_model_len)
            self._graphs[size] = record(partial(self._decoder.forward, inputs))
            self._device.synchronize()

    def start(self, step: Step) -> Callable[[], list[Sample | None]]:
        """Launch the step's graph, if it has one. The result is a call that does the rest.

        That returns once the KV is in the pool. Running a step again does no harm.
        """
        chunks = step.chunks
        fit = bisect.bisect_left(self._graph_sizes, len(chunks))
        if fit == len(self._graph_sizes) or any(len(c.tokens) > 1 or c.media for c in chunks):
            return partial(self._finish, chunks, partial(self._forward_eagerly, chunks))
        size = self._graph_sizes[fit]
        self._buffers.fill(chunks, padding=size - len(chunks))
        return partial(self._finish, chunks, self._graphs[size]())

    @torch.inference_mode()
    def _finish(self, chunks: tuple[Chunk, ...], forward: Computation) -> list[Sample | None]:
        hidden = forward()
        ends = list(itertools.accumulate(len(chunk.tokens) for chunk in chunks))
        rows = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.next_token]
        if not rows:
            self._device.synchronize()
            return [None] * len(chunks)
        if len(rows) < ends[-1]:
            hidden = hidden.index_select(0, self._device.upload(torch.tensor(rows)))
        logits = self._decoder.logits(hidden[: len(rows)])  # without a graph's padding
        assert self.sampler is not None
        samples = iter(self.sampler(logits, [chunk for chunk in chunks if chunk.next_token]))
        return [next(samples) if chunk.next_token else None for chunk in chunks]

    def _forward_eagerly(self, chunks: tuple[Chunk, ...]) -> Tensor:
        self._buffers.fill(chunks)
        inputs = self._buffers.inputs(
            len(chunks),
            sum(len(chunk.tokens) for chunk in chunks),
            max_query=max(len(chunk.tokens) for chunk in chunks),
            max_context=max(chunk.end for chunk in chunks),
        )
        samples = any(chunk.next_token for chunk in chunks)
        inputs = replace(inputs, media=list(self._media(chunks)), samples=samples)
        return self._decoder.forward(inputs)

    def _media(self, chunks: tuple[Chunk, ...]) -> Iterator[tuple[int, Tensor]]:
        """For each span in the step, its first row there and the input rows from that one on."""
        row = 0
        for chunk in chunks:
            for span, embeddings in chunk.media:
                assert self._vision is not None
                rows = self._vision.assemble(span, list(embeddings))
                first, end = max(span.start, chunk.start), min(span.end, chunk.end)
                inside = rows[first - span.start : end - span.start]
                yield row + first - chunk.start, self._device.upload(inside)
            row += len(chunk.tokens)
