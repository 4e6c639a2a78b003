"""The short convolution before a recurrent layer.

An output needs only its own inputs, from the batch or from its sequence's state, so all tokens
run side by side. No slot is both read and written, so no program waits for another.
"""

import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import StateBatch
from epd_kernels.triton.arithmetic import activate
from epd_kernels.triton.launch import Launcher, aligned, ceil_div, grain

_ROWS, _COLUMNS = 8, 128


@triton.jit
def _sequences_of(rows: tl.tensor, query_starts: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """By bisection: for each row, the last sequence that starts at or before it."""
    found = tl.full(rows.shape, 0, tl.int32)
    while sequences > 1:
        half = sequences // 2
        found += tl.where(tl.load(query_starts + found + half) <= rows, half, 0)
        sequences -= half
    return found


@triton.jit(
    do_not_specialize=["query_starts", "sources", "targets", "tokens", "sequences", "x_stride"]
)
def causal_conv_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    sequences: tl.int32,
    x_stride: tl.int32,
    slot_stride: tl.int64,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    GRAIN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < tokens) & (columns < CHANNELS)
    sequence = _sequences_of(rows, query_starts, sequences)
    earlier = rows - tl.load(query_starts + sequence)  # rows of its sequence before each
    source = tl.load(sources + sequence).to(tl.int64)
    target = tl.load(targets + rows, mask=rows < tokens, other=-1).to(tl.int64)
    rows = rows.to(tl.int64)

    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        age = TAPS - 1 - tap
        fresh = tl.load(
            x + (rows - age) * x_stride * GRAIN + columns, mask=inside & (earlier >= age), other=0.0
        )
        kept = tl.load(
            states + source * slot_stride + (tap + earlier) * CHANNELS + columns,
            mask=inside & (earlier < age) & (source >= 0),
            other=0.0,
        )
        value = tl.where(earlier >= age, fresh.to(tl.float32), kept)
        weight = tl.load(taps + tap * CHANNELS + columns, mask=columns < CHANNELS)
        total = tl.fma(value, weight, total)
        if tap > 0:
            saved = states + target * slot_stride + (tap - 1) * CHANNELS + columns
            tl.store(saved, value, mask=inside & (target >= 0))
    tl.store(out + rows * CHANNELS + columns, activate(total, "silu"), mask=inside)


def causal_conv(
    launch: Launcher, x: Tensor, taps: Tensor, states: Tensor, batch: StateBatch
) -> Tensor:
    tokens, channels = x.shape
    out = x.new_empty(x.shape)
    x, (x_stride,) = aligned(x)
    launch(
        causal_conv_kernel,
        (ceil_div(tokens, _ROWS), ceil_div(channels, _COLUMNS)),
        x,
        taps.contiguous(),
        states,
        batch.query_starts,
        batch.sources,
        batch.targets,
        out,
        tokens,
        len(batch.sources),
        x_stride,
        states.stride(0),
        TAPS=len(taps),
        CHANNELS=channels,
        GRAIN=grain(channels),
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
    )
    return out
