"""Turns logits into tokens on the device. All its state follows from a sequence's tokens.

Each logit changes by one IEEE operation at a time, which is exact in any batch.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from epd.engine.device import Device
from epd.engine.sequence import Sample, Sequence
from epd.keys import noise_key
from epd.plan import Sampling
from epd_kernels.ops import SamplingBatch

_LEAST_TEMPERATURE = 1e-5
"""Below this, dividing by the temperature may overflow, and the choice is greedy anyway."""


class Sampler:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._uploaded: tuple[list[Sampling], SamplingBatch] | None = None

    def __call__(self, logits: Tensor, sequences: list[Sequence]) -> list[Sample]:
        """One sample per row, at the cost of one wait for the device."""
        kernels = self._device.kernels
        rows = [(s, s.sampling) for s in sequences if s.sampling is not None]
        vocabulary = logits.shape[1]
        adjusted = self._masked(self._penalised(self._biased(logits, rows), rows), rows)
        tokens = kernels.sample(adjusted, self._batch(rows, vocabulary))
        wanted = [sampling.logprobs for _, sampling in rows]
        if all(count is None for count in wanted):
            return [Sample(token) for token in tokens.tolist()]

        top = min(max(count or 0 for count in wanted), vocabulary)
        logprobs = kernels.logprobs(logits, tokens, top)
        floats = torch.cat([logprobs.chosen[:, None], logprobs.top], dim=1).view(torch.int32)
        packed = torch.cat([tokens[:, None], logprobs.top_ids, floats], dim=1).cpu().numpy()
        all_ids = packed[:, : top + 1].tolist()
        all_values = packed[:, top + 1 :].view(np.float32).tolist()
        return [
            Sample(ids[0])
            if count is None
            else Sample(ids[0], values[0], tuple(zip(ids[1:], values[1:], strict=True))[:count])
            for ids, values, count in zip(all_ids, all_values, wanted, strict=True)
        ]

    def _upload(self, values: ArrayLike, dtype: type[np.generic]) -> Tensor:
        return self._device.upload(torch.from_numpy(np.asarray(values, dtype=dtype)))

    def _batch(self, rows: list[tuple[Sequence, Sampling]], vocabulary: int) -> SamplingBatch:
        """Most steps have the last one's settings, and only the noise is new."""
        settings = [sampling for _, sampling in rows]
        if self._uploaded is None or self._uploaded[0] != settings:
            self._uploaded = settings, self._without_noise(settings, vocabulary)
        if not any(s.temperature for s in settings):
            return self._uploaded[1]
        noise = [noise_key(s.seed, s.choice, sequence.output_len) for sequence, s in rows]
        return replace(self._uploaded[1], noise_keys=self._upload(noise, np.int64))

    def _without_noise(self, settings: list[Sampling], vocabulary: int) -> SamplingBatch:
        temperature = [s.temperature * (s.temperature >= _LEAST_TEMPERATURE) for s in settings]
        return SamplingBatch(
            temperature=self._upload(temperature, np.float32),
            top_k=self._upload([min(s.top_k, vocabulary) for s in settings], np.int32),
            top_p=self._upload([s.top_p for s in settings], np.float32),
            min_p=self._upload([s.min_p for s in settings], np.float32),
            noise_keys=self._upload([0] * len(settings), np.int64),
        )

    def _biased(self, logits: Tensor, rows: list[tuple[Sequence, Sampling]]) -> Tensor:
        biases: dict[int, float] = {}
        for row, (sequence, s) in enumerate(rows):
            first = row * logits.shape[1]
            biases.update((first + token, bias) for token, bias in s.logit_bias.items())
            if sequence.output_len < s.min_tokens and sequence.constraint is None:
                biases.update((first + token, -math.inf) for token in s.stop_token_ids)
        if not biases:
            return logits
        cell = self._upload(list(biases), np.int64)
        bias = self._upload(list(biases.values()), np.float32)
        new = logits.flatten().index_select(0, cell) + bias
        return logits.flatten().index_copy(0, cell, new).view_as(logits)

    def _masked(self, logits: Tensor, rows: list[tuple[Sequence, Sampling]]) -> Tensor:
        """On a GPU, the masks are computed while the forward pass still runs."""
        masks = {
            row: sequence.constraint.allowed(sequence.tokens, sequence.prompt_len)
            for row, (sequence, _) in enumerate(rows)
            if sequence.constraint
        }
        if not masks:
            return logits
        row = self._upload(list(masks), np.int64)
        packed = self._upload(np.stack(list(masks.values())), np.uint8)
        bits = packed[:, :, None] & self._upload(1 << np.arange(8), np.uint8)
        banned = bits.flatten(1)[:, : logits.shape[1]] == 0
        return logits.index_copy(0, row, logits.index_select(0, row).masked_fill(banned, -math.inf))

    def _penalised(self, logits: Tensor, rows: list[tuple[Sequence, Sampling]]) -> Tensor:
        cells, scales, offsets = [], [], []
        for row, (sequence, s) in enumerate(rows):
            if (s.presence_penalty, s.frequency_penalty, s.repetition_penalty) == (0, 0, 1):
                continue
            seen, index = np.unique(sequence.tokens, return_inverse=True)
            counts = np.bincount(index[sequence.prompt_len :], minlength=len(seen))
            cells.append(row * logits.shape[1] + seen)
            scales.append(np.full(len(seen), s.repetition_penalty))
            offsets.append(counts * s.frequency_penalty + (counts > 0) * s.presence_penalty)
        if not cells:
            return logits
        cell = self._upload(np.concatenate(cells), np.int64)
        scale = self._upload(np.concatenate(scales), np.float32)
        offset = self._upload(np.concatenate(offsets), np.float32)
        old = logits.flatten().index_select(0, cell)
        new = torch.where(old > 0, old / scale, old * scale) - offset
        return logits.flatten().index_copy(0, cell, new).view_as(logits)
