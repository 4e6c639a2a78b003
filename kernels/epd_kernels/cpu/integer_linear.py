"""The linear layer of a `W8A8Weight`, laid out as csrc/integer_linear.c describes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from epd_kernels.cpu import _native, checks
from epd_kernels.cpu.layers import Resources
from epd_kernels.ops import ROTATION, Activation, W8A8Weight

_PANEL, _GROUP = 16, 64  # columns
_LANE_INPUTS = 4


class IntegerLinear:
    def __init__(
        self,
        resources: Resources,
        weight: W8A8Weight,
        bias: Tensor | None,
        activation: Activation | None,
        *,
        gated: bool,
    ) -> None:
        rows = checks.sizes("weight", weight.values, 2)[0]
        self._width = weight.inputs + -weight.inputs % ROTATION
        checks.matrix("weight", weight.values.contiguous(), rows, self._width, torch.int8)
        if rows == 0 or (gated and rows % 2):
            raise ValueError(f"a weight cannot have shape {[rows, weight.inputs]}")
        self._runtime, self._empty = resources.runtime, resources.results.empty
        self._inputs, self._outputs = weight.inputs, rows // 2 if gated else rows

        def by_column(name: str, vector: Tensor) -> Tensor:
            return _arrange(checks.own_vector(name, vector, rows)[:, None], gated=gated)

        values = _arrange(weight.values, gated=gated)
        groups = values.view(-1, _GROUP, self._width // _LANE_INPUTS, _LANE_INPUTS).transpose(1, 2)
        packed = resources.weights.allocate(values.numel()).view(torch.int8).view(groups.shape)
        self._tensors = (
            packed.copy_(groups),
            values.sum(1, dtype=torch.int32),
            by_column("scales", weight.scales),
            by_column("bias", weight.scales.new_zeros(rows) if bias is None else bias),
        )
        layout = (self._inputs, self._outputs, gated, checks.activation(activation))
        self._parameters = (*map(checks.address, self._tensors), *layout)

    @property
    def weight_bytes(self) -> int:
        return self._tensors[0].nbytes

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = checks.sizes("x", x, 2)[0]
        source = checks.matrix("x", x, rows, self._inputs)
        added = checks.residual(residual, rows, self._outputs)
        rounded, scales = (
            self._empty(rows, self._width // torch.float32.itemsize),
            self._empty(rows),
        )
        out = self._empty(rows, self._outputs)
        self._runtime.run(
            _native.integer_linear,
            *self._parameters,
            rows,
            *source,
            *added,
            rounded.data_ptr(),
            scales.data_ptr(),
            out.data_ptr(),
        )
        return out


def _arrange(rows: Tensor, *, gated: bool) -> Tensor:
    """Alternate panels of gate and value rows, and pad to whole groups."""
    if gated:
        halves = F.pad(rows.unflatten(0, (2, -1)), (0, 0, 0, -(len(rows) // 2) % _PANEL))
        rows = halves.unflatten(1, (-1, _PANEL)).transpose(0, 1).flatten(0, 2)
    return F.pad(rows, (0, 0, 0, -len(rows) % _GROUP)).contiguous()
