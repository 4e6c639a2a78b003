"""Describes a language model as a list of layers between two ends. A family puts one together.

Nothing here imports torch: the gateway and the memory estimate read these too.
"""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

from epd.errors import StartupError
from epd.models.layers import CacheSpec, FeedForwardConfig, MixerConfig, Shape
from epd.models.shards import Shard

OUTPUT_HEAD = "lm_head"


@dataclass(frozen=True)
class LayerConfig:
    mixer: MixerConfig
    ffn: FeedForwardConfig


@dataclass(frozen=True)
class EndsConfig:
    """How tokens become rows, and rows logits: here by a table, and by a norm and a head."""

    modules: ClassVar[tuple[str, ...]] = ("norm", "embed_tokens")
    """Its modules in a checkpoint, but for the head. The first always has a `weight`."""

    def table_parameters(self, decoder: "DecoderConfig") -> int:
        return decoder.vocab_size * decoder.hidden_size

    def linear_parameters(self, decoder: "DecoderConfig") -> int:
        """A head counts even if it is tied, since it is laid out anew in memory."""
        return decoder.vocab_size * decoder.hidden_size


@dataclass(frozen=True)
class GemmaEndsConfig(EndsConfig):
    """Scaled embeddings, with a small one more for each layer, and logits under a soft cap."""

    modules = (
        *EndsConfig.modules,
        *("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"),
    )
    layer_embedding_size: int
    logit_cap: float | None
    media_tokens: tuple[int, ...]  # which are looked up as the pad token
    pad_token: int

    def table_parameters(self, decoder: "DecoderConfig") -> int:
        return super().table_parameters(decoder) + decoder.vocab_size * self._width(decoder)

    def linear_parameters(self, decoder: "DecoderConfig") -> int:
        return super().linear_parameters(decoder) + decoder.hidden_size * self._width(decoder)

    def _width(self, decoder: "DecoderConfig") -> int:
        return len(decoder.layers) * self.layer_embedding_size


@dataclass(frozen=True)
class OptEndsConfig(EndsConfig):
    """Learned positions, and embeddings that are projected if their size is not the layers'."""

    modules = ("embed_positions", "embed_tokens", "project_in", "project_out", "final_layer_norm")
    first_position_row: ClassVar[int] = 2
    embedding_size: int
    final_norm: bool
    learned_norm: bool

    def table_parameters(self, decoder: "DecoderConfig") -> int:
        positions = (decoder.max_positions + self.first_position_row) * decoder.hidden_size
        return decoder.vocab_size * self.embedding_size + positions

    def linear_parameters(self, decoder: "DecoderConfig") -> int:
        projected = 2 * decoder.hidden_size if self.embedding_size != decoder.hidden_size else 0
        return (decoder.vocab_size + projected) * self.embedding_size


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
    norm_offset: float = 0.0
    """Added to the stored weights of the norms around mixers and feed-forwards, and of q and k."""
    longest_two_way_span: int = 0
    """If not 0, a span's tokens see each other, so a step never ends inside one."""
    ends: EndsConfig = field(default_factory=EndsConfig)

    @property
    def caches(self) -> list[CacheSpec]:
        return [cache for layer in self.layers for cache in layer.mixer.caches]

    @property
    def whole_caches(self) -> list[CacheSpec]:
        """Those that keep every token, in the order in which they lie in a KV block."""
        return [cache for cache in self.caches if not cache.window]

    @property
    def window_caches(self) -> list[CacheSpec]:
        """The others, which have blocks of their own."""
        return [cache for cache in self.caches if cache.window]

    @property
    def window(self) -> int:
        return max((cache.window or 0 for cache in self.caches), default=0)

    @property
    def states(self) -> list[Shape]:
        """In the order in which they lie in a snapshot."""
        return [shape for layer in self.layers for shape in layer.mixer.states]

    @property
    def kv_values_per_token(self) -> int:
        return sum(cache.values_per_token for cache in self.whole_caches)

    @property
    def window_values_per_token(self) -> int:
        return sum(cache.values_per_token for cache in self.window_caches)

    @property
    def state_values(self) -> int:
        return sum(map(math.prod, self.states))

    @property
    def table_parameters(self) -> int:
        """Those that are looked up by row, and never quantised."""
        return self.ends.table_parameters(self)

    @property
    def parameters(self) -> int:
        halves = (half for layer in self.layers for half in (layer.mixer, layer.ffn))
        in_layers = sum(half.parameters(self.hidden_size) for half in halves)
        return in_layers + self.table_parameters + self.ends.linear_parameters(self)

    def of_rank(self, shard: Shard) -> "DecoderConfig":
        """With only the heads that this rank holds, and so with what it stores."""
        layers = (replace(layer, mixer=layer.mixer.of_rank(shard)) for layer in self.layers)
        return replace(self, layers=tuple(layers))

    def check_ranks(self, size: int) -> None:
        if size > (heads := min(layer.mixer.heads for layer in self.layers)):
            raise StartupError(
                f"a tensor-parallel size of {size} cannot work: each rank needs a head, and a "
                f"layer of this model has {heads}. Use a size from 1 to {heads}"
            )
