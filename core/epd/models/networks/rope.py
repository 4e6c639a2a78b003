"""Rotary position tables.

Values are rounded to float32 where transformers rounds. The functions run in float64, where two
machines' maths libraries differ by too little to show after rounding.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from epd.models.layers import RopeConfig

Floats = NDArray[np.float32]


class Rope:
    """Cosines and sines by position, computed once so that they cannot depend on a batch."""

    def __init__(self, config: RopeConfig, positions: int, device: torch.device) -> None:
        scaling = config.scaling
        gain = np.float32(_yarn_gain(scaling) if scaling["rope_type"] == "yarn" else 1)
        rates = frequencies(scaling, config.dim)
        self._still_pairs = config.dim // 2 - len(rates)
        tables = rotations(rates, positions)
        self._cos, self._sin = (torch.from_numpy(table * gain).to(device) for table in tables)
        axes = config.frequency_axes
        self._axes = torch.tensor(axes, device=device) if axes else None

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, axes] -> two of [tokens, dim / 2]"""
        cos, sin = self._look_up(positions)
        if still := self._still_pairs:
            return F.pad(cos, (0, still), value=1.0), F.pad(sin, (0, still))
        return cos, sin

    def _look_up(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self._axes is None:
            rows = positions[:, 0]
            return self._cos.index_select(0, rows), self._sin.index_select(0, rows)
        rows = positions.index_select(1, self._axes).long()  # [tokens, dim / 2]
        return self._cos.gather(0, rows), self._sin.gather(0, rows)


def rotations(rates: Floats, positions: int) -> tuple[Floats, Floats]:
    """Cosines and sines, [positions, rates]."""
    angles = (np.arange(positions, dtype=np.float32)[:, None] * rates).astype(np.float64)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def frequencies(rope: Mapping[str, Any], dim: int) -> Floats:
    """Radians per position, for each pair that turns. Scaling slows it by up to `factor`."""
    exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
    periods = float(rope["rope_theta"]) ** exponents.astype(np.float64)
    rates: Floats = np.reciprocal(periods.astype(np.float32))
    match rope["rope_type"]:
        case "proportional":
            turning = int(rope.get("partial_rotary_factor", 1) * dim // 2)
            return rates[:turning] / np.float32(rope.get("factor", 1))
        case "linear":
            slowed = np.ones_like(rates)
        case "llama3":
            turns = rope["original_max_position_embeddings"] * rates / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            slowed = 1 - np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        case "yarn":
            slowed = _yarn_ramp(rope, dim)
        case _:
            return rates
    scaled = slowed * rates / np.float32(rope["factor"]) + (1 - slowed) * rates
    return np.asarray(scaled, dtype=np.float32)


def _yarn_ramp(rope: Mapping[str, Any], dim: int) -> Floats:
    def index_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (times * 2 * math.pi)
        return dim * math.log(period) / (2 * math.log(rope["rope_theta"]))

    low = index_that_turns(rope.get("beta_fast") or 32)
    high = index_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    return np.clip((np.arange(dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)


def _yarn_gain(rope: Mapping[str, Any]) -> float:
    def gain(strength: float) -> float:
        return 0.1 * strength * math.log(max(rope["factor"], 1)) + 1

    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)
