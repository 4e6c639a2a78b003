"""Puts the embeddings of a step's spans where the decoder reads them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from epd.device.base import Device
from epd.engine.step import Step
from epd.models.family import Vision
from epd.models.networks.layer import Media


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
            for span, embeddings in chunk.media:
                rows = self._vision.assemble(span, list(embeddings))
                first, end = max(span.start, chunk.start), min(span.end, chunk.end)
                yield row + first - chunk.start, rows[first - span.start : end - span.start]
            row += len(chunk.tokens)
