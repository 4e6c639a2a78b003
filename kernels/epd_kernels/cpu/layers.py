"""The layers that own weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epd_kernels.cpu import _native, checks
from epd_kernels.cpu.memory import ResultCache, WeightArena
from epd_kernels.cpu.runtime import Runtime
from epd_kernels.ops import Activation, Int8Weight, Weight

# The numbers are those of the enums in csrc/kernels.h.
_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
_ACTIVATIONS: dict[Activation | None, int] = {
    None: 0,
    "silu": 1,
    "gelu": 2,
    "gelu_tanh": 3,
    "quick_gelu": 4,
}
_ABSENT = (0, 0)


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
        scales = None
        if isinstance(weight, Int8Weight):
            scales, weight = weight.scales, weight.values
        rows, inputs = checks.sizes("weight", weight, 2)
        has_its_scales = weight.is_floating_point() == (scales is None)
        if weight.dtype not in _FORMATS or not has_its_scales or not weight.is_cpu:
            raise ValueError(f"cannot pack a {weight.dtype} weight on {weight.device}")
        if rows == 0 or inputs == 0 or (gated and rows % 2):
            raise ValueError(f"a weight cannot have shape {[rows, inputs]}")
        if activation not in _ACTIVATIONS:
            raise ValueError(f"unknown activation {activation!r}")
        self._runtime, self._empty = resources.runtime, resources.results.empty
        self._inputs, self._outputs = inputs, rows // 2 if gated else rows
        self._bias = None if bias is None else _own_vector("bias", bias, rows)
        self._scales = None if scales is None else _own_vector("scales", scales, rows)

        weight = weight.contiguous()
        source, dtype = weight.data_ptr(), weight.dtype
        if dtype is torch.float32 and _native.fits_bf16(source, weight.numel()):
            dtype = torch.bfloat16
        layout = (_FORMATS[dtype], inputs, self._outputs, gated)
        self._panels = resources.weights.allocate(_native.packed_bytes(0, *layout))
        packed = (self._panels.data_ptr(), *layout)
        self._runtime.pack(*packed, source, _FORMATS[weight.dtype])
        self._parameters = (
            *packed,
            _address(self._scales),
            _address(self._bias),
            _ACTIVATIONS[activation],
        )

    @property
    def weight_bytes(self) -> int:
        return self._panels.numel()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = checks.sizes("x", x, 2)[0]
        source = checks.matrix("x", x, rows, self._inputs)
        added = _ABSENT
        if residual is not None:
            added = checks.matrix("residual", residual, rows, self._outputs)
        out = self._empty(rows, self._outputs)
        self._runtime.run(_native.linear, *self._parameters, rows, *source, *added, out.data_ptr())
        return out


class RowNorm:
    """Layer norm, or without a bias RMS norm."""

    def __init__(
        self, resources: Resources, weight: Tensor, bias: Tensor | None, eps: float
    ) -> None:
        self._runtime, self._empty = resources.runtime, resources.results.empty
        (self._width,) = checks.sizes("weight", weight, 1)
        self._weight = _own_vector("weight", weight, self._width)
        self._bias = None if bias is None else _own_vector("bias", bias, self._width)
        self._parameters = (self._weight.data_ptr(), _address(self._bias), self._width, eps)

    def __call__(self, x: Tensor) -> Tensor:
        rows = checks.sizes("x", x, 2)[0]
        source = checks.matrix("x", x, rows, self._width)
        out = self._empty(rows, self._width)
        self._runtime.run(_native.norm, *self._parameters, rows, *source, out.data_ptr())
        return out


def _own_vector(name: str, x: Tensor, length: int) -> Tensor:
    owned = x.detach().to(torch.float32, copy=True).contiguous()
    checks.vector(name, owned, length, torch.float32)
    return owned


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()
