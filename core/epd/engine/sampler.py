"""Turns logits into tokens on the device.

Each logit changes by one IEEE operation at a time, which is exact in any batch.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epd.device.base import Device
from epd.engine.penalties import Penalties
from epd.engine.step import Chunk, NextToken, Sample
from epd.keys import noise_key
from epd.plan import Sampling
from epd_kernels.ops import SamplingBatch

_LEAST_TEMPERATURE = 1e-5
"""Below this, dividing by the temperature may overflow, and the choice is greedy anyway."""


class Sampler:
    def __init__(self, max_num_seqs: int, vocabulary: int, device: Device) -> None:
        self.penalties = Penalties(max_num_seqs, vocabulary, device)
        self._vocabulary = vocabulary
        self._kernels = device.kernels
        self._upload = device.upload_array
        self._uploaded: tuple[list[Sampling], SamplingBatch] | None = None

    def __call__(self, logits: Tensor, chunks: list[Chunk]) -> list[Sample]:
        """Each chunk's next token from its row of `logits`, for one wait for the device."""
        requests = [chunk.next_token for chunk in chunks if chunk.next_token]
        adjusted = self.penalties.apply(self._biased(logits, requests), chunks, requests)
        tokens = self._kernels.sample(self._masked(adjusted, requests), self._batch(requests))
        wanted = [request.sampling.logprobs for request in requests]
        if all(count is None for count in wanted):
            return [Sample(token) for token in tokens.tolist()]
        return self._with_logprobs(logits, tokens, wanted)

    def _with_logprobs(
        self, logits: Tensor, tokens: Tensor, wanted: list[int | None]
    ) -> list[Sample]:
        top = min(max(count or 0 for count in wanted), self._vocabulary)
        logprobs = self._kernels.logprobs(logits, tokens, top)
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

    def _batch(self, requests: list[NextToken]) -> SamplingBatch:
        """Most steps have the last one's settings, and only the noise is new."""
        settings = [request.sampling for request in requests]
        if self._uploaded is None or self._uploaded[0] != settings:
            self._uploaded = settings, self._without_noise(settings)
        if not any(s.temperature for s in settings):
            return self._uploaded[1]
        noise = [noise_key(r.sampling.seed, r.sampling.choice, r.position) for r in requests]
        return replace(self._uploaded[1], noise_keys=self._upload(noise, np.int64))

    def _without_noise(self, settings: list[Sampling]) -> SamplingBatch:
        temperature = [s.temperature * (s.temperature >= _LEAST_TEMPERATURE) for s in settings]
        return SamplingBatch(
            temperature=self._upload(temperature, np.float32),
            top_k=self._upload([min(s.top_k, self._vocabulary) for s in settings], np.int32),
            top_p=self._upload([s.top_p for s in settings], np.float32),
            min_p=self._upload([s.min_p for s in settings], np.float32),
            noise_keys=self._upload([0] * len(settings), np.int64),
        )

    def _biased(self, logits: Tensor, requests: list[NextToken]) -> Tensor:
        biases: dict[int, float] = {}
        for row, request in enumerate(requests):
            first, s = row * self._vocabulary, request.sampling
            if s.logit_bias:
                biases.update((first + token, bias) for token, bias in s.logit_bias.items())
            if request.position < s.min_tokens and request.mask is None:  # a mask minds it itself
                biases.update((first + token, -math.inf) for token in s.stop_token_ids)
        if not biases:
            return logits
        cell = self._upload(list(biases), np.int64)
        bias = self._upload(list(biases.values()), np.float32)
        new = logits.flatten().index_select(0, cell) + bias
        return logits.flatten().index_copy(0, cell, new).view_as(logits)

    def _masked(self, logits: Tensor, requests: list[NextToken]) -> Tensor:
        masks = {row: r.mask for row, r in enumerate(requests) if r.mask is not None}
        if not masks:
            return logits
        row = self._upload(list(masks), np.int64)
        packed = self._upload(np.stack(list(masks.values())), np.uint8)
        bits = packed[:, :, None] & self._upload(1 << np.arange(8), np.uint8)
        banned = bits.flatten(1)[:, : self._vocabulary] == 0
        return logits.index_copy(0, row, logits.index_select(0, row).masked_fill(banned, -math.inf))
