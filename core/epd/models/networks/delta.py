"""The recurrent mixer of Qwen3.5: a short convolution, and then the gated delta rule."""

import numpy as np
import torch
from torch import Tensor

from epd.models.layers import DeltaConfig
from epd.models.networks.layer import LayerContext, LayerInputs, by_head
from epd_kernels.ops import DeltaGates


class Delta:
    def __init__(self, config: DeltaConfig, layer: int, context: LayerContext) -> None:
        load, hidden, eps = context.load, context.config.hidden_size, context.config.norm_eps
        name = f"{context.name(layer)}.linear_attn"
        heads, key_heads = config.dealt(load.shard)
        keys, values = key_heads.times(config.key_dim), heads.times(config.head_dim)
        channels = config.dealt_channels(load.shard)
        self._config = config.of_rank(load.shard)
        self._kernels = load.kernels
        self._state = context.first_state(layer)
        self._norm = context.norm(f"{context.name(layer)}.input_layernorm")
        self._in = load.linear(name, hidden, in_proj_qkv=channels, in_proj_z=values)
        self._qkv_sizes = [keys.own, keys.own, values.own]
        # An error in a gate lasts as long as the state does, and their rows are few.
        self._gates = load.unquantised().linear(name, hidden, in_proj_a=heads, in_proj_b=heads)
        taps = load.floats(f"{name}.conv1d.weight", channels, 1, config.taps)
        self._taps = taps[:, 0].T.contiguous()
        self._rates = _exp(load.floats(f"{name}.A_log", heads))
        self._decay_bias = load.floats(f"{name}.dt_bias", heads)
        self._out_norm = load.rms_norm(f"{name}.norm", config.head_dim, eps)
        self._out = load.linear(name, values, out_proj=hidden)

    def __call__(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        recalled, out_gates = self.store(x, inputs)
        gated = self._kernels.activate(out_gates, "silu", by_head(self._out_norm, recalled))
        return self._out(gated.view(x.shape[0], -1), x)

    def store(self, x: Tensor, inputs: LayerInputs) -> tuple[Tensor, Tensor]:
        """Returns what each token reads from the state, and its gates: [tokens, heads, dim]."""
        c, batch = self._config, inputs.step.state_batch
        conv_states, states = inputs.step.states[self._state : self._state + 2]
        normed = self._norm(x)
        projected = self._in(normed)
        qkv, out_gates = projected[:, : c.channels], projected[:, c.channels :]
        qkv = self._kernels.causal_conv(qkv, self._taps, conv_states, batch)
        q, k, v = qkv.split_with_sizes(self._qkv_sizes, 1)
        q, k = (each.view(x.shape[0], c.key_heads, -1) for each in (q, k))
        v, out_gates = (each.view(x.shape[0], c.heads, -1) for each in (v, out_gates))
        decay, strength = self._gates(normed).chunk(2, 1)
        gates = DeltaGates(decay, strength, self._rates, self._decay_bias)
        return self._kernels.delta_rule(q, k, v, gates, states, batch), out_gates


def _exp(x: Tensor) -> Tensor:
    """In float64, where two machines' maths libraries differ by too little to show."""
    return torch.from_numpy(np.exp(x.cpu().double().numpy())).to(x)
