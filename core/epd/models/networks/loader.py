"""Builds layers from a checkpoint's tensors.

A network names a projection and its size, and gets a layer. It never sees the matrix, so it is
the same code however that is stored, rounded or divided.
"""

import torch
from torch import Tensor

from epd.errors import StartupError
from epd.models.networks.weights import Weights
from epd.settings import Quantization
from epd_kernels.ops import Activation, Kernels, Linear, Norm, Weight
from epd_kernels.quantization import to_int8

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


class Loader:
    """An `activation` is spelt as a config's `hidden_act` is."""

    def __init__(
        self, weights: Weights, kernels: Kernels, quantization: Quantization = "none"
    ) -> None:
        self.weights = weights
        self.kernels = kernels
        self._quantization = quantization

    def linear(
        self,
        prefix: str,
        inputs: int | tuple[int, ...],
        activation: str | None = None,
        /,
        **outputs: int,
    ) -> Linear:
        """The named projections of one input, side by side. A convolution's input is a shape."""
        weight, bias = self._stacked(prefix, inputs, outputs)
        return self.kernels.linear(weight, bias, _activation(activation) if activation else None)

    def gated_linear(self, prefix: str, inputs: int, activation: str, /, **outputs: int) -> Linear:
        """`outputs` names the gate and then the value."""
        weight, bias = self._stacked(prefix, inputs, outputs)
        return self.kernels.gated_linear(weight, bias, _activation(activation))

    def output_head(self, name: str, vocabulary: int, hidden: int) -> Linear:
        weight = self._weight(self.weights.tensor(name, vocabulary, hidden))
        return self.kernels.linear(weight, float32_output=True)

    def rms_norm(self, name: str, width: int, eps: float) -> Norm:
        return self.kernels.rms_norm(self.weights.tensor(f"{name}.weight", width), eps)

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        weight, bias = (self.weights.tensor(f"{name}.{part}", width) for part in ("weight", "bias"))
        return self.kernels.layer_norm(weight, bias, eps)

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
        return to_int8(matrix.to(self.kernels.device)) if self._quantization == "int8" else matrix


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]
