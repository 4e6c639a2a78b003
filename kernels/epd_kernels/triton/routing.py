"""Choosing a row's experts, and summing what they return."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import Routing
from epd_kernels.triton.launch import Launcher, aligned, ceil_div, ceil_pow2, grain
from epd_kernels.triton.ranking import NO_RANK, comparable, rank

_COMBINED_COLUMNS = 1024


@triton.jit(do_not_specialize=["logits_stride"])
def route_kernel(
    logits: tl.tensor,
    experts: tl.tensor,  # out [rows, K]
    weights: tl.tensor,  # out [rows, K]
    logits_stride: tl.int32,
    EXPERTS: tl.constexpr,
    GRAIN: tl.constexpr,
    LANES: tl.constexpr,
    K: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> None:
    row, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    logits += row * logits_stride * GRAIN
    x = tl.load(logits + numbers, mask=numbers < EXPERTS, other=float("-inf"))
    # No two ranks are equal, and the lanes past the last expert lose every tie.
    ranks = rank(comparable(x), numbers)
    for _ in range(K):
        ranks = tl.where(ranks == tl.max(ranks, 0), NO_RANK, ranks)
    chosen = ranks == NO_RANK

    shares = tl.exp(x - tl.max(x, 0))
    if RENORMALISE:
        shares = tl.where(chosen, shares, 0.0)
    places = row * K + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(experts + places, numbers, mask=chosen)
    tl.store(weights + places, shares / tl.sum(shares, 0), mask=chosen)


def route(launch: Launcher, logits: Tensor, k: int, *, renormalise: bool) -> Routing:
    rows, experts = logits.shape
    if not 1 <= k <= experts:
        raise ValueError(f"cannot choose {k} of {experts} experts")
    routing = Routing(logits.new_empty((rows, k), dtype=torch.int32), logits.new_empty((rows, k)))
    logits, (stride,) = aligned(logits)
    launch(
        route_kernel,
        (rows,),
        logits,
        routing.experts,
        routing.weights,
        stride,
        EXPERTS=experts,
        GRAIN=grain(experts),
        LANES=ceil_pow2(experts),
        K=k,
        RENORMALISE=renormalise,
        num_warps=1,  # whose reductions need no barrier
    )
    return routing


@triton.jit(
    do_not_specialize=["weights", "row_stride", "choice_stride", "residual_stride", "add_residual"]
)
def combine_kernel(
    outputs: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    row_stride: tl.int32,
    choice_stride: tl.int32,
    residual_stride: tl.int32,
    add_residual: tl.int32,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    GRAIN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    outputs += row * row_stride * GRAIN + columns
    total = tl.full((COLUMNS,), 0.0, tl.float32)
    for choice in tl.static_range(K):
        output = tl.load(outputs + choice * choice_stride * GRAIN, mask=inside).to(tl.float32)
        total = tl.fma(output, tl.load(weights + row * K + choice), total)
    if add_residual:
        skip = tl.load(residual + row * residual_stride * GRAIN + columns, mask=inside)
        total += skip.to(tl.float32)
    tl.store(out + row * WIDTH + columns, total, mask=inside)


def combine(launch: Launcher, outputs: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    rows, k, width = outputs.shape
    out = outputs.new_empty((rows, width))
    outputs, strides = aligned(outputs)
    skip, (skip_stride,) = (out, [0]) if residual is None else aligned(residual)
    launch(
        combine_kernel,
        (rows, ceil_div(width, _COMBINED_COLUMNS)),
        outputs,
        weights.contiguous(),
        skip,
        out,
        *strides,
        skip_stride,
        int(residual is not None),
        K=k,
        WIDTH=width,
        GRAIN=grain(width),
        COLUMNS=_COMBINED_COLUMNS,
    )
    return out
