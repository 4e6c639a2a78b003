"""The Llama-style language model, over a paged KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from epd.models.language import DecoderConfig
from epd.models.networks.rope import Rope
from epd.models.networks.weights import Weights, activation
from epd_kernels.ops import Kernels, Norm, PagedBatch

_HEADS = ("lm_head.weight", "language_model.lm_head.weight")


@dataclass(frozen=True)
class StepInputs:
    tokens: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens, axes]
    slots: Tensor  # int32 [tokens]
    batch: PagedBatch
    media: Sequence[tuple[int, Tensor]] = ()
    """(first row, [rows, width]). The first `hidden_size` columns take the place of the tokens'
    rows, and each further `hidden_size` is added to the output of one more layer."""
    samples: bool = True
    """If not, the step ends once the last layer's KV is written, and its states mean nothing."""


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
        self.qk_norms = [
            kernels.rms_norm(weights.tensor(f"{attention}.{norm}.weight", c.head_dim), c.norm_eps)
            for norm in (("q_norm", "k_norm") if c.qk_norm else ())
        ]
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
        table_name = f"{prefix}.embed_tokens.weight"
        head_name = next((name for name in _HEADS if name in weights), _HEADS[0])
        if config.tied_embeddings:  # either one may be stored; if both are, each is itself
            head_name = head_name if head_name in weights else table_name
            table_name = table_name if table_name in weights else head_name
        table = weights.tensor(table_name, *shape)
        narrowest = min(table.dtype, kernels.dtype, key=lambda dtype: dtype.itemsize)
        self._table = table.to(kernels.device, narrowest, copy=True)
        self._rope = Rope(config, max_len, kernels.device)
        self._layers = [
            _Layer(config, weights, f"{prefix}.layers.{index}", kernels)
            for index in range(config.layers)
        ]
        if samples:
            norm = weights.tensor(f"{prefix}.norm.weight", config.hidden_size)
            self._norm = kernels.rms_norm(norm, config.norm_eps)
            self._head = kernels.linear(weights.tensor(head_name, *shape), float32_output=True)

    def forward(self, step: StepInputs, pools: Sequence[Tensor]) -> Tensor:
        """Write the step's KV into each layer's pool, and return its [tokens, hidden] states."""
        c, kernels = self.config, self._kernels
        x = self._table.index_select(0, step.tokens).to(kernels.dtype)
        media = [(row, rows.to(x.dtype).split(c.hidden_size, 1)) for row, rows in step.media]
        for row, features in media:
            x[row : row + len(features[0])] = features[0]
        cos, sin = self._rope(step.positions)
        heads, scale = [c.heads, c.kv_heads, c.kv_heads], c.head_dim**-0.5
        rows = x.shape[0]

        for depth, (layer, pool) in enumerate(zip(self._layers, pools, strict=True), start=1):
            qkv = layer.qkv(layer.attention_norm(x)).view(rows, -1, c.head_dim)
            q, k, v = qkv.split_with_sizes(heads, 1)  # [tokens, heads, dim]
            if layer.qk_norms:
                q, k = map(_by_head, layer.qk_norms, (q, k))
            q = kernels.rope_write_kv(q, k, v, cos, sin, pool, step.slots)
            if depth == c.layers and not step.samples:
                break
            attended = kernels.paged_attention(q, pool, step.batch, scale)
            x = layer.out(attended.view(rows, -1), x)
            x = layer.down(layer.gate_up(layer.mlp_norm(x)), x)
            for row, features in media:
                if depth < len(features):
                    x[row : row + len(features[depth])] += features[depth]
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))


def _by_head(norm: Norm, x: Tensor) -> Tensor:
    return norm(x.flatten(0, 1)).view(x.shape)
