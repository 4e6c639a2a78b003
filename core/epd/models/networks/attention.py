"""The mixer of a Llama-style layer: causal attention over the paged KV pool."""

from torch import Tensor

from epd.models.language import AttentionConfig
from epd.models.networks.layer import LayerContext, MixerInputs
from epd_kernels.ops import Norm


class Attention:
    def __init__(self, config: AttentionConfig, name: str, context: LayerContext) -> None:
        load, hidden, eps = context.load, context.config.hidden_size, context.config.norm_eps
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        attention = f"{name}.self_attn"
        context.use_rope(config.rope)
        self._config = config
        self._kernels = load.kernels
        self._norm = load.rms_norm(f"{name}.input_layernorm", hidden, eps)
        self._qkv = load.linear(attention, hidden, q_proj=q, k_proj=kv, v_proj=kv)
        self._qk_norms = [
            load.rms_norm(f"{attention}.{norm}", config.head_dim, eps)
            for norm in (("q_norm", "k_norm") if config.qk_norm else ())
        ]
        self._out = load.linear(attention, q, o_proj=hidden)

    def __call__(self, x: Tensor, inputs: MixerInputs, cache: Tensor) -> Tensor:
        q = self.write_cache(x, inputs, cache)
        scale = self._config.head_dim**-0.5
        attended = self._kernels.paged_attention(q, cache, inputs.batch, scale)
        return self._out(attended.view(x.shape[0], -1), x)

    def write_cache(self, x: Tensor, inputs: MixerInputs, cache: Tensor) -> Tensor:
        """Returns the rotated queries."""
        c = self._config
        qkv = self._qkv(self._norm(x)).view(x.shape[0], -1, c.head_dim)
        q, k, v = qkv.split_with_sizes([c.heads, c.kv_heads, c.kv_heads], 1)  # [tokens, heads, dim]
        if self._qk_norms:
            q, k = map(_by_head, self._qk_norms, (q, k))
        cos, sin = inputs.rotations[c.rope]
        return self._kernels.rope_write_kv(q, k, v, cos, sin, cache, inputs.slots)


def _by_head(norm: Norm, x: Tensor) -> Tensor:
    return norm(x.flatten(0, 1)).view(x.shape)
