"""Computes one step on the device."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from epd.device.base import Computation, Device
from epd.engine.adapter_rows import AdapterRows, Rows, pick
from epd.engine.graphs import Graphs
from epd.engine.kv_store import Stores
from epd.engine.media_rows import MediaRows
from epd.engine.sampler import Sampler
from epd.engine.scheduler import Limits
from epd.engine.scorer import Scorer
from epd.engine.step import Chunk, Output, Sample, Step
from epd.engine.step_buffers import Shape, StepBuffers
from epd.models.family import Vision
from epd.models.networks.decoder import Decoder
from epd.models.networks.lora import Adapters


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        vision: Vision | None,
        sampler: Sampler | None,
        stores: Stores,
        limits: Limits,
        device: Device,
        adapters: Adapters | None = None,
    ) -> None:
        """Without a `sampler`, no step may ask for a token. `adapters` are the decoder's."""
        self.stores = stores
        self.sampler = sampler
        self.limits = limits
        self.most_tokens = limits.max_num_batched_tokens + decoder.config.longest_two_way_span
        self._decoder = decoder
        self._device = device
        self._buffers = StepBuffers(decoder.config, stores, limits, device)
        self._scorer = Scorer(decoder.config.vocab_size, device)
        self._graphs = Graphs(limits, [], [])
        self._media = MediaRows(vision, self.most_tokens, device) if vision else None
        self._adapters = None
        if adapters:
            seats = limits.max_num_seqs + 1  # one for warming up
            self._adapters = AdapterRows(adapters, seats, self.most_tokens, device)

    @property
    def has_adapters(self) -> bool:
        return self._adapters is not None

    @torch.inference_mode()
    def capture_graphs(self, decode_sizes: list[int], mixed_sizes: list[int]) -> None:
        """A step is padded to the next of these counts of tokens, or else runs eagerly."""
        self._graphs = Graphs(self.limits, decode_sizes, mixed_sizes)
        self._graphs.capture(
            self._device,
            lambda shape: self._buffers.fill(Step(), shape, None),
            lambda shape, reads_media, adapted: self._forward(
                shape, reads_media, self.sampler is not None, adapted
            ),
            self.has_adapters,
        )

    @torch.inference_mode()
    def start(self, step: Step) -> Callable[[], Iterable[Output]]:
        """Launch the step's graph, if it has one. The result is a call that launches the rest.

        Neither waits for the device, so the outputs may be read only once it has caught up.
        Running a step again does no harm, until the next one is started.
        """
        self.stores.settle()
        scores, adapted = step.scores, self._adapters is not None and self._adapters.fill(step)
        # Without a sampler, the graphs stop at the last layer that stores anything.
        found = None if scores and not self.sampler else self._graphs.find(step, adapted)
        shape, graph = found or (Shape.of(step), None)
        latest = self.sampler.latest_tokens(step.decodes) if self.sampler else None
        self._buffers.fill(step, shape, latest)
        has_media = self._media is not None and self._media.fill(step)
        eager = partial(self._forward, shape, has_media, scores or step.samples, adapted)
        return partial(self._finish, step, latest, graph() if graph else eager, adapted)

    @torch.inference_mode()
    def _finish(
        self, step: Step, latest: Tensor | None, forward: Computation, adapted: bool
    ) -> Iterable[Output]:
        logits = partial(self._logits, forward(), adapted)
        outputs = self._sample(step, logits, latest) if step.samples else [None] * len(step)
        return self._scorer(step, logits, outputs) if step.scores else outputs

    def _sample(
        self, step: Step, logits: Callable[[Rows], Tensor], latest: Tensor | None
    ) -> Iterable[Output]:
        count = len(step.decodes.seats)
        ends = itertools.accumulate(len(chunk.tokens) for chunk in step.chunks)
        rows = [
            count + row
            for chunk, end in zip(step.chunks, ends, strict=True)
            if chunk.first_token
            for row in range(end - 1 - len(chunk.first_token.proposed), end)
        ]
        chosen: Rows = step.tokens  # without a graph's padding
        if count + len(rows) < step.tokens:
            chosen = self._device.upload_array([*range(count), *rows], np.int64)
        assert self.sampler is not None
        firsts = [chunk.first_token for chunk in step.chunks if chunk.first_token]
        samples = self.sampler(logits(chosen), step.decodes, latest, firsts)
        of_chunks = (_output(chunk, samples) for chunk in step.chunks)
        return itertools.chain(itertools.islice(samples, count), of_chunks)

    def _forward(self, shape: Shape, reads_media: bool, samples: bool, adapted: bool) -> Tensor:
        media = self._media.inputs(shape.tokens) if self._media and reads_media else None
        inputs = replace(self._buffers.inputs(shape), media=media, samples=samples)
        with self._applied(shape.tokens, adapted):
            return self._decoder.forward(inputs)

    def _logits(self, hidden: Tensor, adapted: bool, rows: Rows) -> Tensor:
        with self._applied(rows, adapted):
            return self._decoder.logits(pick(hidden, rows))

    def _applied(self, rows: Rows, adapted: bool) -> AbstractContextManager[None]:
        return self._adapters.applied(rows) if self._adapters and adapted else nullcontext()


def _output(chunk: Chunk, samples: Iterator[Sample]) -> Output:
    if (first := chunk.first_token) and first.proposed:
        return list(itertools.islice(samples, 1 + len(first.proposed)))
    return next(samples) if first else None
