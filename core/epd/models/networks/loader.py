"""Builds layers from a checkpoint's tensors.

A network names a projection and its size, and gets a layer. It never sees the matrix, so it is
the same code however that is stored, rounded or divided.
"""

import torch
from torch import Tensor

from epd.errors import StartupError
from epd.models.networks.weights import Weights
from epd.settings import Quantization
from epd_kernels.ops import Activation, GroupedLinear, Kernels, Linear, Norm, Weight
from epd_kernels.quantization import to_fp8, to_int8

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}

_ROUNDINGS = {"int8": to_int8, "fp8": to_fp8}


def activation(name: str) -> Activation:
    """The kernels' name for a config's `hidden_act`."""
    if name not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


class Loader:
    """An activation, `act`, is spelt as a config's `hidden_act` is."""

    def __init__(
        self, weights: Weights, kernels: Kernels, quantization: Quantization = "none"
    ) -> None:
        self.weights = weights
        self.kernels = kernels
        self._quantization = quantization

    def unquantised(self) -> "Loader":
        """Rounds nothing as it loads, for small projections that much depends on."""
        return Loader(self.weights, self.kernels)

    def linear(
        self,
        prefix: str,
        inputs: int | tuple[int, ...],
        act: str | None = None,
        /,
        **outputs: int,
    ) -> Linear:
        """The named projections of one input, side by side. A convolution's input is a shape."""
        weight, bias = self._stacked(prefix, inputs, outputs)
        return self.kernels.linear(weight, bias, activation(act) if act else None)

    def gated_linear(self, prefix: str, inputs: int, act: str, /, **outputs: int) -> Linear:
        """`outputs` names the gate and then the value."""
        weight, bias = self._stacked(prefix, inputs, outputs)
        return self.kernels.gated_linear(weight, bias, activation(act))

    def output_head(self, name: str, vocabulary: int, hidden: int) -> Linear:
        weight = self._weight(self.weights.tensor(name, vocabulary, hidden))
        return self.kernels.linear(weight, float32_output=True)

    def router(self, name: str, experts: int, hidden: int) -> Linear:
        return self.unquantised().output_head(f"{name}.weight", experts, hidden)

    def experts(
        self, prefix: str, count: int, hidden: int, inner: int, act: str
    ) -> tuple[GroupedLinear, GroupedLinear]:
        """The gated projection of every expert, and then the one back down."""
        read = self.weights.tensor
        if f"{prefix}.gate_up_proj" not in self.weights:
            ups = [
                self._stacked(f"{prefix}.{n}", hidden, {"gate_proj": inner, "up_proj": inner})[0]
                for n in range(count)
            ]
            downs = [
                self._stacked(f"{prefix}.{n}", inner, {"down_proj": hidden})[0]
                for n in range(count)
            ]
        else:
            names = f"{prefix}.gate_up_proj", f"{prefix}.down_proj"
            shapes = (count, 2 * inner, hidden), (count, hidden, inner)
            plain = tuple(map(self.weights.shape, names)) == shapes
            ups, downs = (
                [
                    self._weight(matrix.contiguous())
                    for matrix in (read(name, e, o, i) if plain else read(name, e, i, o).mT)
                ]
                for name, (e, o, i) in zip(names, shapes, strict=True)
            )
        return self.kernels.grouped_linear(ups, activation(act)), self.kernels.grouped_linear(downs)

    def rms_norm(self, name: str, width: int, eps: float, *, offset: float = 0.0) -> Norm:
        """Its weight is the stored one plus `offset`."""
        stored = self.weights.tensor(f"{name}.weight", width)
        return self.kernels.rms_norm(stored.float() + offset if offset else stored, eps)

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        weight, bias = (self.weights.tensor(f"{name}.{part}", width) for part in ("weight", "bias"))
        return self.kernels.layer_norm(weight, bias, eps)

    def floats(self, name: str, *shape: int) -> Tensor:
        """A small tensor, on the device and in float32."""
        return self.weights.tensor(name, *shape).to(self.kernels.device, torch.float32, copy=True)

    def table(self, name: str, *shape: int) -> Tensor:
        """Rows to look up, on the device and in the activations' type."""
        stored = self.weights.tensor(name, *shape)
        return stored.to(self.kernels.device, self.kernels.dtype, copy=True)

    def narrow_table(self, name: str, *shape: int) -> Tensor:
        """A large `table`, which keeps its stored type if that is the narrower."""
        stored = self.weights.tensor(name, *shape)
        narrowest = min(stored.dtype, self.kernels.dtype, key=lambda dtype: dtype.itemsize)
        return stored.to(self.kernels.device, narrowest, copy=True)

    def _stacked(
        self, prefix: str, inputs: int | tuple[int, ...], outputs: dict[str, int]
    ) -> tuple[Weight, Tensor | None]:
        read, shape = self.weights.tensor, inputs if isinstance(inputs, tuple) else (inputs,)
        sizes = {f"{prefix}.{name}": size for name, size in outputs.items()}
        matrix = torch.cat([read(f"{name}.weight", size, *shape) for name, size in sizes.items()])
        bias = None
        if any(f"{name}.bias" in self.weights for name in sizes):
            bias = torch.cat([read(f"{name}.bias", size) for name, size in sizes.items()])
        return self._weight(matrix.flatten(1)), bias

    def _weight(self, matrix: Tensor) -> Weight:
        rounding = _ROUNDINGS.get(self._quantization)
        return rounding(matrix.to(self.kernels.device)) if rounding else matrix
