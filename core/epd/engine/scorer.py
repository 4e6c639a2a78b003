"""Scores a step's prompt tokens on the device, from the last layer's rows.

The head and the log-softmax are those that a sampled token's logprob comes from, and neither
depends on a row's neighbours. So a token has the same logprob whether it is made or scored.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from epd.device.base import Device
from epd.engine.step import Output, Scored, Step
from epd.scoring import Scores, rows_at_a_time


class Scorer:
    def __init__(self, vocabulary: int, device: Device) -> None:
        self._rows = rows_at_a_time(vocabulary)
        self._kernels = device.kernels
        self._upload = device.upload_array
        self._token_ids = torch.arange(vocabulary, dtype=torch.int32, device=device.torch)

    def __call__(
        self, step: Step, logits: Callable[[Tensor], Tensor], outputs: Iterable[Output]
    ) -> Iterator[Output]:
        """`outputs` with the scored chunks' filled in, to be read once the device has caught up.

        `logits` gives those of the step's rows at some indexes.
        """
        tables: dict[int, tuple[Scored, Tensor]] = {}
        row = len(step.decodes.seats)
        for item, chunk in enumerate(step.chunks, start=row):
            if scored := chunk.scored:
                rows = self._upload(scored.indexes - 1 - chunk.start + row, np.int64)
                tokens = self._upload(scored.tokens, np.int32)
                pieces = zip(rows.split(self._rows), tokens.split(self._rows), strict=True)
                parts = [self._table(logits(r), t, scored.top) for r, t in pieces]
                tables[item] = scored, torch.cat(parts).to("cpu", non_blocking=True)
            row += len(chunk.tokens)
        return (_scores(*tables[i]) if i in tables else other for i, other in enumerate(outputs))

    def _table(self, logits: Tensor, tokens: Tensor, top: int) -> Tensor:
        """A row has the token's rank and the top tokens, and then the bits of their logprobs."""
        logprobs = self._kernels.logprobs(logits, tokens, top)
        own = logits.gather(1, tokens[:, None].long())
        # A tie goes to the lower id, as it does among the top tokens.
        not_behind = torch.where(self._token_ids <= tokens[:, None], logits >= own, logits > own)
        ranks = not_behind.sum(1, keepdim=True, dtype=torch.int32)
        floats = torch.cat([logprobs.chosen[:, None], logprobs.top], dim=1).view(torch.int32)
        return torch.cat([ranks, logprobs.top_ids, floats], dim=1)


def _scores(scored: Scored, table: Tensor) -> Scores:
    integers, bits = np.hsplit(table.numpy().copy(), 2)  # out of pinned memory, which is scarce
    floats = bits.view(np.float32)
    return Scores(scored.indexes, floats[:, 0], integers[:, 0], integers[:, 1:], floats[:, 1:])
