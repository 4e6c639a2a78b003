"""`ops.Kernels`, on the Triton kernels of this package."""

import torch
import triton
from torch import Tensor

from epd_kernels.ops import (
    Activation,
    Int8Weight,
    Linear,
    Logprobs,
    Norm,
    PagedBatch,
    PenaltyBatch,
    SamplingBatch,
    Weight,
)
from epd_kernels.triton.arithmetic import INTERPRETED
from epd_kernels.triton.launch import Launcher
from epd_kernels.triton.logprobs import logprobs
from epd_kernels.triton.matmul import ExactLinear
from epd_kernels.triton.norm import RowNorm
from epd_kernels.triton.paged_attention import paged_attention
from epd_kernels.triton.penalties import penalise
from epd_kernels.triton.rope import rope, rope_write_kv
from epd_kernels.triton.sampling import sample
from epd_kernels.triton.varlen_attention import varlen_attention
from epd_kernels.triton.vendor_matmul import VendorLinear


class TritonKernels:
    """Pass a `launcher` to do something else with each launch, such as compile it for a card."""

    name = "triton"
    numerics_version = 1

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        exact: bool,
        launcher: Launcher | None = None,
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(f"the triton kernels take bfloat16, float16 or float32, not {dtype}")
        if INTERPRETED and dtype == torch.bfloat16:
            raise ValueError("Triton's interpreter gets bfloat16 wrong; use float32 or float16")
        self._launch = launcher or Launcher.open(device)
        self.device = self._launch.device
        self.dtype = dtype
        self.exact = exact
        # The number of multiprocessors only moves work between programs, so it is left out.
        card = f"sm_{self._launch.capability} triton {triton.__version__}"
        self.device_class = "interpreter" if INTERPRETED else card

    def _own(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True).contiguous()

    def _linear(
        self,
        weight: Weight,
        bias: Tensor | None,
        activation: Activation | None,
        *,
        gated: bool,
        out_dtype: torch.dtype,
    ) -> Linear:
        bias = None if bias is None else self._own(bias)
        if isinstance(weight, Int8Weight):  # the vendor's library would need int8 activations too
            values, scales = weight.values.to(self.device), weight.scales.to(self.device)
        elif self.exact:
            values, scales = self._own(weight), None
        else:
            return VendorLinear(self._launch, self._own(weight), bias, activation, gated, out_dtype)
        return ExactLinear(
            self._launch,
            values,
            scales,
            bias,
            activation,
            gated=gated,
            dtype=self.dtype,
            out_dtype=out_dtype,
        )

    def linear(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        float32_output: bool = False,
    ) -> Linear:
        out_dtype = torch.float32 if float32_output else self.dtype
        return self._linear(weight, bias, activation, gated=False, out_dtype=out_dtype)

    def gated_linear(self, weight: Weight, bias: Tensor | None, activation: Activation) -> Linear:
        return self._linear(weight, bias, activation, gated=True, out_dtype=self.dtype)

    def rms_norm(self, weight: Tensor, eps: float) -> Norm:
        return RowNorm(self._launch, self._own(weight), None, eps)

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Norm:
        return RowNorm(self._launch, self._own(weight), self._own(bias), eps)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rope(self._launch, x, cos, sin)

    def rope_write_kv(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, pool: Tensor, slots: Tensor
    ) -> Tensor:
        return rope_write_kv(self._launch, q, k, v, cos, sin, pool, slots)

    def paged_attention(self, q: Tensor, pool: Tensor, batch: PagedBatch, scale: float) -> Tensor:
        return paged_attention(self._launch, q, pool, batch, scale)

    def varlen_attention(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, max_len: int, scale: float
    ) -> Tensor:
        return varlen_attention(self._launch, q, k, v, starts, max_len, scale)

    def penalise(self, logits: Tensor, batch: PenaltyBatch) -> Tensor:
        return penalise(self._launch, logits, batch)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return sample(self._launch, logits, batch)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        return logprobs(self._launch, logits, tokens, top)
