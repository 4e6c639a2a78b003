"""Attention within segments, for vision towers. Steps count from a segment's own first token."""

import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.triton.launch import Launcher, aligned, ceil_div, grain
from epd_kernels.triton.softmax import (
    LOG2_E,
    MAX_VALUE_DIM,
    attend,
    empty_state,
    head_shape,
    load_heads,
    store_result,
)
from epd_kernels.triton.tiles import tiles_for


@triton.jit(
    do_not_specialize=[
        "starts",
        "segment_tiles",
        "q_token_stride",
        "q_head_stride",
        "k_token_stride",
        "k_head_stride",
        "v_token_stride",
        "v_head_stride",
    ]
)
def varlen_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    scale: tl.float32,
    segment_tiles: tl.int32,
    q_token_stride: tl.int32,
    q_head_stride: tl.int32,
    k_token_stride: tl.int32,
    k_head_stride: tl.int32,
    v_token_stride: tl.int32,
    v_head_stride: tl.int32,
    GRAIN: tl.constexpr,
    DIM: tl.constexpr,
    BODY: tl.constexpr,
    TAIL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    segment = tl.program_id(0) // segment_tiles
    first_row = tl.program_id(0) % segment_tiles * ROWS
    first = tl.load(starts + segment)
    length = tl.load(starts + segment + 1) - first
    if first_row >= length:
        return

    head = tl.program_id(1).to(tl.int64)
    rows = first_row + tl.arange(0, ROWS)
    tokens = (first + rows).to(tl.int64)
    q += (tokens * q_token_stride + head * q_head_stride) * GRAIN
    queries = load_heads(q, rows < length, DIM, BODY, TAIL)
    state = empty_state(ROWS, BODY, TAIL)
    for start in range(0, length, KEYS):
        left = length - start
        present = tl.arange(0, KEYS) < left
        sources = (first + start + tl.arange(0, KEYS)).to(tl.int64)
        key_heads = k + (sources * k_token_stride + head * k_head_stride) * GRAIN
        value_heads = v + (sources * v_token_stride + head * v_head_stride) * GRAIN
        keys = load_heads(key_heads, present, DIM, BODY, TAIL)
        values = load_heads(value_heads, present, DIM, BODY, TAIL)
        visible = tl.full((ROWS,), left, tl.int32)
        state = attend(state, (queries,), (keys,), values, None, visible, left >= KEYS, scale, TAIL)
    store_result(out + (tokens * tl.num_programs(1) + head) * DIM, rows < length, state, DIM, TAIL)


def varlen_attention(
    launch: Launcher, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, max_len: int, scale: float
) -> Tensor:
    _, heads, dim = q.shape
    if dim > MAX_VALUE_DIM:
        raise ValueError(f"a vision tower's heads may have {MAX_VALUE_DIM} elements, not {dim}")
    out = q.new_empty(q.shape)
    inputs, strides = zip(*map(aligned, (q, k, v)), strict=True)
    tiles = tiles_for(launch.capability, q.dtype)
    segment_tiles = ceil_div(min(max_len, len(q)), tiles.varlen.rows)
    launch(
        varlen_attention_kernel,
        ((len(starts) - 1) * segment_tiles, heads),
        *inputs,
        starts,
        out,
        scale * LOG2_E,
        segment_tiles,
        *(stride for outer in strides for stride in outer),
        GRAIN=grain(dim),
        **head_shape(dim),
        ROWS=tiles.varlen.rows,
        KEYS=tiles.varlen_step,
        num_warps=tiles.varlen.warps,
        num_stages=tiles.varlen.stages,
    )
    return out
