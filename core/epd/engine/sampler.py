"""Turns logits into tokens on the device, and keeps each seat's latest token there.

Each logit changes by one IEEE operation at a time, which is exact in any batch.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from epd.device.base import Device
from epd.engine.penalties import Penalties
from epd.engine.step import Decodes, FirstToken, Mask, Sample
from epd.keys import noise_keys
from epd.plan import Sampling
from epd_kernels.ops import PenaltyBatch, SamplingBatch

_LEAST_TEMPERATURE = 1e-5
"""Below this, dividing by the temperature may overflow, and the choice is greedy anyway."""


class _Settings(NamedTuple):
    """All that follows from who is in a batch. Most steps have the last one's."""

    batch: SamplingBatch
    penalties: PenaltyBatch | None
    biased_rows: list[int]
    draws_noise: bool
    top_logprobs: int | None  # the most that any row wants


class Sampler:
    def __init__(self, seats: int, vocabulary: int, device: Device) -> None:
        """The seat after those of the sequences is for steps that belong to none."""
        self.scratch_seat = seats
        self._penalties = Penalties(seats + 1, vocabulary, device)
        self.vocabulary = vocabulary
        self._kernels = device.kernels
        self._upload = device.upload_array
        # Two for each seat, used in turn, so that a step does not overwrite its own input.
        self._latest = torch.zeros(2 * (seats + 1), dtype=torch.int32, device=device.torch)
        self._last_settings: tuple[object, _Settings] | None = None

    def latest_tokens(self, decodes: Decodes) -> Tensor | None:
        """int32 [decodes]"""
        if not len(decodes.seats):
            return None
        cells = 2 * decodes.seats + decodes.output_lens % 2
        return self._latest.index_select(0, self._upload(cells, np.int64))

    def __call__(
        self, logits: Tensor, decodes: Decodes, latest: Tensor | None, firsts: list[FirstToken]
    ) -> Iterator[Sample]:
        """A token from each row of `logits`, to be read once the device has caught up."""
        rows = [row for first in firsts for row in first.rows()]
        seats = decodes.seats.tolist() + [row.seat for row in rows]
        output_lens = decodes.output_lens.tolist() + [row.output_len for row in rows]
        samplings = [*decodes.samplings, *(row.sampling for row in rows)]
        masks = _masks_by_row(decodes, rows)
        settings = self._settings(seats, samplings)

        scores = self._biased(logits, settings.biased_rows, samplings, output_lens, masks)
        if settings.penalties:
            self._penalties.count(decodes, latest, firsts)
            penalties = self._penalties.with_proposed(settings.penalties, seats, samplings, rows)
            scores = self._kernels.penalise(scores, penalties)
        batch = settings.batch
        if settings.draws_noise:
            noise = noise_keys(samplings, output_lens)
            batch = replace(batch, noise_keys=self._upload(noise, np.int64))
        tokens = self._kernels.sample(self._masked(scores, masks), batch)

        cells = 2 * decodes.seats + (decodes.output_lens + 1) % 2
        if rows:  # those with proposed tokens share cells, which nothing reads
            cells = np.append(cells, [2 * row.seat + (row.output_len + 1) % 2 for row in rows])
        self._latest.index_copy_(0, self._upload(cells, np.int64), tokens)
        if settings.top_logprobs is None:
            return _samples(tokens.to("cpu", non_blocking=True))
        logprobs = self._kernels.logprobs(logits, tokens, settings.top_logprobs)
        floats = torch.cat([logprobs.chosen[:, None], logprobs.top], dim=1).view(torch.int32)
        packed = torch.cat([tokens[:, None], logprobs.top_ids, floats], dim=1)
        return _samples_with_logprobs(packed.to("cpu", non_blocking=True), samplings)

    def _settings(self, seats: list[int], samplings: list[Sampling]) -> _Settings:
        if self._last_settings is None or self._last_settings[0] != (seats, samplings):
            temperature = np.array([s.temperature for s in samplings])
            batch = SamplingBatch(
                self._upload(temperature * (temperature >= _LEAST_TEMPERATURE), np.float32),
                self._upload(np.minimum([s.top_k for s in samplings], self.vocabulary), np.int32),
                self._upload([s.top_p for s in samplings], np.float32),
                self._upload([s.min_p for s in samplings], np.float32),
                self._upload(np.zeros(len(seats)), np.int64),
            )
            wanted = [s.logprobs for s in samplings if s.logprobs is not None]
            settings = _Settings(
                batch,
                self._penalties.batch(seats, samplings),
                [row for row, s in enumerate(samplings) if s.logit_bias or s.min_tokens],
                bool(temperature.any()),
                min(max(wanted), self.vocabulary) if wanted else None,
            )
            self._last_settings = (seats, samplings), settings
        return self._last_settings[1]

    def _biased(
        self,
        logits: Tensor,
        rows: list[int],
        samplings: list[Sampling],
        output_lens: list[int],
        masks: dict[int, Mask],
    ) -> Tensor:
        biases: dict[int, float] = {}
        for row in rows:
            first, s = row * self.vocabulary, samplings[row]
            if s.logit_bias:
                biases.update((first + token, bias) for token, bias in s.logit_bias.items())
            if output_lens[row] < s.min_tokens and row not in masks:  # a mask minds it itself
                biases.update((first + token, -math.inf) for token in s.stop_token_ids)
        if not biases:
            return logits
        cell = self._upload(list(biases), np.int64)
        bias = self._upload(list(biases.values()), np.float32)
        new = logits.flatten().index_select(0, cell) + bias
        return logits.flatten().index_copy(0, cell, new).view_as(logits)

    def _masked(self, logits: Tensor, masks: dict[int, Mask]) -> Tensor:
        if not masks:
            return logits
        row = self._upload(list(masks), np.int64)
        packed = self._upload(np.stack(list(masks.values())), np.uint8)
        bits = packed[:, :, None] & self._upload(1 << np.arange(8), np.uint8)
        banned = bits.flatten(1)[:, : self.vocabulary] == 0
        return logits.index_copy(0, row, logits.index_select(0, row).masked_fill(banned, -math.inf))


def _masks_by_row(decodes: Decodes, firsts: list[FirstToken]) -> dict[int, Mask]:
    of_firsts = enumerate((first.mask for first in firsts), start=len(decodes.seats))
    return {row: mask for row, mask in (*enumerate(decodes.masks), *of_firsts) if mask is not None}


def _samples(tokens: Tensor) -> Iterator[Sample]:
    # Sample's own constructor is written in Python, and takes four times as long.
    fields = zip(tokens.tolist(), itertools.repeat(None), itertools.repeat(()))
    yield from map(tuple.__new__, itertools.repeat(Sample), fields)


def _samples_with_logprobs(packed: Tensor, samplings: Sequence[Sampling]) -> Iterator[Sample]:
    """A row has the chosen token and the top ones, and then the bits of their logprobs."""
    all_ids, bits = np.hsplit(packed.numpy(), 2)
    rows = zip(all_ids.tolist(), bits.view(np.float32).tolist(), samplings, strict=True)
    for ids, values, sampling in rows:
        if sampling.logprobs is None:
            yield Sample(ids[0])
        else:
            top = tuple(zip(ids[1:], values[1:], strict=True))
            yield Sample(ids[0], values[0], top[: sampling.logprobs])
