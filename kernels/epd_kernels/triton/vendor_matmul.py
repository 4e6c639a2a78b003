"""The matmul of `exact=False`: the vendor's library, and one kernel for all that follows it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import Activation
from epd_kernels.triton.arithmetic import activate
from epd_kernels.triton.launch import Launcher, aligned, ceil_div, ceil_pow2, grain

_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["tokens", "residual_stride", "add_residual"])
def epilogue_kernel(
    product: tl.tensor,  # [tokens, OUTPUTS], or twice as wide when gated
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    residual_stride: tl.int32,
    add_residual: tl.int32,
    OUTPUTS: tl.constexpr,
    GRAIN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < tokens) & (columns < OUTPUTS)
    product += rows * (2 * OUTPUTS if GATED else OUTPUTS) + columns
    y = activate(tl.load(product, mask=mask).to(tl.float32), ACTIVATION)
    if GATED:
        y *= tl.load(product + OUTPUTS, mask=mask).to(tl.float32)
    if add_residual:
        y += tl.load(residual + rows * residual_stride * GRAIN + columns, mask=mask).to(tl.float32)
    tl.store(out + rows * OUTPUTS + columns, y, mask=mask)


@dataclass(frozen=True)
class VendorLinear:
    launch: Launcher
    weight: Tensor
    bias: Tensor | None
    activation: Activation | None
    gated: bool
    out_dtype: torch.dtype

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        product = F.linear(x, self.weight, self.bias)
        if self.activation is None and residual is None:
            return product.to(self.out_dtype)
        tokens, outputs = len(x), len(self.weight) // (2 if self.gated else 1)
        out = x.new_empty((tokens, outputs), dtype=self.out_dtype)
        skip, (skip_stride,) = (out, [0]) if residual is None else aligned(residual)
        columns = min(ceil_pow2(outputs), _TILE_ELEMENTS)
        rows = _TILE_ELEMENTS // columns
        self.launch(
            epilogue_kernel,
            (ceil_div(tokens, rows), ceil_div(outputs, columns)),
            product,
            skip,
            out,
            tokens,
            skip_stride,
            int(residual is not None),
            OUTPUTS=outputs,
            GRAIN=grain(outputs),
            ACTIVATION=self.activation,
            GATED=self.gated,
            ROWS=rows,
            COLUMNS=columns,
        )
        return out
