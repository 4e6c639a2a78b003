"""The mixer of a Llama-style layer: causal attention over the paged KV pool."""

from torch import Tensor

from epd.models.layers import AttentionConfig
from epd.models.networks.layer import LayerContext, LayerInputs, by_head


class Attention:
    def __init__(self, config: AttentionConfig, layer: int, context: LayerContext) -> None:
        load, hidden, name = context.load, context.config.hidden_size, context.name(layer)
        heads, kv_heads = config.dealt(load.shard)
        q, kv = heads.times(config.head_dim), kv_heads.times(config.head_dim)
        attention = f"{name}.self_attn"
        context.use_rope(config.rope)
        self._config = config
        self._kernels = load.kernels
        self._cache = context.first_cache(layer)
        self._norm = context.norm(f"{name}.input_layernorm")
        with_gates = q.times(2) if config.gated else q
        self._qkv = load.linear(attention, hidden, q_proj=with_gates, k_proj=kv, v_proj=kv)
        self._heads = [with_gates.own // config.head_dim, kv_heads.own, kv_heads.own]
        self._qk_norms = [
            context.norm(f"{attention}.{norm}", config.head_dim)
            for norm in (("q_norm", "k_norm") if config.qk_norm else ())
        ]
        self._out = load.linear(attention, q, o_proj=hidden)

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        q, gates = self.store(x, inputs)
        cache, scale = inputs.step.caches[self._cache], self._config.head_dim**-0.5
        attended = self._kernels.paged_attention(
            q, cache.pool, cache.batch, scale, plans=inputs.plans
        )
        if gates is not None:
            attended = self._kernels.activate(gates, "sigmoid", attended)
        return self._out(attended.view(x.shape[0], -1), x)

    def store(self, x: Tensor, inputs: LayerInputs) -> tuple[Tensor, Tensor | None]:
        """Returns the rotated queries, and their gates."""
        c, cache, gates = self._config, inputs.step.caches[self._cache], None
        qkv = self._qkv(self._norm(x)).view(x.shape[0], -1, c.head_dim)
        q, k, v = qkv.split_with_sizes(self._heads, 1)  # [tokens, heads, dim]
        if c.gated:
            q, gates = q[:, 0::2], q[:, 1::2]
        if self._qk_norms:
            q, k = map(by_head, self._qk_norms, (q, k))
        cos, sin = inputs.rotations[c.rope]
        return self._kernels.rope_write_kv(q, k, v, cos, sin, cache.pool, cache.slots), gates
