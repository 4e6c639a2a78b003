"""Builds layers from a checkpoint's tensors.

A network names a projection and its size, and gets a layer. It never sees the matrix, so it is
the same code however that is stored, rounded or divided.

A size that is a number is whole on every rank. One that is a `Split`, as of heads, is this rank's.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from epd.errors import StartupError
from epd.models.language import OUTPUT_HEAD
from epd.models.networks import stacking
from epd.models.networks.group import Alone, Group, between_gathers, take
from epd.models.networks.lora import Adapters, LowRank
from epd.models.networks.matrices import Matrix, read_fused, read_matrix
from epd.models.networks.weights import Weights
from epd.models.shards import Split
from epd.settings import Quantization, VisionQuantization
from epd_kernels.ops import Activation, GroupedLinear, Kernels, Linear, Norm, Weight
from epd_kernels.quantization import to_fp8, to_int8, to_w8a8

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}

_Rounding = Quantization | Literal["w8a8"]
# Each with the flag that asks for it.
_ROUNDINGS: dict[_Rounding, tuple[Callable[[Tensor], Weight], str]] = {
    "int8": (to_int8, "--quantization int8"),
    "fp8": (to_fp8, "--quantization fp8"),
    "w8a8": (to_w8a8, "--vision-quantization int8"),
}


def activation(name: str) -> Activation:
    """The kernels' name for a config's `hidden_act`."""
    if name not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


class Loader:
    """An activation, `act`, is spelt as a config's `hidden_act` is."""

    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        quantization: _Rounding = "none",
        *,
        group: Group | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self.weights = weights
        self.kernels = kernels
        self.group = group or Alone()
        self.shard = self.group.shard
        self._quantization = quantization
        self._adapters = adapters

    @classmethod
    def for_tower(
        cls, weights: Weights, kernels: Kernels, quantization: VisionQuantization
    ) -> "Loader":
        """A tower is bound by arithmetic, so it gains only if its activations are rounded too."""
        return cls(weights, kernels, "w8a8" if quantization == "int8" else "none")

    def unquantised(self) -> "Loader":
        """Rounds nothing as it loads, for small projections that much depends on, as of pixels."""
        return Loader(self.weights, self.kernels, group=self.group, adapters=self._adapters)

    def linear(
        self,
        prefix: str,
        inputs: int | Split | tuple[int, ...],
        act: str | None = None,
        /,
        **outputs: int | Split,
    ) -> Linear:
        """The named projections of one input, side by side. A convolution's input is a shape."""
        shape = (inputs.total,) if isinstance(inputs, Split) else inputs
        shape = shape if isinstance(shape, tuple) else (shape,)
        rows, gathered = self._rows(outputs)
        matrices, bias = self._projections(prefix, shape, rows)
        update, kind = self._update(prefix, shape[0], rows), activation(act) if act else None
        layer = stacking.linear(self.kernels, matrices, bias, kind, update=update)
        return between_gathers(
            self.group, layer, inputs if isinstance(inputs, Split) else None, gathered
        )

    def gated_linear(self, prefix: str, inputs: int, act: str, /, **outputs: int) -> Linear:
        """`outputs` names the gate and then the value."""
        (inner,) = set(outputs.values())
        rows = self.shard.rows(inner)
        both = dict.fromkeys(outputs, rows)
        matrices, bias = self._projections(prefix, (inputs,), both)
        update = self._update(prefix, inputs, both)
        layer = stacking.gated_linear(self.kernels, matrices, bias, activation(act), update)
        return between_gathers(self.group, layer, None, rows)

    def output_head(self, name: str, vocabulary: int, hidden: int) -> Linear:
        rows = self.shard.rows(vocabulary)
        matrix = self._matrix(name, rows, hidden)
        update = self._update("", hidden, {OUTPUT_HEAD: rows})
        layer = stacking.linear(self.kernels, [matrix], float32_output=True, update=update)
        return between_gathers(self.group, layer, None, rows)

    def router(self, name: str, experts: int, hidden: int) -> Linear:
        """Whole on every rank, since computing its few rows is quicker than gathering them."""
        matrix = read_matrix(self.weights, f"{name}.weight", experts, (hidden,))
        update = self._update("", hidden, {name: self.shard.whole(experts)})
        return stacking.linear(self.kernels, [matrix], float32_output=True, update=update)

    def experts(
        self, prefix: str, count: int, hidden: int, inner: int, act: str
    ) -> tuple[GroupedLinear, GroupedLinear]:
        """The gated projection of every expert, and then the one back down.

        Each reads a whole input, and makes only this rank's `Shard.rows` of its outputs.
        They may be stored singly or fused, and fused ones either way round.
        """
        kernels, gate = self.kernels, activation(act)
        with self.weights.kept_open():
            if f"{prefix}.0.down_proj.weight" not in self.weights:
                ups, downs = self._fused_experts(prefix, count, hidden, inner)
                return stacking.experts(kernels, ups, gate), stacking.experts(kernels, downs)

            def each(name: str, outputs: int, inputs: int) -> list[Matrix]:
                rows = self.shard.rows(outputs)
                names = (f"{prefix}.{expert}.{name}.weight" for expert in range(count))
                return [self._matrix(name, rows, inputs) for name in names]

            gates, values = each("gate_proj", inner, hidden), each("up_proj", inner, hidden)
            return (
                stacking.gated_experts(kernels, list(zip(gates, values, strict=True)), gate),
                stacking.experts(kernels, each("down_proj", hidden, inner)),
            )

    def rms_norm(self, name: str, width: int, eps: float, *, offset: float = 0.0) -> Norm:
        """Its weight is the stored one plus `offset`."""
        stored = self.weights.tensor(f"{name}.weight", width)
        return self.kernels.rms_norm(stored.float() + offset if offset else stored, eps)

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        weight, bias = (self.weights.tensor(f"{name}.{part}", width) for part in ("weight", "bias"))
        return self.kernels.layer_norm(weight, bias, eps)

    def floats(self, name: str, rows: int | Split, *shape: int) -> Tensor:
        """A small tensor, on the device and in float32."""
        rows = rows if isinstance(rows, Split) else self.shard.whole(rows)
        stored = take(self.weights.tensor(name, rows.total, *shape), rows)
        return stored.to(self.kernels.device, torch.float32, copy=True)

    def table(self, name: str, *shape: int) -> Tensor:
        """Rows to look up, on the device and in the activations' type."""
        stored = self.weights.tensor(name, *shape)
        return stored.to(self.kernels.device, self.kernels.dtype, copy=True)

    def narrow_table(self, name: str, *shape: int) -> Tensor:
        """A large `table`, which keeps its stored type if that is the narrower."""
        stored = self.weights.tensor(name, *shape)
        narrowest = min(stored.dtype, self.kernels.dtype, key=lambda dtype: dtype.itemsize)
        return stored.to(self.kernels.device, narrowest, copy=True)

    def _rows(self, outputs: dict[str, int | Split]) -> tuple[dict[str, Split], Split | None]:
        """This rank's rows of each projection, and how the result is divided if it must be whole.

        Several whole results would have to be sorted once gathered, so each rank computes them.
        """
        (first, size), *others = outputs.items()
        if isinstance(size, int) and not others:
            return {first: self.shard.rows(size)}, self.shard.rows(size)
        whole = self.shard.whole
        return {n: whole(s) if isinstance(s, int) else s for n, s in outputs.items()}, None

    def _projections(
        self, prefix: str, inputs: tuple[int, ...], outputs: dict[str, Split]
    ) -> tuple[list[Matrix], Tensor | None]:
        read, named = self.weights.tensor, [(f"{prefix}.{n}", rows) for n, rows in outputs.items()]
        matrices = [self._matrix(f"{name}.weight", rows, *inputs) for name, rows in named]
        bias = None
        if any(f"{name}.bias" in self.weights for name, _ in named):
            bias = torch.cat([take(read(f"{name}.bias", rows.total), rows) for name, rows in named])
        return matrices, bias

    def _update(self, prefix: str, inputs: int, outputs: dict[str, Split]) -> LowRank | None:
        """What LoRA adapters add to these projections, if any changes them."""
        modules = {f"{prefix}.{name}" if prefix else name: rows for name, rows in outputs.items()}
        return self._adapters.low_rank(modules, inputs) if self._adapters else None

    def _fused_experts(
        self, prefix: str, count: int, hidden: int, inner: int
    ) -> tuple[list[Matrix], list[Matrix]]:
        up, down = f"{prefix}.gate_up_proj", f"{prefix}.down_proj"
        # A square matrix does not show which way round it is, but the two are never both square.
        telling, turned = (down, (inner, hidden)) if inner != hidden else (up, (hidden, 2 * inner))
        transposed = telling in self.weights and self.weights.shape(telling)[1:] == turned

        def read(name: str, outputs: Split, inputs: int) -> list[Matrix]:
            stored = read_fused(self.weights, name, count, outputs, inputs, transposed=transposed)
            return [self._rounded(name, matrix) for matrix in stored]

        gates = self.shard.rows(inner)
        return read(up, gates.then(gates), hidden), read(down, self.shard.rows(hidden), inner)

    def _matrix(self, name: str, outputs: Split, *inputs: int) -> Matrix:
        return self._rounded(name, read_matrix(self.weights, name, outputs, inputs))

    def _rounded(self, name: str, matrix: Matrix) -> Matrix:
        if self._quantization == "none":
            return matrix
        rounding, flag = _ROUNDINGS[self._quantization]
        if not isinstance(matrix.weight, Tensor):
            raise StartupError(
                f"{flag} is for checkpoints that are not quantised, and this one's {name} is. "
                "Leave the flag out to run it as it was published"
            )
        return Matrix(rounding(matrix.weight.to(self.kernels.device)), matrix.outputs)
