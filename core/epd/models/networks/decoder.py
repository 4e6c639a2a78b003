"""The language model: embeddings, a list of layers and an output head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from epd.models.language import AttentionConfig, DecoderConfig, MlpConfig
from epd.models.networks.attention import Attention
from epd.models.networks.layer import FeedForward, Layer, LayerContext, Mixer, MixerInputs
from epd.models.networks.loader import Loader
from epd.models.networks.mlp import Mlp
from epd_kernels.ops import PagedBatch

_MIXERS: dict[type, Callable[[Any, str, LayerContext], Mixer]] = {AttentionConfig: Attention}
_FEED_FORWARDS: dict[type, Callable[[Any, str, LayerContext], FeedForward]] = {MlpConfig: Mlp}

_HEADS = ("lm_head.weight", "language_model.lm_head.weight")


@dataclass(frozen=True)
class DecoderInputs:
    tokens: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens, axes]
    slots: Tensor  # int32 [tokens]
    batch: PagedBatch
    media: Sequence[tuple[int, Tensor]] = ()
    """(first row, [rows, width]). The first `hidden_size` columns take the place of the tokens'
    rows, and each further `hidden_size` is added to the output of one more layer."""
    samples: bool = True
    """If not, the step ends once the last layer's cache is written, and its states mean nothing."""


class Decoder:
    def __init__(
        self, config: DecoderConfig, load: Loader, prefix: str, max_model_len: int, samples: bool
    ) -> None:
        """A worker that never `samples` leaves the output head unread."""
        self.config = config
        self._dtype = load.kernels.dtype
        shape = config.vocab_size, config.hidden_size
        table = f"{prefix}.embed_tokens.weight"
        head = next((name for name in _HEADS if name in load.weights), _HEADS[0])
        if config.tied_embeddings:  # either one may be stored; if both are, each is itself
            head = head if head in load.weights else table
            table = table if table in load.weights else head
        self._table = load.narrow_table(table, *shape)

        context = LayerContext(config, load, max_model_len)
        self._layers = []
        for index, layer in enumerate(config.layers):
            name = f"{prefix}.layers.{index}"
            mixer = _MIXERS[type(layer.mixer)](layer.mixer, name, context)
            ffn = _FEED_FORWARDS[type(layer.ffn)](layer.ffn, name, context)
            self._layers.append(Layer(mixer, ffn))
        self._ropes = context.ropes
        if samples:
            self._norm = load.rms_norm(f"{prefix}.norm", config.hidden_size, config.norm_eps)
            self._head = load.output_head(head, *shape)

    def forward(self, step: DecoderInputs, caches: Sequence[Tensor]) -> Tensor:
        """Write the step's tokens to each layer's cache. Returns their [tokens, hidden] states."""
        x = self._table.index_select(0, step.tokens).to(self._dtype)
        hidden = self.config.hidden_size
        media = [(row, rows.to(x.dtype).split(hidden, 1)) for row, rows in step.media]
        for row, features in media:
            x[row : row + len(features[0])] = features[0]
        rotations = {config: rope(step.positions) for config, rope in self._ropes.items()}
        inputs = MixerInputs(step.slots, step.batch, rotations)

        for depth, (layer, cache) in enumerate(zip(self._layers, caches, strict=True), start=1):
            if depth == len(caches) and not step.samples:
                layer.mixer.write_cache(x, inputs, cache)
                break
            x = layer.ffn(layer.mixer(x, inputs, cache))
            for row, features in media:
                if depth < len(features):
                    x[row : row + len(features[depth])] += features[depth]
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))
