"""A mixture of experts. A token's experts are summed in their own order, whatever its batch."""

from torch import Tensor

from epd.models.layers import ExpertsConfig, MlpConfig
from epd.models.networks.group import gather, take
from epd.models.networks.layer import LayerContext, LayerInputs
from epd.models.networks.mlp import GatedMlp
from epd_kernels.ops import Routing


class RoutedMlps:
    """A rank holds some rows of every expert, so any routing gives it the same work."""

    def __init__(
        self, config: ExpertsConfig, router: str, name: str, context: LayerContext
    ) -> None:
        load, hidden, expert = context.load, context.config.hidden_size, config.expert
        self._config = config
        self._kernels = load.kernels
        self._router = load.router(router, config.experts, hidden)
        self._group = load.group
        self._hidden, self._inner = map(load.shard.rows, (hidden, expert.intermediate_size))
        self._gate_up, self._down = load.experts(
            name, config.experts, hidden, expert.intermediate_size, expert.activation
        )

    def route(self, x: Tensor) -> Routing:
        c = self._config
        return self._kernels.route(self._router(x), c.chosen, renormalise=c.renormalise)

    def __call__(self, x: Tensor, routing: Routing, residual: Tensor | None = None) -> Tensor:
        for_each = x[:, None].expand(-1, self._config.chosen, -1)  # [tokens, chosen, hidden]
        inner = gather(self._group, self._gate_up(for_each, routing.experts), self._inner)
        own = None if residual is None else take(residual, self._hidden, dim=1)
        summed = self._kernels.combine(self._down(inner, routing.experts), routing.weights, own)
        return gather(self._group, summed, self._hidden)


class _SharedExpert:
    def __init__(self, config: MlpConfig, name: str, context: LayerContext) -> None:
        self._kernels = context.load.kernels
        self._mlp = GatedMlp(config, name, context)
        self._gate = context.load.router(f"{name}_gate", 1, context.config.hidden_size)

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        weights = self._kernels.activate(self._gate(x)[:, None], "sigmoid")[:, 0]  # [tokens, 1]
        return self._kernels.combine(self._mlp(x)[:, None], weights, residual)


class Experts:
    """The feed-forward of Qwen's expert models."""

    def __init__(self, config: ExpertsConfig, layer: int, context: LayerContext) -> None:
        mlp, shared = f"{context.name(layer)}.mlp", config.shared
        self._norm = context.norm(f"{context.name(layer)}.post_attention_layernorm")
        self._routed = RoutedMlps(config, f"{mlp}.gate", f"{mlp}.experts", context)
        self._shared = _SharedExpert(shared, f"{mlp}.shared_expert", context) if shared else None

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        normed = self._norm(x)
        if self._shared:
            x = self._shared(normed, x)
        return self._routed(normed, self._routed.route(normed), x)
