"""Rotary embedding, alone or with the KV write. A page is stored as [block_size, dim]."""

import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.triton.launch import Launcher, aligned, ceil_div, ceil_pow2, grain

_TILE_ELEMENTS = 1024


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    mask: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    a = tl.load(source, mask=mask).to(tl.float32)
    b = tl.load(source + HALF, mask=mask).to(tl.float32)
    c = tl.load(cos, mask=mask)
    s = tl.load(sin, mask=mask)
    tl.store(target, a * c - b * s, mask=mask)
    tl.store(target + HALF, b * c + a * s, mask=mask)


@triton.jit(do_not_specialize=["tokens", "token_stride", "head_stride", "cos_stride", "sin_stride"])
def rope_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    token_stride: tl.int32,
    head_stride: tl.int32,
    cos_stride: tl.int32,
    sin_stride: tl.int32,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GRAIN: tl.constexpr,
    ANGLE_GRAIN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    HALF: tl.constexpr = DIM // 2
    columns = tl.arange(0, COLUMNS)[None, :]
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token, head = (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64)
    _rotate(
        x + (token * token_stride + head * head_stride) * GRAIN + columns,
        out + rows.to(tl.int64) * DIM + columns,
        cos + token * cos_stride * ANGLE_GRAIN + columns,
        sin + token * sin_stride * ANGLE_GRAIN + columns,
        (token < tokens) & (columns < HALF),
        HALF,
    )


@triton.jit(
    do_not_specialize=[
        "slots",
        "tokens",
        "q_token_stride",
        "q_head_stride",
        "k_token_stride",
        "k_head_stride",
        "v_token_stride",
        "v_head_stride",
        "cos_stride",
        "sin_stride",
    ]
)
def rope_write_kv_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    pool: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    block_stride: tl.int64,
    q_token_stride: tl.int32,
    q_head_stride: tl.int32,
    k_token_stride: tl.int32,
    k_head_stride: tl.int32,
    v_token_stride: tl.int32,
    v_head_stride: tl.int32,
    cos_stride: tl.int32,
    sin_stride: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GRAIN: tl.constexpr,
    ANGLE_GRAIN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token. The first programs take `q`, and the rest `k` and `v`."""
    HALF: tl.constexpr = DIM // 2
    q_programs = (tokens * HEADS + ROWS - 1) // ROWS
    columns = tl.arange(0, COLUMNS)[None, :]
    if tl.program_id(0) < q_programs:
        rope_kernel(
            q,
            cos,
            sin,
            out,
            tokens,
            q_token_stride,
            q_head_stride,
            cos_stride,
            sin_stride,
            HEADS,
            DIM,
            GRAIN,
            ANGLE_GRAIN,
            ROWS,
            COLUMNS,
        )
    else:
        rows = ((tl.program_id(0) - q_programs) * ROWS + tl.arange(0, ROWS))[:, None]
        token, head = (rows // KV_HEADS).to(tl.int64), (rows % KV_HEADS).to(tl.int64)
        mask = (token < tokens) & (columns < HALF)
        slot = tl.load(slots + token, mask=token < tokens, other=0)
        page = pool + (slot // BLOCK_SIZE).to(tl.int64) * block_stride + head * (BLOCK_SIZE * DIM)
        key = page + slot % BLOCK_SIZE * DIM + columns
        _rotate(
            k + (token * k_token_stride + head * k_head_stride) * GRAIN + columns,
            key,
            cos + token * cos_stride * ANGLE_GRAIN + columns,
            sin + token * sin_stride * ANGLE_GRAIN + columns,
            mask,
            HALF,
        )
        source = v + (token * v_token_stride + head * v_head_stride) * GRAIN + columns
        value = key + KV_HEADS * BLOCK_SIZE * DIM
        tl.store(value, tl.load(source, mask=mask), mask=mask)
        tl.store(value + HALF, tl.load(source + HALF, mask=mask), mask=mask)


def _tile(dim: int) -> dict[str, int]:
    columns = ceil_pow2(dim // 2)
    return {
        "DIM": dim,
        "GRAIN": grain(dim),
        "ANGLE_GRAIN": grain(dim // 2),
        "ROWS": _TILE_ELEMENTS // columns,
        "COLUMNS": columns,
    }


def rope(launch: Launcher, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape)
    inputs, strides = zip(*map(aligned, (x, cos, sin)), strict=True)
    tile = _tile(dim)
    launch(
        rope_kernel,
        (ceil_div(tokens * heads, tile["ROWS"]),),
        *inputs,
        out,
        tokens,
        *(stride for outer in strides for stride in outer),
        HEADS=heads,
        **tile,
    )
    return out


def rope_write_kv(
    launch: Launcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    pool: Tensor,
    slots: Tensor,
) -> Tensor:
    tokens, heads, dim = q.shape
    _, _, kv_heads, block_size, _ = pool.shape
    out = q.new_empty(q.shape)
    inputs, strides = zip(*map(aligned, (q, k, v, cos, sin)), strict=True)
    tile = _tile(dim)
    rows = tile["ROWS"]
    launch(
        rope_write_kv_kernel,
        (ceil_div(tokens * heads, rows) + ceil_div(tokens * kv_heads, rows),),
        *inputs,
        pool,
        slots,
        out,
        tokens,
        pool.stride(0),
        *(stride for outer in strides for stride in outer),
        HEADS=heads,
        KV_HEADS=kv_heads,
        BLOCK_SIZE=block_size,
        **tile,
    )
    return out
