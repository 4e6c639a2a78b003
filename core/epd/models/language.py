"""Describes a language model as a list of layers. A family's module puts one together.

Nothing here imports torch: the gateway and the memory estimate read these too.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class CacheSpec:
    """What a mixer stores for each token: a key and a value for each of its heads."""

    kv_heads: int
    head_dim: int

    @property
    def values_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    def block_shape(self, block_size: int) -> tuple[int, ...]:
        return 2, self.kv_heads, block_size, self.head_dim


class MixerConfig(Protocol):
    """The half of a layer that reads other tokens."""

    @property
    def cache(self) -> CacheSpec: ...

    def parameters(self, hidden_size: int) -> int: ...


class FeedForwardConfig(Protocol):
    """The half of a layer that reads one token alone."""

    def parameters(self, hidden_size: int) -> int: ...


@dataclass(frozen=True, eq=False)
class RopeConfig:
    """Layers that share one of these share its tables."""

    scaling: Mapping[str, Any]  # transformers' `rope_parameters`
    dim: int
    frequency_axes: tuple[int, ...] = ()
    """For M-RoPE, whether each rotary frequency turns with time (0), rows (1) or columns (2)."""


@dataclass(frozen=True)
class AttentionConfig:
    """Causal attention over the whole context."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeConfig
    qk_norm: bool = False

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.kv_heads, self.head_dim)

    def parameters(self, hidden_size: int) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_dim * hidden_size


@dataclass(frozen=True)
class MlpConfig:
    """A dense, gated MLP."""

    intermediate_size: int
    activation: str

    def parameters(self, hidden_size: int) -> int:
        return 3 * self.intermediate_size * hidden_size


@dataclass(frozen=True)
class LayerConfig:
    mixer: MixerConfig
    ffn: FeedForwardConfig


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    max_positions: int
    tied_embeddings: bool
    position_axes: int = 1
    spare_positions: int = 0
    """How far positions may run ahead of the token count, where they count a video's seconds."""

    @property
    def caches(self) -> list[CacheSpec]:
        """In the order in which they lie in a KV block."""
        return [layer.mixer.cache for layer in self.layers]

    @property
    def kv_values_per_token(self) -> int:
        return sum(cache.values_per_token for cache in self.caches)

    @property
    def parameters(self) -> int:
        """With an output head apart from the embeddings, as it is in memory."""
        halves = (half for layer in self.layers for half in (layer.mixer, layer.ffn))
        in_layers = sum(half.parameters(self.hidden_size) for half in halves)
        return in_layers + 2 * self.vocab_size * self.hidden_size
