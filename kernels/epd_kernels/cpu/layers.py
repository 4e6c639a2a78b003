"""The layers that own weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from epd_kernels.cpu import _native, checks
from epd_kernels.cpu.memory import ResultCache, WeightArena
from epd_kernels.cpu.packing import PackedWeight
from epd_kernels.cpu.runtime import Runtime
from epd_kernels.ops import Activation, Weight


@dataclass(frozen=True)
class Resources:
    """What a backend shares with its layers, which may outlive it."""

    runtime: Runtime
    weights: WeightArena
    results: ResultCache


class PackedLinear:
    def __init__(
        self,
        resources: Resources,
        weight: Weight,
        bias: Tensor | None,
        activation: Activation | None,
        *,
        gated: bool,
    ) -> None:
        kind = checks.activation(activation)
        self._runtime, self._empty = resources.runtime, resources.results.empty
        self._weight = packed = PackedWeight(self._runtime, resources.weights, weight, gated=gated)
        self._inputs, self._outputs = packed.inputs, packed.outputs
        self._bias = None if bias is None else checks.own_vector("bias", bias, packed.rows)
        self._parameters = (*packed.arguments, checks.address(self._bias), kind)

    @property
    def weight_bytes(self) -> int:
        return self._weight.nbytes

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = checks.sizes("x", x, 2)[0]
        source = checks.matrix("x", x, rows, self._inputs)
        added = checks.residual(residual, rows, self._outputs)
        out = self._empty(rows, self._outputs)
        self._runtime.run(_native.linear, *self._parameters, rows, *source, *added, out.data_ptr())
        return out


class PackedExperts:
    def __init__(
        self, resources: Resources, weights: Sequence[Weight], gate_activation: Activation | None
    ) -> None:
        kind, gated = checks.activation(gate_activation), gate_activation is not None
        self._runtime, self._empty = resources.runtime, resources.results.empty
        self._weights = [
            PackedWeight(self._runtime, resources.weights, each, gated=gated) for each in weights
        ]
        shapes = {(each.outputs, each.inputs) for each in self._weights}
        if len(shapes) != 1:
            raise ValueError(f"experts must have one shape, not {sorted(shapes)}")
        ((self._outputs, self._inputs),) = shapes
        arguments = [each.arguments for each in self._weights]
        self._table = torch.tensor(arguments, dtype=torch.int64, device="cpu")
        self._parameters = (self._table.data_ptr(), len(self._weights), kind)

    @property
    def weight_bytes(self) -> int:
        return sum(each.nbytes for each in self._weights)

    def __call__(self, x: Tensor, experts: Tensor) -> Tensor:
        rows, k = checks.sizes("experts", experts, 2)
        out = self._empty(rows, k, self._outputs)
        self._runtime.run(
            _native.grouped_linear,
            *self._parameters,
            rows,
            k,
            *checks.heads("x", x, rows, k, self._inputs),
            *checks.matrix("experts", experts, rows, k, torch.int32),
            out.data_ptr(),
        )
        return out


class RowNorm:
    """Layer norm, or without a bias RMS norm."""

    def __init__(
        self, resources: Resources, weight: Tensor, bias: Tensor | None, eps: float
    ) -> None:
        self._runtime, self._empty = resources.runtime, resources.results.empty
        (self._width,) = checks.sizes("weight", weight, 1)
        self._weight = checks.own_vector("weight", weight, self._width)
        self._bias = None if bias is None else checks.own_vector("bias", bias, self._width)
        self._parameters = (self._weight.data_ptr(), checks.address(self._bias), self._width, eps)

    def __call__(self, x: Tensor) -> Tensor:
        rows = checks.sizes("x", x, 2)[0]
        source = checks.matrix("x", x, rows, self._width)
        out = self._empty(rows, self._width)
        self._runtime.run(_native.norm, *self._parameters, rows, *source, out.data_ptr())
        return out
