"""RMS and layer normalisation. A layer has one binary, which treats every row alike."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.triton.launch import Launcher, aligned, ceil_div, ceil_pow2, grain

_TILE_ELEMENTS = 4096


@triton.jit(do_not_specialize=["tokens", "x_stride"])
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,  # None for RMS normalisation
    out: tl.tensor,
    tokens: tl.int32,
    x_stride: tl.int32,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    GRAIN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (rows < tokens) & (columns < WIDTH)
    y = tl.load(x + rows * x_stride * GRAIN + columns, mask=mask, other=0.0).to(tl.float32)
    gain = tl.load(weight + columns, mask=columns < WIDTH).to(tl.float32)
    if bias is not None:
        y = tl.where(mask, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 1) / WIDTH + eps)[:, None] * gain
    if bias is not None:
        y += tl.load(bias + columns, mask=columns < WIDTH).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, y, mask=mask)


@dataclass(frozen=True)
class RowNorm:
    launch: Launcher
    weight: Tensor
    bias: Tensor | None  # with a bias, the mean is subtracted too
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        tokens, width = x.shape
        if width != self.weight.shape[0]:
            raise ValueError(f"this layer takes {len(self.weight)} inputs, not {width}")
        out = x.new_empty((tokens, width))
        x, (x_stride,) = aligned(x)
        columns = ceil_pow2(width)
        rows = max(1, _TILE_ELEMENTS // columns)
        self.launch(
            norm_kernel,
            (ceil_div(tokens, rows),),
            x,
            self.weight,
            self.bias,
            out,
            tokens,
            x_stride,
            self.eps,
            WIDTH=width,
            GRAIN=grain(width),
            ROWS=rows,
            COLUMNS=columns,
            num_warps=8 if columns <= 8192 else 16,
        )
        return out
