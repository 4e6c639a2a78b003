"""Describes the halves of a decoder's layer: a mixer, and then a feed-forward.

`parameters` counts the matrices' elements. networks/decoder.py names the code for each kind.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

from epd.models.shards import Heads, Shard, Split

Shape = tuple[int, ...]


class Cut(NamedTuple):
    """How an array that a mixer stores is divided among ranks."""

    dim: int
    split: Split


@dataclass(frozen=True)
class CacheSpec:
    """What a mixer stores for each token: a key and a value for each of its heads."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # if it reads only the last so many tokens, it needs no others

    @property
    def values_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim

    def block_shape(self, block_size: int) -> Shape:
        return 2, self.kv_heads, block_size, self.head_dim


class MixerConfig(Protocol):
    """The half of a layer that reads other tokens."""

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """What it stores for each token."""

    @property
    def states(self) -> tuple[Shape, ...]:
        """The float32 arrays that it carries from one token to the next."""

    @property
    def heads(self) -> int:
        """Every rank needs one."""

    def parameters(self, hidden_size: int) -> int: ...

    def of_rank(self, shard: Shard) -> Self:
        """With only the heads that this rank holds."""

    def cuts(self, shard: Shard) -> tuple[Cut, ...]:
        """Of a block of each of its `caches`, or else of each of its `states`."""


class FeedForwardConfig(Protocol):
    """The half of a layer that reads one token alone."""

    def parameters(self, hidden_size: int) -> int: ...

    def activations(self, hidden_size: int) -> int:
        """The values that it makes for a token on the way to its result."""


@dataclass(frozen=True, eq=False)
class RopeConfig:
    """Layers that share one of these share its tables."""

    scaling: Mapping[str, Any]  # transformers' `rope_parameters`
    dim: int  # how much of a head, from its start, is paired for rotation
    frequency_axes: tuple[int, ...] = ()
    """For M-RoPE, whether each rotary frequency turns with time (0), rows (1) or columns (2)."""


@dataclass(frozen=True)
class _Heads:
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (CacheSpec(self.kv_heads, self.head_dim),)

    @property
    def states(self) -> tuple[Shape, ...]:
        return ()

    @property
    def projected_heads(self) -> int:
        return self.heads + 2 * self.kv_heads

    def parameters(self, hidden_size: int) -> int:
        return (self.projected_heads + self.heads) * self.head_dim * hidden_size

    def dealt(self, shard: Shard) -> Heads:
        return shard.heads(self.heads, self.kv_heads)

    def of_rank(self, shard: Shard) -> Self:
        heads, kv_heads = self.dealt(shard)
        return replace(self, heads=heads.own, kv_heads=kv_heads.own)

    def cuts(self, shard: Shard) -> tuple[Cut, ...]:
        return (Cut(1, self.dealt(shard).keys),) * len(self.caches)


@dataclass(frozen=True)
class AttentionConfig(_Heads):
    """Causal attention over the whole context."""

    rope: RopeConfig
    qk_norm: bool = False
    gated: bool = False  # each query comes with a gate, whose sigmoid scales its head's output

    @property
    def projected_heads(self) -> int:
        return super().projected_heads + self.gated * self.heads


@dataclass(frozen=True)
class GemmaAttentionConfig(_Heads):
    """Attention on normed queries, keys and values, whose output is normed too."""

    rope: RopeConfig
    window: int | None = None  # the tokens that a query sees, itself included
    two_way_spans: bool = False  # a span's tokens also see those after them in it
    keys_as_values: bool = False  # one projection makes both
    kv_layer: int | None = None  # an earlier layer, whose keys and values it reads for its own

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        own = CacheSpec(self.kv_heads, self.head_dim, self.window)
        return (own,) if self.kv_layer is None else ()

    @property
    def projected_heads(self) -> int:
        return self.heads + len(self.caches) * (2 - self.keys_as_values) * self.kv_heads


@dataclass(frozen=True)
class OptNorm:
    before: bool  # or else it comes after the residual is added
    learned: bool


@dataclass(frozen=True)
class OptAttentionConfig(_Heads):
    """Causal attention without rotation."""

    norm: OptNorm


@dataclass(frozen=True)
class DeltaConfig:
    """A short convolution and the gated delta rule, whose state does not grow with the context."""

    key_heads: int
    key_dim: int
    heads: int
    head_dim: int
    taps: int

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.head_dim

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return ()

    @property
    def states(self) -> tuple[Shape, ...]:
        return (self.taps - 1, self.channels), (self.heads, self.key_dim, self.head_dim)

    def parameters(self, hidden_size: int) -> int:
        gates_and_output = 2 * self.heads * (self.head_dim + 1)
        return (self.channels + gates_and_output) * hidden_size + self.channels * self.taps

    def dealt(self, shard: Shard) -> Heads:
        return shard.heads(self.heads, self.key_heads)

    def dealt_channels(self, shard: Shard) -> Split:
        heads, key_heads = self.dealt(shard)
        keys = key_heads.times(self.key_dim)
        return keys.then(keys).then(heads.times(self.head_dim))

    def of_rank(self, shard: Shard) -> Self:
        heads, key_heads = self.dealt(shard)
        return replace(self, heads=heads.own, key_heads=key_heads.own)

    def cuts(self, shard: Shard) -> tuple[Cut, ...]:
        return Cut(1, self.dealt_channels(shard)), Cut(0, self.dealt(shard).queries)


@dataclass(frozen=True)
class MlpConfig:
    """A dense, gated MLP."""

    intermediate_size: int
    activation: str

    def parameters(self, hidden_size: int) -> int:
        return 3 * self.intermediate_size * hidden_size

    def activations(self, hidden_size: int) -> int:
        return self.intermediate_size


@dataclass(frozen=True)
class ExpertsConfig:
    """Many gated MLPs, of which a router picks a few for each token."""

    experts: int
    chosen: int
    expert: MlpConfig
    renormalise: bool = True  # the chosen experts' weights add up to 1
    shared: MlpConfig | None = None  # every token goes through it, behind a gate of its own

    def parameters(self, hidden_size: int) -> int:
        shared = self.shared.parameters(hidden_size) + hidden_size if self.shared else 0
        return self.experts * (self.expert.parameters(hidden_size) + hidden_size) + shared

    def activations(self, hidden_size: int) -> int:
        mlps = [self.expert] * self.chosen + ([self.shared] if self.shared else [])
        return sum(mlp.activations(hidden_size) + hidden_size for mlp in mlps)


@dataclass(frozen=True)
class GemmaFeedForwardConfig:
    """An MLP with experts beside it, and then a gate on the layer's own embedding of the token."""

    mlp: MlpConfig
    experts: ExpertsConfig | None = None
    layer_embedding_size: int = 0

    def parameters(self, hidden_size: int) -> int:
        experts = self.experts.parameters(hidden_size) if self.experts else 0
        gate = 2 * self.layer_embedding_size * hidden_size
        return self.mlp.parameters(hidden_size) + experts + gate

    def activations(self, hidden_size: int) -> int:
        experts = self.experts.activations(hidden_size) if self.experts else 0
        return self.mlp.activations(hidden_size) + experts + self.layer_embedding_size


@dataclass(frozen=True)
class OptMlpConfig:
    """An MLP without a gate."""

    intermediate_size: int
    activation: str
    norm: OptNorm

    def parameters(self, hidden_size: int) -> int:
        return 2 * self.intermediate_size * hidden_size

    def activations(self, hidden_size: int) -> int:
        return self.intermediate_size
