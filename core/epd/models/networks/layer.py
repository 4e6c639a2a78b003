"""What the two halves of a decoder's layer are given, and what they must do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from epd.models.language import DecoderConfig, RopeConfig
from epd.models.networks.loader import Loader
from epd.models.networks.rope import Rope
from epd_kernels.ops import PagedBatch


@dataclass(frozen=True)
class LayerContext:
    """What a decoder's layers share while they load."""

    config: DecoderConfig
    load: Loader
    max_model_len: int
    ropes: dict[RopeConfig, Rope] = field(default_factory=dict)

    def use_rope(self, rope: RopeConfig) -> None:
        """Have every step's `rotations` include it."""
        if rope not in self.ropes:
            positions = self.max_model_len + self.config.spare_positions
            self.ropes[rope] = Rope(rope, positions, self.load.kernels.device)


@dataclass(frozen=True)
class MixerInputs:
    """Where a step's tokens are, in their sequences and in the cache. All layers get the same."""

    slots: Tensor  # int32 [tokens]
    batch: PagedBatch
    rotations: Mapping[RopeConfig, tuple[Tensor, Tensor]]  # cosines and sines, [tokens, dim / 2]


class Mixer(Protocol):
    """`cache` is this layer's part of every block, in the shape that its config declares."""

    def __call__(self, x: Tensor, inputs: MixerInputs, cache: Tensor) -> Tensor:
        """Write the step's tokens to `cache`, and return `x` [tokens, hidden] plus the mix."""

    def write_cache(self, x: Tensor, inputs: MixerInputs, cache: Tensor) -> object:
        """Only the first half of that."""


class FeedForward(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """`x` [tokens, hidden], plus a function of each row alone."""


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    ffn: FeedForward
