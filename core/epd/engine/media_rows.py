"""Puts the embeddings of a step's spans where the decoder reads them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from epd.device.base import Device
from epd.engine.step import Chunk, Step
from epd.models.family import Vision
from epd.models.networks.layer import Media
from epd.plan import Span


class MediaRows:
    """Room for a step of up to `tokens`, at a fixed address."""

    def __init__(self, vision: Vision, tokens: int, device: Device) -> None:
        self._vision = vision
        self._device = device
        self._holds_any = False
        self._present = torch.zeros(tokens, 1, dtype=torch.bool, device=device.torch)
        self._rows = self._present.new_empty(tokens, vision.width, dtype=device.kernels.dtype)

    def fill(self, step: Step) -> bool:
        """False if the step has no media."""
        if self._holds_any:
            self._present.zero_()
        self._holds_any = False
        for first, rows in self._spans(step):
            self._holds_any = True
            self._present[first : first + len(rows)].fill_(True)
            self._rows[first : first + len(rows)] = self._device.upload(rows)
        return self._holds_any

    def inputs(self, tokens: int) -> Media:
        return Media(self._present[:tokens], self._rows[:tokens])

    def _spans(self, step: Step) -> Iterator[tuple[int, Tensor]]:
        """For each span in the step, its first row there and the input rows from that one on."""
        row = len(step.decodes.seats)
        for chunk in step.chunks:
            for first, rows in _rows(chunk, self._vision):
                yield row + first - chunk.start, rows
            row += len(chunk.tokens)


@torch.inference_mode()
def with_assembled_rows(step: Step, vision: Vision) -> Step:
    """The same step, to send: for whole embeddings it has only the rows that it reads.

    Each run of them is a span without units.
    """

    def assembled(chunk: Chunk) -> Chunk:
        runs = _rows(chunk, vision)  # copied, since a view is pickled with all of its storage
        media = tuple((Span(first, len(rows), ()), (rows.clone(),)) for first, rows in runs)
        return chunk._replace(media=media)

    return replace(step, chunks=tuple(map(assembled, step.chunks)))


def _rows(chunk: Chunk, vision: Vision) -> Iterator[tuple[int, Tensor]]:
    """For each span, its first token in the chunk and the input rows from that one on."""
    for span, embeddings in chunk.media:
        rows = vision.assemble(span, list(embeddings)) if span.units else embeddings[0]
        first, end = max(span.start, chunk.start), min(span.end, chunk.end)
        yield first, rows[first - span.start : end - span.start]
