"""The feed-forward of a Llama-style layer."""

from torch import Tensor

from epd.models.layers import MlpConfig
from epd.models.networks.layer import LayerContext, LayerInputs


class GatedMlp:
    def __init__(self, config: MlpConfig, name: str, context: LayerContext) -> None:
        load, hidden, inner = context.load, context.config.hidden_size, config.intermediate_size
        self._gate_up = load.gated_linear(
            name, hidden, config.activation, gate_proj=inner, up_proj=inner
        )
        self._down = load.linear(name, inner, down_proj=hidden)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._down(self._gate_up(x), residual)


class Mlp:
    def __init__(self, config: MlpConfig, layer: int, context: LayerContext) -> None:
        self._norm = context.norm(f"{context.name(layer)}.post_attention_layernorm")
        self._mlp = GatedMlp(config, f"{context.name(layer)}.mlp", context)

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        return self._mlp(self._norm(x), x)
