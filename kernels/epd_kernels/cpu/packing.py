"""Checks a weight, and copies it into the layout that csrc/weights.h describes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from epd_kernels.cpu import _native, checks
from epd_kernels.cpu.memory import WeightArena
from epd_kernels.cpu.runtime import Runtime
from epd_kernels.ops import GROUP_STEP, Fp8Weight, Int4Weight, Int8Weight, W8A8Weight, Weight

# The numbers are those of the enum in csrc/weights.h.
_DENSE_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_FORMATS = {**_DENSE_FORMATS, torch.int8: 3, torch.float8_e4m3fn: 4, torch.uint8: 5}
_MAX_SPAN = 128


class PackedWeight:
    def __init__(
        self, runtime: Runtime, arena: WeightArena, weight: Weight, *, gated: bool
    ) -> None:
        values = _values(weight)
        rows, inputs = values.shape
        if isinstance(weight, Int4Weight):
            inputs *= 2
        if rows == 0 or inputs == 0 or (gated and rows % 2):
            raise ValueError(f"a weight cannot have shape {[rows, inputs]}")
        self.rows, self.inputs, self.outputs = rows, inputs, rows // 2 if gated else rows
        groups = _Groups()
        if isinstance(weight, Fp8Weight | Int4Weight):
            groups = _groups(weight, rows, inputs)
        self._row_scales = None
        if isinstance(weight, Int8Weight):
            self._row_scales = checks.own_vector("scales", weight.scales, rows)

        dtype = values.dtype
        if dtype is torch.float32 and _native.fits_bf16(values.data_ptr(), values.numel()):
            dtype = torch.bfloat16
        row_scales = checks.address(self._row_scales)
        layout = (_FORMATS[dtype], inputs, self.outputs, gated, groups.span, row_scales)
        self._panels = arena.allocate(_native.packed_bytes(0, *layout))
        self.arguments = (self._panels.data_ptr(), *layout)
        runtime.pack(
            *self.arguments,
            values.data_ptr(),
            _FORMATS[values.dtype],
            checks.address(groups.scales),
            checks.address(groups.zeros),
            groups.size,
        )

    @property
    def nbytes(self) -> int:
        return self._panels.numel()


@dataclass(frozen=True)
class _Groups:
    """The contiguous scales and zeros of a weight, if it has any by group of inputs."""

    scales: Tensor | None = None
    zeros: Tensor | None = None
    size: int = 0
    span: int = 0  # inputs that are summed before their scale is applied


def _values(weight: Weight) -> Tensor:
    match weight:
        case Int8Weight(values):
            known = values.dtype is torch.int8
        case Fp8Weight(values):
            known = values.dtype is torch.float8_e4m3fn
        case Int4Weight(values):
            known = values.dtype is torch.uint8
        case W8A8Weight():
            raise ValueError("experts cannot have W8A8 weights")
        case _:
            values, known = weight, weight.dtype in _DENSE_FORMATS
    checks.sizes("weight", values, 2)
    if not known or not values.is_cpu:
        raise ValueError(f"cannot pack a {values.dtype} weight on {values.device}")
    return values.contiguous()


def _groups(weight: Fp8Weight | Int4Weight, rows: int, inputs: int) -> _Groups:
    size = min(weight.group_size, inputs)
    if size < 1 or (size < inputs and size % GROUP_STEP):
        raise ValueError(f"group_size must be a multiple of {GROUP_STEP} or {inputs}, not {size}")
    count = -(-inputs // size)
    scales, zeros = weight.scales.to(torch.float32).contiguous(), None
    checks.matrix("scales", scales, rows, count)
    if isinstance(weight, Int4Weight):
        if inputs % 8:
            raise ValueError(f"a 4-bit weight's inputs must be a multiple of 8, not {inputs}")
        zeros = weight.zeros.contiguous()
        checks.matrix("zeros", zeros, rows, count, torch.uint8)
        if zeros.max() > 15:
            raise ValueError("zeros must be from 0 to 15")
    return _Groups(scales, zeros, size, math.gcd(size, _MAX_SPAN) if count > 1 else _MAX_SPAN)
