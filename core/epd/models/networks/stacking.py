"""Makes one layer of several matrices that read the same input.

That is one call of a kernel if they are stored alike, as they nearly always are. A quantised
checkpoint may leave one of them out, or order its inputs otherwise. Then each has its own call.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from epd.models.networks.matrices import Matrix
from epd_kernels.ops import Activation, GroupedLinear, Kernels, Linear

Update = Callable[[Tensor, Tensor], Tensor]
"""Changes a layer's sums, given its input, as a LoRA adapter does.

The activation then runs apart from the sums, which wait for it in float32 as they would within
one kernel. So a row that the update leaves alone keeps its bits.
"""


def linear(
    kernels: Kernels,
    matrices: Sequence[Matrix],
    bias: Tensor | None = None,
    activation: Activation | None = None,
    *,
    float32_output: bool = False,
    update: Update | None = None,
) -> Linear:
    if update:
        base = linear(kernels, matrices, bias, float32_output=float32_output or bool(activation))
        return _updated(kernels, base, update, activation)
    if whole := _stack(matrices):
        layer = kernels.linear(whole.weight, bias, activation, float32_output=float32_output)
        return _reordered(layer, whole.columns, kernels)
    widths = [matrix.outputs for matrix in matrices]
    layers = [
        linear(kernels, [matrix], its_bias, activation, float32_output=float32_output)
        for matrix, its_bias in zip(matrices, _split(bias, widths, 0), strict=True)
    ]

    def side_by_side(x: Tensor, residual: Tensor | None = None) -> Tensor:
        pairs = zip(layers, _split(residual, widths, 1), strict=True)
        return torch.cat([layer(x, its_residual) for layer, its_residual in pairs], dim=1)

    return side_by_side


def gated_linear(
    kernels: Kernels,
    matrices: Sequence[Matrix],
    bias: Tensor | None,
    activation: Activation,
    update: Update | None = None,
) -> Linear:
    """`matrices` are the gate's and the value's, or one with both."""
    whole = _stack(matrices)
    if whole and not update:
        layer = kernels.gated_linear(whole.weight, bias, activation)
        return _reordered(layer, whole.columns, kernels)
    parts = [whole] if whole else matrices
    both = linear(kernels, parts, bias, float32_output=bool(whole), update=update)

    def gated(x: Tensor, residual: Tensor | None = None) -> Tensor:
        gate, value = both(x)[:, None].chunk(2, dim=2)
        y = kernels.activate(gate, activation, value)[:, 0].to(x.dtype)
        return y if residual is None else y + residual

    return gated


def gated_experts(
    kernels: Kernels, pairs: Sequence[Sequence[Matrix]], activation: Activation
) -> GroupedLinear:
    """`pairs` has each expert's gate and value."""
    stacked = [whole for pair in pairs if (whole := _stack(pair))]
    if len(stacked) == len(pairs):
        return experts(kernels, stacked, activation)
    gates, values = (experts(kernels, matrices) for matrices in zip(*pairs, strict=True))
    return lambda x, experts: kernels.activate(gates(x, experts), activation, values(x, experts))


def experts(
    kernels: Kernels, matrices: Sequence[Matrix], gate_activation: Activation | None = None
) -> GroupedLinear:
    if any(_format(matrix) != _format(matrices[0]) for matrix in matrices):
        return _mixed_experts(kernels, matrices, gate_activation)
    layer = kernels.grouped_linear([matrix.weight for matrix in matrices], gate_activation)
    orders = [matrix.columns for matrix in matrices if matrix.columns is not None]
    if not orders:
        return layer
    columns = torch.stack(orders).to(kernels.device)  # [experts, inputs]
    return lambda x, experts: layer(x.gather(2, columns[experts]), experts)


def _updated(
    kernels: Kernels, base: Linear, update: Update, activation: Activation | None
) -> Linear:
    def updated(x: Tensor, residual: Tensor | None = None) -> Tensor:
        if activation is None:
            return update(x, base(x, residual))
        y = kernels.activate(update(x, base(x))[:, None], activation)[:, 0].to(x.dtype)
        return y if residual is None else y + residual

    return updated


def _mixed_experts(
    kernels: Kernels, matrices: Sequence[Matrix], gate_activation: Activation | None
) -> GroupedLinear:
    """Every row runs through those of the first one's format and through the rest, and keeps one.

    Picking out the rows of each would need their number on the host.
    """
    sides: tuple[list[Matrix], list[Matrix]] = [], []
    places = []  # each expert's side, and its number there
    for matrix in matrices:
        side = int(_format(matrix) != _format(matrices[0]))
        places.append((side, len(sides[side])))
        sides[side].append(matrix)
    first, rest = (experts(kernels, side, gate_activation) for side in sides)
    table = torch.tensor(places, dtype=torch.int32, device=kernels.device)

    def mixed(x: Tensor, experts: Tensor) -> Tensor:
        in_rest, number = table[experts].unbind(2)
        results = rest(x, number * in_rest), first(x, number * (1 - in_rest))
        return torch.where(in_rest[:, :, None].bool(), *results)

    return mixed


def _stack(matrices: Sequence[Matrix]) -> Matrix | None:
    first, *others = matrices
    if not others:
        return first
    if any(_format(other) != _format(first) or not _same_order(first, other) for other in others):
        return None
    weights: list[Any] = [matrix.weight for matrix in matrices]
    outputs = sum(matrix.outputs for matrix in matrices)
    if isinstance(first.weight, Tensor):
        return Matrix(torch.cat(weights), outputs)
    fields: dict[str, Any] = {
        name: torch.cat([getattr(weight, name) for weight in weights])
        for name, value in vars(first.weight).items()
        if isinstance(value, Tensor)
    }
    return Matrix(replace(first.weight, **fields), outputs, first.columns)


def _format(matrix: Matrix) -> tuple[type, int | None, bool]:
    group_size = getattr(matrix.weight, "group_size", None)
    return type(matrix.weight), group_size, matrix.columns is None


def _same_order(a: Matrix, b: Matrix) -> bool:
    return a.columns is None or b.columns is None or torch.equal(a.columns, b.columns)


def _reordered(layer: Linear, columns: Tensor | None, kernels: Kernels) -> Linear:
    if columns is None:
        return layer
    order = columns.to(kernels.device)

    def reordered(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return layer(x.index_select(1, order), residual)

    return reordered


def _split(tensor: Tensor | None, sizes: list[int], dim: int) -> Sequence[Tensor | None]:
    return [None] * len(sizes) if tensor is None else tensor.split_with_sizes(sizes, dim)
