"""The parts of OPT: learned positions, layer norms, and an MLP without a gate."""

from collections.abc import Callable

import torch
from torch import Tensor

from epd.models.language import OptEndsConfig
from epd.models.layers import OptAttentionConfig, OptMlpConfig, OptNorm
from epd.models.networks.ends import Ends, Vocabulary
from epd.models.networks.layer import DecoderInputs, LayerContext, LayerInputs
from epd_kernels.ops import Norm

Map = Callable[[Tensor], Tensor]


class OptAttention:
    def __init__(self, config: OptAttentionConfig, layer: int, context: LayerContext) -> None:
        load, hidden = context.load, context.config.hidden_size
        name = f"{context.name(layer)}.self_attn"
        self._dim = config.head_dim
        self._kernels = load.kernels
        self._cache = context.first_cache(layer)
        self._before, self._after = _norms(config.norm, f"{name}_layer_norm", context)
        rows = config.dealt(load.shard).queries.times(config.head_dim)
        self._qkv = load.linear(name, hidden, q_proj=rows, k_proj=rows, v_proj=rows)
        self._out = load.linear(name, rows, out_proj=hidden)

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        q, cache = self.store(x, inputs), inputs.step.caches[self._cache]
        attended = self._kernels.paged_attention(
            q, cache.pool, cache.batch, self._dim**-0.5, plans=inputs.plans
        )
        return self._after(self._out(attended.view(x.shape[0], -1), x))

    def store(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        """Returns the queries."""
        q, k, v = self._qkv(self._before(x)).view(x.shape[0], 3, -1, self._dim).unbind(1)
        no_angles = x.new_empty(x.shape[0], 0, dtype=torch.float32)
        cache = inputs.step.caches[self._cache]
        return self._kernels.rope_write_kv(q, k, v, no_angles, no_angles, cache.pool, cache.slots)


class OptMlp:
    def __init__(self, config: OptMlpConfig, layer: int, context: LayerContext) -> None:
        load, hidden, name = context.load, context.config.hidden_size, context.name(layer)
        self._before, self._after = _norms(config.norm, f"{name}.final_layer_norm", context)
        self._up = load.linear(name, hidden, config.activation, fc1=config.intermediate_size)
        self._down = load.linear(name, config.intermediate_size, fc2=hidden)

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        return self._after(self._down(self._up(self._before(x)), x))


class OptEnds(Ends):
    def __init__(self, config: OptEndsConfig, context: LayerContext) -> None:
        load, prefix, decoder = context.load, context.prefix, context.config
        hidden, size, first = decoder.hidden_size, config.embedding_size, config.first_position_row
        positions = f"{prefix}.embed_positions.weight"
        self._vocabulary = Vocabulary(context, size)
        self._positions = load.narrow_table(positions, first + decoder.max_positions, hidden)[
            first:
        ]
        self._widen: Map = _unchanged
        self._narrow: Map = _unchanged
        self._final_norm: Map = _unchanged
        if size != hidden:
            self._widen = load.linear(prefix, size, project_in=hidden)
            self._narrow = load.linear(prefix, hidden, project_out=size)
        if config.final_norm:
            self._final_norm = _norm(f"{prefix}.final_layer_norm", config.learned_norm, context)
        self._head = self._vocabulary.load_head()

    def embed(self, step: DecoderInputs) -> Tensor:
        x = self._widen(self._vocabulary.look_up(step.tokens))
        return x + self._positions.index_select(0, step.positions[:, 0]).to(x.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._narrow(self._final_norm(hidden)))


def _norms(config: OptNorm, name: str, context: LayerContext) -> tuple[Map, Map]:
    """What comes before a half of a layer, and what after it."""
    norm = _norm(name, config.learned, context)
    return (norm, _unchanged) if config.before else (_unchanged, norm)


def _norm(name: str, learned: bool, context: LayerContext) -> Norm:
    load, hidden, eps = context.load, context.config.hidden_size, context.config.norm_eps
    if learned:
        return load.layer_norm(name, hidden, eps)
    return load.kernels.layer_norm(torch.ones(hidden), torch.zeros(hidden), eps)


def _unchanged(x: Tensor) -> Tensor:
    return x
