"""Plain PyTorch: the oracle for the other backends, and the fallback. It is not bit-exact."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from epd_kernels.ops import (
    Activation,
    DeltaGates,
    GroupedLinear,
    Linear,
    Logprobs,
    Norm,
    PagedBatch,
    PenaltyBatch,
    Plans,
    Routing,
    SamplingBatch,
    StateBatch,
    W8A8Weight,
    Weight,
)
from epd_kernels.quantization import w8a8_product, widen

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@dataclass(frozen=True)
class _Linear:
    weight: Weight
    bias: Tensor | None
    finish: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(self.weight, W8A8Weight):
            y = w8a8_product(x, self.weight)
            y = self.finish((y if self.bias is None else y + self.bias).to(x.dtype))
        else:
            y = self.finish(F.linear(x, widen(self.weight).to(x.dtype), self.bias))
        return y if residual is None else y + residual


@dataclass(frozen=True)
class _GroupedLinear:
    linears: Sequence[Linear]

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        chosen = experts.flatten()
        numbers, counts = (part.tolist() for part in chosen.unique(return_counts=True))
        order = chosen.argsort(stable=True)
        groups = x.flatten(0, 1)[order].split_with_sizes(counts)
        outputs = [self.linears[number](rows) for number, rows in zip(numbers, groups, strict=True)]
        return torch.cat(outputs)[order.argsort()].view(*experts.shape, -1)


@dataclass(frozen=True)
class ReferenceKernels:
    device: torch.device
    dtype: torch.dtype = torch.float32
    name: str = "reference"
    exact: bool = False
    numerics_version: int = 1
    device_class: str = "any"
    key_lanes: int = 1

    def _own(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True)

    def _linear(
        self, weight: Weight, bias: Tensor | None, finish: Callable[[Tensor], Tensor]
    ) -> Linear:
        bias = None if bias is None else self._own(bias)
        if isinstance(weight, Tensor):
            return _Linear(self._own(weight), bias, finish)
        tensors = {name: x for name, x in vars(weight).items() if isinstance(x, Tensor)}
        owned: dict[str, Any] = {name: x.to(self.device, copy=True) for name, x in tensors.items()}
        return _Linear(replace(weight, **owned), bias, finish)

    def linear(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        float32_output: bool = False,
    ) -> Linear:
        def finish(y: Tensor) -> Tensor:
            y = _ACTIVATIONS[activation](y)
            return y.float() if float32_output else y

        return self._linear(weight, bias, finish)

    def gated_linear(self, weight: Weight, bias: Tensor | None, activation: Activation) -> Linear:
        def finish(y: Tensor) -> Tensor:
            gate, value = y.chunk(2, dim=-1)
            return _ACTIVATIONS[activation](gate) * value

        return self._linear(weight, bias, finish)

    def grouped_linear(
        self, weights: Sequence[Weight], gate_activation: Activation | None = None
    ) -> GroupedLinear:
        if gate_activation is None:
            return _GroupedLinear([self.linear(weight) for weight in weights])
        return _GroupedLinear([self.gated_linear(w, None, gate_activation) for w in weights])

    def route(self, logits: Tensor, k: int, *, renormalise: bool) -> Routing:
        experts = logits.sort(dim=-1, descending=True, stable=True).indices[:, :k].sort().values
        if renormalise:
            return Routing(experts.int(), logits.gather(1, experts).softmax(-1))
        return Routing(experts.int(), logits.softmax(-1).gather(1, experts))

    def combine(self, outputs: Tensor, weights: Tensor, residual: Tensor | None = None) -> Tensor:
        total = (outputs * weights[:, :, None]).sum(1)
        return (total if residual is None else total + residual).to(outputs.dtype)

    def activate(self, x: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
        y = _ACTIVATIONS[activation](x)
        return (y if factor is None else y * factor).contiguous()

    def rms_norm(self, weight: Tensor, eps: float) -> Norm:
        weight = self._own(weight)
        return lambda x: F.rms_norm(x, list(weight.shape), weight, eps)

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Norm:
        weight, bias = self._own(weight), self._own(bias)
        return lambda x: F.layer_norm(x, weight.shape, weight, bias, eps)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return _rotate(x, cos, sin)

    def rope_write_kv(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, pool: Tensor, slots: Tensor
    ) -> Tensor:
        block_size = pool.shape[3]
        blocks, rows = slots.long() // block_size, slots.long() % block_size
        pool[blocks, 0, :, rows] = _rotate(k, cos, sin)
        pool[blocks, 1, :, rows] = v
        return _rotate(q, cos, sin)

    def paged_attention(
        self,
        q: Tensor,
        pool: Tensor,
        batch: PagedBatch,
        scale: float,
        *,
        window: int | None = None,
        last_visible: Tensor | None = None,
        plans: Plans | None = None,
    ) -> Tensor:
        block_size = pool.shape[3]
        out = q.new_empty(q.shape)
        rows = itertools.pairwise(batch.query_starts.tolist())
        for (start, end), length, table in zip(
            rows, batch.context_lens.tolist(), batch.block_tables, strict=True
        ):
            if start == end:
                continue
            first = max(0, length - (end - start) + 1 - window) if window else 0
            positions = torch.arange(first, length, device=q.device)
            kv = pool[table[positions // block_size].long(), :, :, positions % block_size]
            own = positions[start - end :]
            last = own if last_visible is None else last_visible[start:end]
            visible = (positions <= last[:, None]) & (positions > own[:, None] - (window or length))
            out[start:end] = _attend(q[start:end], kv[:, 0], kv[:, 1], visible, scale)
        return out

    def varlen_attention(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, max_len: int, scale: float
    ) -> Tensor:
        segments = itertools.pairwise(starts.tolist())
        return torch.cat([_attend(q[a:b], k[a:b], v[a:b], None, scale) for a, b in segments])

    def causal_conv(self, x: Tensor, taps: Tensor, states: Tensor, batch: StateBatch) -> Tensor:
        def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([state, x[row, None].float()])
            return F.silu((inputs * taps).sum(0)), inputs[1:]

        return _recur(step, states, batch).to(x.dtype)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: DeltaGates, states: Tensor, batch: StateBatch
    ) -> Tensor:
        sharing = v.shape[1] // k.shape[1]
        q, k = (_unit_length(x.float()).repeat_interleave(sharing, dim=1) for x in (q, k))
        q = q / q.shape[2] ** 0.5
        keep = torch.exp(-gates.rates * F.softplus(gates.decay.float() + gates.decay_bias))
        beta = gates.strength.float().sigmoid()

        def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            state = state * keep[row, :, None, None]
            error = v[row, :, None] - k[row, :, None] @ state  # [heads, 1, dim]
            state = state + k[row, :, :, None] * (beta[row, :, None, None] * error)
            return (q[row, :, None] @ state)[:, 0], state

        return _recur(step, states, batch).to(v.dtype)

    def penalise(self, logits: Tensor, batch: PenaltyBatch) -> Tensor:
        rows = batch.count_rows
        counts = batch.counts.index_select(0, rows.clamp(min=0)) * (rows >= 0)[:, None]
        generated, scale = counts >> 1, batch.repetition[:, None]
        offsets = generated * batch.frequency[:, None] + (generated > 0) * batch.presence[:, None]
        penalised = torch.where(logits > 0, logits / scale, logits * scale) - offsets.float()
        return torch.where(counts > 0, penalised, logits)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        settings = (batch.temperature, batch.top_k, batch.top_p, batch.min_p, batch.noise_keys)
        rows = zip(logits, *(setting.tolist() for setting in settings), strict=True)
        tokens = [_sample_row(*row) for row in rows]
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        logprobs = logits.log_softmax(dim=-1)
        order = logits.sort(dim=-1, descending=True, stable=True).indices[:, :top]
        chosen = logprobs.gather(1, tokens.long()[:, None])[:, 0]
        return Logprobs(chosen, order.int(), logprobs.gather(1, order))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[1]
    a, b, rest = x.float().split_with_sizes([pairs, pairs, x.shape[2] - 2 * pairs], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def _recur(
    step: Callable[[int, Tensor], tuple[Tensor, Tensor]], states: Tensor, batch: StateBatch
) -> Tensor:
    """`step` takes a row's number and the state before it, and gives its output and the next."""
    outputs, targets = [], batch.targets.tolist()
    rows = itertools.pairwise(batch.query_starts.tolist())
    for (start, end), source in zip(rows, batch.sources.tolist(), strict=True):
        state = states[source] if source >= 0 else states.new_zeros(states.shape[1:])
        for row in range(start, end):
            output, state = step(row, state)
            outputs.append(output)
            if targets[row] >= 0:
                states[targets[row]] = state
    return torch.stack(outputs)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))  # [1, heads, tokens, dim]
    out = F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def _sample_row(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, noise_key: int
) -> int:
    if temperature == 0:
        return int(logits.argmax())
    scaled = (logits.double().cpu() - float(logits.max())) / temperature
    ranked = scaled.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[~(ranked < ranked[top_k - 1])]
    threshold = ranked[-1]
    if top_p < 1:
        mass = ranked.exp().cumsum(0)
        threshold = ranked[int((mass < top_p * mass[-1]).sum())]
    kept = (scaled >= threshold) & (scaled.exp() >= min_p)
    scores = scaled - torch.log(-torch.log1p(-_uniform(noise_key, len(scaled))))
    return int(scores.masked_fill(~kept, -torch.inf).argmax())


def _uniform(noise_key: int, count: int) -> Tensor:
    z = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z += np.uint64(noise_key % 2**64)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    u = ((z >> np.uint64(1)).astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-63)
    return torch.from_numpy(np.minimum(u, np.float32(1 - 2.0**-24))).double()
