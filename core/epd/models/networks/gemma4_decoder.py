"""The parts of Gemma 4's language model. Each half of a layer has a norm before and after it."""

import math

import torch
from torch import Tensor

from epd.models.language import GemmaEndsConfig
from epd.models.layers import ExpertsConfig, GemmaAttentionConfig, GemmaFeedForwardConfig
from epd.models.networks.ends import Ends
from epd.models.networks.experts import RoutedMlps
from epd.models.networks.layer import DecoderInputs, LayerContext, LayerInputs, by_head
from epd.models.networks.mlp import GatedMlp
from epd_kernels.ops import Kernels, Routing


class GemmaAttention:
    def __init__(self, config: GemmaAttentionConfig, layer: int, context: LayerContext) -> None:
        load, hidden, dim = context.load, context.config.hidden_size, config.head_dim
        name, attention = context.name(layer), f"{context.name(layer)}.self_attn"
        heads, kv_heads = config.dealt(load.shard)
        context.use_rope(config.rope)
        self._config = config.of_rank(load.shard)
        self._kernels = load.kernels
        self._cache = context.first_cache(layer if config.kv_layer is None else config.kv_layer)
        self._norm = context.norm(f"{name}.input_layernorm")
        self._q_norm = context.norm(f"{attention}.q_norm", dim)
        projections = {"q_proj": heads.times(dim)}
        if config.caches:
            kv = ("k_proj",) if config.keys_as_values else ("k_proj", "v_proj")
            projections |= dict.fromkeys(kv, kv_heads.times(dim))
            self._k_norm = context.norm(f"{attention}.k_norm", dim)
            self._v_norm = load.kernels.rms_norm(torch.ones(dim), context.config.norm_eps)
        self._qkv = load.linear(attention, hidden, **projections)
        self._out = load.linear(attention, heads.times(dim), o_proj=hidden)
        self._out_norm = context.norm(f"{name}.post_attention_layernorm")

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        c, cache = self._config, inputs.step.caches[self._cache]
        attended = self._kernels.paged_attention(
            self.store(x, inputs),
            cache.pool,
            cache.batch,
            1.0,  # the norms of q and k have learned the scale
            window=c.window,
            last_visible=inputs.step.span_ends if c.two_way_spans else None,
            plans=inputs.plans,
        )
        return x + self._out_norm(self._out(attended.view(x.shape[0], -1)))

    def store(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        """Returns the rotated queries."""
        c, cache = self._config, inputs.step.caches[self._cache]
        cos, sin = inputs.rotations[c.rope]
        qkv = self._qkv(self._norm(x)).view(x.shape[0], -1, c.head_dim)  # [tokens, heads, dim]
        q = by_head(self._q_norm, qkv[:, : c.heads])
        if not c.caches:
            return self._kernels.rope(q, cos, sin)
        k = by_head(self._k_norm, qkv[:, c.heads : c.heads + c.kv_heads])
        v = by_head(self._v_norm, qkv[:, -c.kv_heads :])  # the same heads, for `keys_as_values`
        return self._kernels.rope_write_kv(q, k, v, cos, sin, cache.pool, cache.slots)


class _Experts:
    """They run beside the dense MLP, and the two outputs are normed before they are added."""

    def __init__(self, config: ExpertsConfig, name: str, context: LayerContext) -> None:
        load, hidden = context.load, context.config.hidden_size
        router_weight = load.floats(f"{name}.router.scale", hidden) * hidden**-0.5
        self._router_norm = load.kernels.rms_norm(router_weight, context.config.norm_eps)
        self._scales = load.floats(f"{name}.router.per_expert_scale", config.experts)
        self._routed = RoutedMlps(config, f"{name}.router.proj", f"{name}.experts", context)
        self._norm = context.norm(f"{name}.pre_feedforward_layernorm_2")
        self._dense_norm = context.norm(f"{name}.post_feedforward_layernorm_1")
        self._out_norm = context.norm(f"{name}.post_feedforward_layernorm_2")

    def __call__(self, x: Tensor, dense: Tensor) -> Tensor:
        chosen = self._routed.route(self._router_norm(x))
        scales = self._scales.index_select(0, chosen.experts.flatten()).view_as(chosen.weights)
        routed = self._routed(self._norm(x), Routing(chosen.experts, chosen.weights * scales))
        return self._dense_norm(dense) + self._out_norm(routed)


class _LayerEmbedding:
    """Adds the layer's own embedding of each token, gated by the token's row."""

    def __init__(self, config: GemmaFeedForwardConfig, layer: int, context: LayerContext) -> None:
        load, hidden, name = context.load, context.config.hidden_size, context.name(layer)
        size, activation = config.layer_embedding_size, config.mlp.activation
        self._layer = layer
        self._gate = load.linear(name, hidden, activation, per_layer_input_gate=size)
        self._out = load.linear(name, size, per_layer_projection=hidden)
        self._out_norm = context.norm(f"{name}.post_per_layer_input_norm")

    def __call__(self, x: Tensor, embeddings: Tensor) -> Tensor:
        return x + self._out_norm(self._out(self._gate(x) * embeddings[:, self._layer]))


class GemmaFeedForward:
    def __init__(self, config: GemmaFeedForwardConfig, layer: int, context: LayerContext) -> None:
        name, has_embedding = context.name(layer), config.layer_embedding_size > 0
        self._norm = context.norm(f"{name}.pre_feedforward_layernorm")
        self._mlp = GatedMlp(config.mlp, f"{name}.mlp", context)
        self._experts = _Experts(config.experts, name, context) if config.experts else None
        self._out_norm = context.norm(f"{name}.post_feedforward_layernorm")
        self._embedding = _LayerEmbedding(config, layer, context) if has_embedding else None
        self._scale = context.load.table(f"{name}.layer_scalar", 1)

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        y = self._mlp(self._norm(x))
        x = x + self._out_norm(self._experts(x, y) if self._experts else y)
        if self._embedding and inputs.embeddings is not None:
            x = self._embedding(x, inputs.embeddings)
        return x * self._scale


class GemmaEnds(Ends):
    def __init__(self, config: GemmaEndsConfig, context: LayerContext) -> None:
        super().__init__(config, context)
        load, prefix, decoder = context.load, context.prefix, context.config
        size, hidden = config.layer_embedding_size, decoder.hidden_size
        self._config = config
        self._kernels = load.kernels
        self._scale = _constant(hidden**0.5, load.kernels)
        looked_up_as = torch.arange(decoder.vocab_size, dtype=torch.int32)
        looked_up_as[list(config.media_tokens)] = config.pad_token
        self._looked_up_as = looked_up_as.to(load.kernels.device)
        if width := len(decoder.layers) * size:
            table = f"{prefix}.embed_tokens_per_layer.weight"
            self._layer_table = load.narrow_table(table, decoder.vocab_size, width)
            self._layer_scale = _constant(size**0.5, load.kernels)
            self._projection = load.linear(prefix, hidden, per_layer_model_projection=width)
            self._projection_norm = context.norm(f"{prefix}.per_layer_projection_norm", size)

    def embed(self, step: DecoderInputs) -> Tensor:
        return self._vocabulary.look_up(self._tokens(step)) * self._scale

    def layer_embeddings(self, step: DecoderInputs, x: Tensor) -> Tensor | None:
        if not (size := self._config.layer_embedding_size):
            return None
        shape = x.shape[0], -1, size
        rows = self._layer_table.index_select(0, self._tokens(step)).to(x.dtype).view(shape)
        projected = (self._projection(x) * x.shape[1] ** -0.5).view(shape)
        summed = by_head(self._projection_norm, projected) + rows * self._layer_scale
        return summed * math.sqrt(0.5)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)
        if not (cap := self._config.logit_cap):
            return logits
        return self._kernels.activate(logits[:, None] * (1 / cap), "tanh")[:, 0] * cap

    def _tokens(self, step: DecoderInputs) -> Tensor:
        return self._looked_up_as.index_select(0, step.tokens)


def _constant(value: float, kernels: Kernels) -> Tensor:
    """Rounded to the activations' type, as transformers does."""
    return torch.tensor([value], dtype=kernels.dtype, device=kernels.device)
