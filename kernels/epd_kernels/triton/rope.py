"""Rotary embedding, alone or with the KV write. A page is stored as [block_size, dim]."""

import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.triton.launch import Launcher, aligned, ceil_div, ceil_pow2, grain

_TILE_ELEMENTS = 2048


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    present: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
) -> None:
    columns = FIRST + tl.arange(0, triton.next_power_of_2(END - FIRST))[None, :]
    mask = present & (columns < END)
    tl.store(target + columns, tl.load(source + columns, mask=mask), mask=mask)


@triton.jit
def _rotate(
    source: tl.tensor,  # [rows, 1], as are the next four
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    present: tl.tensor,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    if PAIRS > 0:
        columns = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
        mask = present & (columns < PAIRS)
        a = tl.load(source + columns, mask=mask).to(tl.float32)
        b = tl.load(source + PAIRS + columns, mask=mask).to(tl.float32)
        c = tl.load(cos + columns, mask=mask)
        s = tl.load(sin + columns, mask=mask)
        tl.store(target + columns, a * c - b * s, mask=mask)
        tl.store(target + PAIRS + columns, b * c + a * s, mask=mask)
    if DIM > 2 * PAIRS:
        _copy(source, target, present, 2 * PAIRS, DIM)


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
    PAIRS: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    token, head = (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64)
    _rotate(
        x + (token * token_stride + head * head_stride) * GRAIN,
        out + rows.to(tl.int64) * DIM,
        cos + token * cos_stride * ANGLE_GRAIN,
        sin + token * sin_stride * ANGLE_GRAIN,
        token < tokens,
        PAIRS,
        DIM,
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
    PAIRS: tl.constexpr,
) -> None:
    """A row is one head of one token. The first programs take `q`, and the rest `k` and `v`."""
    q_programs = (tokens * HEADS + ROWS - 1) // ROWS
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
            PAIRS,
        )
    else:
        rows = ((tl.program_id(0) - q_programs) * ROWS + tl.arange(0, ROWS))[:, None]
        token, head = (rows // KV_HEADS).to(tl.int64), (rows % KV_HEADS).to(tl.int64)
        present = token < tokens
        slot = tl.load(slots + token, mask=present, other=0)
        page = pool + (slot // BLOCK_SIZE).to(tl.int64) * block_stride + head * (BLOCK_SIZE * DIM)
        key = page + slot % BLOCK_SIZE * DIM
        _rotate(
            k + (token * k_token_stride + head * k_head_stride) * GRAIN,
            key,
            cos + token * cos_stride * ANGLE_GRAIN,
            sin + token * sin_stride * ANGLE_GRAIN,
            present,
            PAIRS,
            DIM,
        )
        source = v + (token * v_token_stride + head * v_head_stride) * GRAIN
        _copy(source, key + KV_HEADS * BLOCK_SIZE * DIM, present, 0, DIM)


def _tile(dim: int, pairs: int) -> dict[str, int]:
    if 2 * pairs > dim:
        raise ValueError(f"a head of {dim} elements does not have {pairs} pairs to rotate")
    return {
        "DIM": dim,
        "GRAIN": grain(dim),
        "ANGLE_GRAIN": grain(pairs),
        "ROWS": _TILE_ELEMENTS // ceil_pow2(dim),
        "PAIRS": pairs,
    }


def rope(launch: Launcher, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    tokens, heads, dim = x.shape
    out = x.new_empty(x.shape)
    inputs, strides = zip(*map(aligned, (x, cos, sin)), strict=True)
    tile = _tile(dim, cos.shape[1])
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
    out = q.new_empty((tokens, heads, dim))
    inputs, strides = zip(*map(aligned, (q, k, v, cos, sin)), strict=True)
    tile = _tile(dim, cos.shape[1])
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
