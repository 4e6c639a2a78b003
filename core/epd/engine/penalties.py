"""Counts each sequence's tokens on the device, so that a step adds one and rereads none."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epd.device.base import Device
from epd.engine.step import Decodes, FirstToken
from epd.plan import Sampling
from epd_kernels.ops import PenaltyBatch

_NO_PENALTY = -1


class Penalties:
    """`PenaltyBatch` says what the counts mean. Those of a seat without penalties mean nothing."""

    def __init__(self, seats: int, vocabulary: int, device: Device) -> None:
        self._upload = device.upload_array
        self._counts = torch.empty(seats, vocabulary, dtype=torch.int32, device=device.torch)
        self._output_lens = np.zeros(seats, np.int64)  # counted so far

    def batch(self, seats: list[int], samplings: list[Sampling]) -> PenaltyBatch | None:
        """None if no row has a penalty."""
        if not any(penalised := [s.has_penalties for s in samplings]):
            return None
        return PenaltyBatch(
            self._counts,
            self._upload(np.where(penalised, seats, _NO_PENALTY), np.int32),
            self._upload([s.repetition_penalty for s in samplings], np.float32),
            self._upload([s.frequency_penalty for s in samplings], np.float64),
            self._upload([s.presence_penalty for s in samplings], np.float64),
        )

    def count(self, decodes: Decodes, latest: Tensor | None, firsts: list[FirstToken]) -> None:
        """Add the decodes' `latest` tokens. A step that runs twice counts them once."""
        for first in firsts:
            if first.sampling.has_penalties:
                self._start(first)
        if latest is not None:
            cells = self._upload(decodes.seats * self._counts.shape[1], np.int64) + latest
            added = 2 * (self._output_lens[decodes.seats] < decodes.output_lens)
            self._counts.view(-1).index_add_(0, cells, self._upload(added, np.int32))
            self._output_lens[decodes.seats] = decodes.output_lens

    def with_proposed(
        self,
        batch: PenaltyBatch,
        seats: list[int],
        samplings: list[Sampling],
        last_rows: list[FirstToken],
    ) -> PenaltyBatch:
        """Where a row must count proposed tokens too, each row gets a copy of its seat's counts."""
        cells = [
            number * self._counts.shape[1] + token
            for number, row in enumerate(last_rows, start=len(seats) - len(last_rows))
            if row.sampling.has_penalties
            for token in row.proposed
        ]
        if not cells:
            return batch
        counts = self._counts.index_select(0, self._upload(seats, np.int64))
        added = counts.new_full((len(cells),), 2)
        counts.view(-1).index_add_(0, self._upload(cells, np.int64), added)
        own = [row if s.has_penalties else _NO_PENALTY for row, s in enumerate(samplings)]
        return replace(batch, counts=counts, count_rows=self._upload(own, np.int32))

    def _start(self, first: FirstToken) -> None:
        counts, prompt_len = self._counts[first.seat], len(first.history) - first.output_len
        history = self._upload(first.history, np.int64)
        counts.zero_().index_fill_(0, history[:prompt_len], 1)
        counts.index_add_(0, history[prompt_len:], counts.new_full((first.output_len,), 2))
        self._output_lens[first.seat] = first.output_len
