"""Counts each sequence's tokens on the device, so that a step adds one and rereads none."""

import numpy as np
import torch
from torch import Tensor

from epd.device.base import Device
from epd.engine.step import NO_PENALTY, Chunk, History, NextToken
from epd_kernels.ops import PenaltyBatch


class Penalties:
    """`PenaltyBatch` says what the counts mean."""

    def __init__(self, max_num_seqs: int, vocabulary: int, device: Device) -> None:
        self.scratch_row = max_num_seqs  # for steps that belong to no sequence
        self._device = device
        shape = max_num_seqs + 1, vocabulary
        self._counts = torch.empty(shape, dtype=torch.int32, device=device.torch)
        self._output_lens = [0] * len(self._counts)  # counted so far, by row
        self._uploaded: tuple[object, PenaltyBatch] | None = None

    def apply(self, logits: Tensor, chunks: list[Chunk], requests: list[NextToken]) -> Tensor:
        if all(request.count_row == NO_PENALTY for request in requests):
            return logits
        self._count(chunks, requests)
        return self._device.kernels.penalise(logits, self._batch(requests))

    def _count(self, chunks: list[Chunk], requests: list[NextToken]) -> None:
        """A step that runs twice counts its tokens once."""
        vocabulary = self._counts.shape[1]
        cells, output_lens = [], list(self._output_lens)
        for chunk, request in zip(chunks, requests, strict=True):
            if (row := request.count_row) == NO_PENALTY:
                continue
            if request.history:
                self._fill(row, request.history)
            elif output_lens[row] < request.position:
                cells.append(row * vocabulary + chunk.tokens[-1])
            output_lens[row] = request.position
        if cells:
            index = self._device.upload_array(cells, np.int64)
            self._counts.view(-1).index_add_(0, index, self._counts.new_full((len(cells),), 2))
        self._output_lens = output_lens

    def _fill(self, row: int, history: History) -> None:
        output = np.array(history.output, np.int64)
        counts = 2 * np.bincount(output, minlength=self._counts.shape[1])
        counts[np.array(history.prompt, np.int64)] |= 1
        self._counts[row].copy_(self._device.upload_array(counts, np.int32))

    def _batch(self, requests: list[NextToken]) -> PenaltyBatch:
        """Most steps have the last one's."""
        rows, settings = [r.count_row for r in requests], [r.sampling for r in requests]
        if self._uploaded is None or self._uploaded[0] != (rows, settings):
            upload = self._device.upload_array
            batch = PenaltyBatch(
                self._counts,
                upload(rows, np.int32),
                upload([s.repetition_penalty for s in settings], np.float32),
                upload([s.frequency_penalty for s in settings], np.float64),
                upload([s.presence_penalty for s in settings], np.float64),
            )
            self._uploaded = (rows, settings), batch
        return self._uploaded[1]
