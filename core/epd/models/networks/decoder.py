"""The Llama-style language model, over a paged KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from epd.models.family import DecoderConfig
from epd.models.networks.rope import Rope
from epd.models.networks.weights import Weights, activation
from epd_kernels.ops import Kernels, PagedBatch


@dataclass(frozen=True)
class StepInputs:
    tokens: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens, axes]
    slots: Tensor  # int32 [tokens]
    batch: PagedBatch
    media: Sequence[tuple[int, Tensor]] = ()  # (first row, [rows, width]) in place of token rows


class _Layer:
    def __init__(self, c: DecoderConfig, weights: Weights, name: str, kernels: Kernels) -> None:
        hidden, inner = c.hidden_size, c.intermediate_size
        q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        self.attention_norm, self.mlp_norm = (
            kernels.rms_norm(weights.tensor(f"{name}.{norm}.weight", hidden), c.norm_eps)
            for norm in ("input_layernorm", "post_attention_layernorm")
        )
        self.qkv = kernels.linear(*weights.fused(attention, hidden, q_proj=q, k_proj=kv, v_proj=kv))
        self.out = kernels.linear(*weights.fused(attention, q, o_proj=hidden))
        self.gate_up = kernels.gated_linear(
            *weights.fused(mlp, hidden, gate_proj=inner, up_proj=inner), activation(c.activation)
        )
        self.down = kernels.linear(*weights.fused(mlp, inner, down_proj=hidden))


class Decoder:
    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        prefix: str,
        kernels: Kernels,
        max_len: int,
        samples: bool,
    ) -> None:
        """A worker that never `samples` leaves the output head unread."""
        self.config = config
        self._kernels = kernels
        shape = config.vocab_size, config.hidden_size
        table = weights.tensor(f"{prefix}.embed_tokens.weight", *shape)
        narrowest = min(table.dtype, kernels.dtype, key=lambda dtype: dtype.itemsize)
        self._table = table.to(kernels.device, narrowest, copy=True)
        self._rope = Rope(config, max_len, kernels.device)
        self._layers = [
            _Layer(config, weights, f"{prefix}.layers.{index}", kernels)
            for index in range(config.layers)
        ]
        if samples:
            norm = weights.tensor(f"{prefix}.norm.weight", config.hidden_size)
            head = table if config.tied_embeddings else weights.tensor("lm_head.weight", *shape)
            self._norm = kernels.rms_norm(norm, config.norm_eps)
            self._head = kernels.linear(head, float32_output=True)

    def forward(self, step: StepInputs, pools: Sequence[Tensor]) -> Tensor:
        """Write the step's KV into each layer's pool, and return its [tokens, hidden] states."""
        c, kernels = self.config, self._kernels
        x = self._table.index_select(0, step.tokens).to(kernels.dtype)
        for row, embedding in step.media:
            x[row : row + len(embedding)] = embedding
        cos, sin = self._rope(step.positions)
        heads, scale = [c.heads, c.kv_heads, c.kv_heads], c.head_dim**-0.5
        rows = x.shape[0]

        for layer, pool in zip(self._layers, pools, strict=True):
            qkv = layer.qkv(layer.attention_norm(x)).view(rows, -1, c.head_dim)
            q, k, v = qkv.split_with_sizes(heads, 1)  # [tokens, heads, dim]
            q = kernels.rope_write_kv(q, k, v, cos, sin, pool, step.slots)
            attended = kernels.paged_attention(q, pool, step.batch, scale)
            x = layer.out(attended.view(rows, -1), x)
            x = layer.down(layer.gate_up(layer.mlp_norm(x)), x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))
