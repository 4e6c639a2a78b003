"""Builds layers from a checkpoint's tensors.

A network names a projection and its size, and gets a layer. It never sees the matrix, so it is
the same code however that is stored, rounded or divided.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from epd.errors import StartupError
from epd.models.networks import stacking
from epd.models.networks.matrices import Matrix, read_fused, read_matrix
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

_ROUNDINGS: dict[Quantization, Callable[[Tensor], Weight]] = {"int8": to_int8, "fp8": to_fp8}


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
        matrices, bias = self._projections(prefix, inputs, outputs)
        return stacking.linear(self.kernels, matrices, bias, activation(act) if act else None)

    def gated_linear(self, prefix: str, inputs: int, act: str, /, **outputs: int) -> Linear:
        """`outputs` names the gate and then the value."""
        matrices, bias = self._projections(prefix, inputs, outputs)
        return stacking.gated_linear(self.kernels, matrices, bias, activation(act))

    def output_head(self, name: str, vocabulary: int, hidden: int) -> Linear:
        matrix = self._matrix(name, vocabulary, hidden)
        return stacking.linear(self.kernels, [matrix], float32_output=True)

    def router(self, name: str, experts: int, hidden: int) -> Linear:
        return self.unquantised().output_head(f"{name}.weight", experts, hidden)

    def experts(
        self, prefix: str, count: int, hidden: int, inner: int, act: str
    ) -> tuple[GroupedLinear, GroupedLinear]:
        """The gated projection of every expert, and then the one back down.

        They may be stored singly or fused, and fused ones either way round.
        """
        kernels, gate = self.kernels, activation(act)
        with self.weights.kept_open():
            if f"{prefix}.0.down_proj.weight" not in self.weights:
                ups, downs = self._fused_experts(prefix, count, hidden, inner)
                return stacking.experts(kernels, ups, gate), stacking.experts(kernels, downs)

            def each(name: str, outputs: int, inputs: int) -> list[Matrix]:
                names = (f"{prefix}.{expert}.{name}.weight" for expert in range(count))
                return [self._matrix(name, outputs, inputs) for name in names]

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

    def _projections(
        self, prefix: str, inputs: int | tuple[int, ...], outputs: dict[str, int]
    ) -> tuple[list[Matrix], Tensor | None]:
        read, shape = self.weights.tensor, inputs if isinstance(inputs, tuple) else (inputs,)
        sizes = {f"{prefix}.{name}": size for name, size in outputs.items()}
        matrices = [self._matrix(f"{name}.weight", size, *shape) for name, size in sizes.items()]
        bias = None
        if any(f"{name}.bias" in self.weights for name in sizes):
            bias = torch.cat([read(f"{name}.bias", size) for name, size in sizes.items()])
        return matrices, bias

    def _fused_experts(
        self, prefix: str, count: int, hidden: int, inner: int
    ) -> tuple[list[Matrix], list[Matrix]]:
        up, down = f"{prefix}.gate_up_proj", f"{prefix}.down_proj"
        # A square matrix does not show which way round it is, but the two are never both square.
        telling, turned = (down, (inner, hidden)) if inner != hidden else (up, (hidden, 2 * inner))
        transposed = telling in self.weights and self.weights.shape(telling)[1:] == turned

        def read(name: str, outputs: int, inputs: int) -> list[Matrix]:
            stored = read_fused(self.weights, name, count, outputs, inputs, transposed=transposed)
            return [self._rounded(name, matrix) for matrix in stored]

        return read(up, 2 * inner, hidden), read(down, hidden, inner)

    def _matrix(self, name: str, outputs: int, *inputs: int) -> Matrix:
        return self._rounded(name, read_matrix(self.weights, name, outputs, inputs))

    def _rounded(self, name: str, matrix: Matrix) -> Matrix:
        if self._quantization == "none":
            return matrix
        if not isinstance(matrix.weight, Tensor):
            raise StartupError(
                f"--quantization {self._quantization} is for checkpoints that are not quantised, "
                f"and this one's {name} is. Leave the flag out to run it as it was published"
            )
        rounding = _ROUNDINGS[self._quantization]
        return Matrix(rounding(matrix.weight.to(self.kernels.device)), matrix.outputs)
