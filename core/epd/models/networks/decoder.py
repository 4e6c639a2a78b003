"""The language model: a list of layers between two ends."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from epd.models import language, layers
from epd.models.networks.attention import Attention
from epd.models.networks.delta import Delta
from epd.models.networks.ends import Ends
from epd.models.networks.experts import Experts
from epd.models.networks.gemma4_decoder import GemmaAttention, GemmaEnds, GemmaFeedForward
from epd.models.networks.layer import (
    DecoderInputs,
    FeedForward,
    Layer,
    LayerContext,
    LayerInputs,
    Mixer,
)
from epd.models.networks.loader import Loader
from epd.models.networks.mlp import Mlp
from epd.models.networks.opt import OptAttention, OptEnds, OptMlp

_MIXERS: dict[type, Callable[[Any, int, LayerContext], Mixer]] = {
    layers.AttentionConfig: Attention,
    layers.DeltaConfig: Delta,
    layers.GemmaAttentionConfig: GemmaAttention,
    layers.OptAttentionConfig: OptAttention,
}
_FEED_FORWARDS: dict[type, Callable[[Any, int, LayerContext], FeedForward]] = {
    layers.MlpConfig: Mlp,
    layers.ExpertsConfig: Experts,
    layers.GemmaFeedForwardConfig: GemmaFeedForward,
    layers.OptMlpConfig: OptMlp,
}
_ENDS: dict[type, Callable[[Any, LayerContext], Ends]] = {
    language.EndsConfig: Ends,
    language.GemmaEndsConfig: GemmaEnds,
    language.OptEndsConfig: OptEnds,
}


class Decoder:
    def __init__(
        self, config: language.DecoderConfig, load: Loader, prefix: str, max_model_len: int
    ) -> None:
        self.config = config.of_rank(load.shard)  # which says what this rank stores
        context = LayerContext(config, load, prefix, max_model_len)
        self._ends = _ENDS[type(config.ends)](config.ends, context)
        self._layers = [
            Layer(
                _MIXERS[type(layer.mixer)](layer.mixer, index, context),
                _FEED_FORWARDS[type(layer.ffn)](layer.ffn, index, context),
            )
            for index, layer in enumerate(config.layers)
        ]
        self._ropes = context.ropes
        mixers = enumerate((layer.mixer for layer in config.layers), start=1)
        self._storing_depth = max(depth for depth, mixer in mixers if mixer.caches or mixer.states)

    def forward(self, step: DecoderInputs) -> Tensor:
        """Write the step's tokens to the pools. Returns the last layer's [tokens, hidden] rows."""
        x, media = self._ends.embed(step), step.media
        features = list(media.rows.split(self.config.hidden_size, 1)) if media else []
        if media:
            x = features[0].where(media.present, x)
        rotations = {config: rope(step.positions) for config, rope in self._ropes.items()}
        inputs = LayerInputs(step, rotations, self._ends.layer_embeddings(step, x))

        for depth, layer in enumerate(self._layers, start=1):
            if depth == self._storing_depth and not step.samples:
                layer.mixer.store(x, inputs)
                break
            x = layer.ffn(layer.mixer(x, inputs), inputs)
            if media and depth < len(features):
                x = (x + features[depth]).where(media.present, x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ends.logits(hidden)
