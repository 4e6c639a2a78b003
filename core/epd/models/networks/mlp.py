"""The feed-forward of a Llama-style layer."""

from torch import Tensor

from epd.models.language import MlpConfig
from epd.models.networks.layer import LayerContext


class Mlp:
    def __init__(self, config: MlpConfig, name: str, context: LayerContext) -> None:
        load, hidden, eps = context.load, context.config.hidden_size, context.config.norm_eps
        inner, mlp = config.intermediate_size, f"{name}.mlp"
        self._norm = load.rms_norm(f"{name}.post_attention_layernorm", hidden, eps)
        self._gate_up = load.gated_linear(
            mlp, hidden, config.activation, gate_proj=inner, up_proj=inner
        )
        self._down = load.linear(mlp, inner, down_proj=hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gate_up(self._norm(x)), x)
