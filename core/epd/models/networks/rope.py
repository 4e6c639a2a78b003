"""Rotary position tables."""

import numpy as np
import torch
from torch import Tensor

from epd.models.family import DecoderConfig


class Rope:
    """Cosines and sines by position, computed once so that they cannot depend on a batch."""

    def __init__(self, config: DecoderConfig, max_len: int, device: torch.device) -> None:
        # Rounded to float32 where transformers rounds. The functions run in float64, where two
        # machines' maths libraries differ by too little to show after rounding.
        exponents = np.arange(0, config.head_dim, 2, dtype=np.float32) / config.head_dim
        periods = float(config.rope["rope_theta"]) ** exponents.astype(np.float64)
        frequencies = 1 / periods.astype(np.float32)
        angles = (np.arange(max_len, dtype=np.float32)[:, None] * frequencies).astype(np.float64)
        self._cos = torch.from_numpy(np.cos(angles)).to(device, torch.float32)
        self._sin = torch.from_numpy(np.sin(angles)).to(device, torch.float32)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, axes] -> two of [tokens, dim / 2]"""
        rows = positions[:, 0]
        return self._cos.index_select(0, rows), self._sin.index_select(0, rows)
