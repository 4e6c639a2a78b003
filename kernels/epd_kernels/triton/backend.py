"""`ops.Kernels`, on the Triton kernels of this package."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from epd_kernels.ops import (
    Activation,
    DeltaGates,
    GroupedLinear,
    Linear,
    Logprobs,
    Norm,
    PagedBatch,
    PenaltyBatch,
    Plans,
    Routing,
    SamplingBatch,
    StateBatch,
    W8A8Weight,
    Weight,
)
from epd_kernels.triton.activation import activate
from epd_kernels.triton.arithmetic import INTERPRETED
from epd_kernels.triton.causal_conv import causal_conv
from epd_kernels.triton.delta_rule import delta_rule
from epd_kernels.triton.grouped_matmul import ExactGroupedLinear
from epd_kernels.triton.integer_matmul import IntegerLinear
from epd_kernels.triton.launch import Launcher
from epd_kernels.triton.logprobs import logprobs
from epd_kernels.triton.matmul import ExactLinear
from epd_kernels.triton.norm import RowNorm
from epd_kernels.triton.paged_attention import paged_attention
from epd_kernels.triton.penalties import penalise
from epd_kernels.triton.rope import rope, rope_write_kv
from epd_kernels.triton.routing import combine, route
from epd_kernels.triton.sampling import sample
from epd_kernels.triton.tiles import tiles_for
from epd_kernels.triton.varlen_attention import varlen_attention
from epd_kernels.triton.vendor_matmul import VendorLinear
from epd_kernels.triton.weights import PackedWeights, pack


class TritonKernels:
    """Pass a `launcher` to do something else with each launch, such as compile it for a card."""

    name = "triton"
    numerics_version = 2
    key_lanes = 1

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

    def _pack(self, weights: Sequence[Weight], *, gated: bool) -> PackedWeights:
        tiles = tiles_for(self._launch.capability, self.dtype)
        # Or later, smaller weights would settle in freed temporaries, and strand the rest of them.
        torch.cuda.empty_cache()
        packed = pack(weights, tiles, self.device, self.dtype, gated=gated)
        torch.cuda.empty_cache()
        return packed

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
        if isinstance(weight, W8A8Weight):
            return IntegerLinear(
                self._launch, weight, bias, activation, gated=gated, out_dtype=out_dtype
            )
        # The vendor's library takes narrow weights only with narrow activations.
        if not self.exact and isinstance(weight, Tensor):
            return VendorLinear(self._launch, self._own(weight), bias, activation, gated, out_dtype)
        packed = self._pack([weight], gated=gated)
        return ExactLinear(
            self._launch, packed, bias, activation, dtype=self.dtype, out_dtype=out_dtype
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

    def grouped_linear(
        self, weights: Sequence[Weight], gate_activation: Activation | None = None
    ) -> GroupedLinear:
        packed = self._pack(weights, gated=gate_activation is not None)
        return ExactGroupedLinear(self._launch, packed, gate_activation, self.dtype)

    def route(self, logits: Tensor, k: int, *, renormalise: bool) -> Routing:
        return route(self._launch, logits, k, renormalise=renormalise)

    def combine(self, outputs: Tensor, weights: Tensor, residual: Tensor | None = None) -> Tensor:
        return combine(self._launch, outputs, weights, residual)

    def activate(self, x: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
        return activate(self._launch, x, activation, factor)

    def rms_norm(self, weight: Tensor, eps: float) -> Norm:
        # In 16 bits, a gain of 1 + w would lose most of a small w.
        gain = weight.to(self.device, torch.float32, copy=True).contiguous()
        return RowNorm(self._launch, gain, None, eps)

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Norm:
        return RowNorm(self._launch, self._own(weight), self._own(bias), eps)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rope(self._launch, x, cos, sin)

    def rope_write_kv(
        self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, pool: Tensor, slots: Tensor
    ) -> Tensor:
        return rope_write_kv(self._launch, q, k, v, cos, sin, pool, slots)

    def paged_attention(
        self,
        q: Tensor,
        pool: Tensor,
        batch: PagedBatch,
        scale: float,
        *,
        window: int | None = None,
        last_visible: Tensor | None = None,
        plans: Plans | None = None,
    ) -> Tensor:
        plans = {} if plans is None else plans
        return paged_attention(self._launch, q, pool, batch, scale, window, last_visible, plans)

    def varlen_attention(
        self, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, max_len: int, scale: float
    ) -> Tensor:
        return varlen_attention(self._launch, q, k, v, starts, max_len, scale)

    def causal_conv(self, x: Tensor, taps: Tensor, states: Tensor, batch: StateBatch) -> Tensor:
        return causal_conv(self._launch, x, taps, states, batch)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, gates: DeltaGates, states: Tensor, batch: StateBatch
    ) -> Tensor:
        return delta_rule(self._launch, q, k, v, gates, states, batch)

    def penalise(self, logits: Tensor, batch: PenaltyBatch) -> Tensor:
        return penalise(self._launch, logits, batch)

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return sample(self._launch, logits, batch)

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> Logprobs:
        return logprobs(self._launch, logits, tokens, top)
