"""An activation on its own, for the gates that no matmul can take in."""

import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import Activation
from epd_kernels.triton import arithmetic
from epd_kernels.triton.launch import Launcher, aligned, ceil_div, ceil_pow2, grain

_TILE_ELEMENTS = 1024


@triton.jit(
    do_not_specialize=[
        "tokens",
        "x_token_stride",
        "x_head_stride",
        "factor_token_stride",
        "factor_head_stride",
    ]
)
def activate_kernel(
    x: tl.tensor,
    factor: tl.tensor,  # or None
    out: tl.tensor,
    tokens: tl.int32,
    x_token_stride: tl.int32,
    x_head_stride: tl.int32,
    factor_token_stride: tl.int32,
    factor_head_stride: tl.int32,
    ACTIVATION: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GRAIN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    token, head = (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64)
    mask = (token < tokens) & (columns < DIM)
    x += (token * x_token_stride + head * x_head_stride) * GRAIN
    y = arithmetic.activate(tl.load(x + columns, mask=mask).to(tl.float32), ACTIVATION)
    if factor is not None:
        factor += (token * factor_token_stride + head * factor_head_stride) * GRAIN
        y *= tl.load(factor + columns, mask=mask).to(tl.float32)
    tl.store(out + rows.to(tl.int64) * DIM + columns, y, mask=mask)


def activate(launch: Launcher, x: Tensor, activation: Activation, factor: Tensor | None) -> Tensor:
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape)
    x, x_strides = aligned(x)
    factor, factor_strides = (None, [0, 0]) if factor is None else aligned(factor)
    columns = min(ceil_pow2(dim), _TILE_ELEMENTS)
    rows = _TILE_ELEMENTS // columns
    launch(
        activate_kernel,
        (ceil_div(tokens * heads, rows), ceil_div(dim, columns)),
        x,
        factor,
        out,
        tokens,
        *x_strides,
        *factor_strides,
        ACTIVATION=activation,
        HEADS=heads,
        DIM=dim,
        GRAIN=grain(dim),
        ROWS=rows,
        COLUMNS=columns,
    )
    return out
