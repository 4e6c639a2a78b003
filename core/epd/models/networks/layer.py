"""What the parts of a decoder are given, and what the two halves of a layer must do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from epd.models.language import DecoderConfig
from epd.models.layers import RopeConfig
from epd.models.networks.loader import Loader
from epd.models.networks.rope import Rope
from epd_kernels.ops import Norm, PagedBatch, Plans, StateBatch


@dataclass(frozen=True)
class LayerContext:
    """What a decoder's parts share while they load."""

    config: DecoderConfig
    load: Loader
    prefix: str
    max_model_len: int
    ropes: dict[RopeConfig, Rope] = field(default_factory=dict)

    def name(self, layer: int) -> str:
        return f"{self.prefix}.layers.{layer}"

    def norm(self, name: str, width: int | None = None) -> Norm:
        """The model's usual RMS norm, by default over the hidden size."""
        c = self.config
        return self.load.rms_norm(name, width or c.hidden_size, c.norm_eps, offset=c.norm_offset)

    def first_cache(self, layer: int) -> int:
        """Where that layer's part of `DecoderInputs.caches` starts."""
        return sum(len(earlier.mixer.caches) for earlier in self.config.layers[:layer])

    def first_state(self, layer: int) -> int:
        """The same in `DecoderInputs.states`."""
        return sum(len(earlier.mixer.states) for earlier in self.config.layers[:layer])

    def use_rope(self, rope: RopeConfig) -> None:
        """Have every step's `rotations` include it."""
        if rope not in self.ropes:
            positions = self.max_model_len + self.config.spare_positions
            self.ropes[rope] = Rope(rope, positions, self.load.kernels.device)


class LayerCache(NamedTuple):
    """One layer's part of a pool, and where a step's tokens are in it."""

    pool: Tensor  # [blocks, 2, kv_heads, block_size, dim]
    slots: Tensor  # int32 [tokens]
    batch: PagedBatch


class Media(NamedTuple):
    """The first `hidden_size` columns take the place of the tokens' rows, and each further
    `hidden_size` is added to the output of one more layer."""

    present: Tensor  # bool [tokens, 1]
    rows: Tensor  # [tokens, width], and anything where not present


@dataclass(frozen=True)
class DecoderInputs:
    """A step's tokens, and where they are in their sequences and in the pools."""

    tokens: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens, axes]
    caches: Sequence[LayerCache]  # for each of the config's `caches`
    state_batch: StateBatch
    states: Sequence[Tensor]  # [slots, ...], for each of the config's `states`
    media: Media | None = None
    span_ends: Tensor | None = None
    """int32 [tokens]: the index of the last token of each one's two-way span, or else its own."""
    samples: bool = True
    """If not, the step ends once the pools are written, and its result means nothing."""


@dataclass(frozen=True)
class LayerInputs:
    """All layers get the same, and it lasts for one forward pass."""

    step: DecoderInputs
    rotations: Mapping[RopeConfig, tuple[Tensor, Tensor]]  # cosines and sines, [tokens, dim / 2]
    embeddings: Tensor | None  # [tokens, layers, size], if each layer has its own
    plans: Plans = field(default_factory=dict)


class Mixer(Protocol):
    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        """Store what later tokens need of these, and return `x` [tokens, hidden] plus the mix."""

    def store(self, x: Tensor, inputs: LayerInputs) -> object:
        """Only the first half of that."""


class FeedForward(Protocol):
    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        """`x` [tokens, hidden], plus a function of each token alone."""


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    ffn: FeedForward


def by_head(norm: Norm, x: Tensor) -> Tensor:
    """Normalise each head of `x` [tokens, heads, dim]."""
    return norm(x.flatten(0, 1)).view(x.shape)
