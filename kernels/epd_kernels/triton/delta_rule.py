"""The gated delta rule, token by token in prefill and decode alike.

The columns of a head's state never mix, so each *strip* of them has a program of its own. That is
one warp, which keeps its strip in registers from a sequence's first token to its last. A state is
stored as [heads, strips, key_dim / 4, STRIP, 4]. A strip is then contiguous, and a thread holds
one column of it, so that little of a sum crosses threads.

What does not depend on the state is computed beforehand, for all tokens side by side. Each of the
two kernels has one binary, so its sums have one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.ops import DeltaGates, StateBatch
from epd_kernels.triton.arithmetic import activate, log1p
from epd_kernels.triton.launch import Launcher, aligned, ceil_div, ceil_pow2

STRIP = tl.constexpr(8)
"""Narrow, so that one sequence of 32 heads of 128 gives each scheduler of an H100 a warp."""

_RUN = tl.constexpr(4)  # float32 elements in a thread's widest load
_GRAIN = tl.constexpr(8)  # of a head, whose size is a multiple of 16
_FACTOR_ROWS = 16
_PROGRAMS_PER_MULTIPROCESSOR = 64  # at least twice what one holds at a time


@triton.jit
def _inverse_length(heads: tl.tensor, present: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    x = tl.load(heads[:, None] + columns, mask=present[:, None] & (columns < DIM), other=0.0)
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + 1e-6)


@triton.jit(
    do_not_specialize=[
        "decay",
        "strength",
        "rates",
        "decay_bias",
        "tokens",
        "q_token_stride",
        "q_head_stride",
        "k_token_stride",
        "k_head_stride",
        "decay_stride",
        "strength_stride",
    ]
)
def delta_factors_kernel(
    q: tl.tensor,
    k: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    rates: tl.tensor,
    decay_bias: tl.tensor,
    factors: tl.tensor,  # out, float32 [tokens, HEADS, 4]: the scales of q and k, keep and beta
    tokens: tl.int32,
    q_token_stride: tl.int32,
    q_head_stride: tl.int32,
    k_token_stride: tl.int32,
    k_head_stride: tl.int32,
    decay_stride: tl.int32,
    strength_stride: tl.int32,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token, head = (rows // HEADS).to(tl.int64), (rows % HEADS).to(tl.int64)
    present = token < tokens
    q += (token * q_token_stride + head // SHARING * q_head_stride) * _GRAIN
    k += (token * k_token_stride + head // SHARING * k_head_stride) * _GRAIN
    a = tl.load(decay + token * decay_stride + head, mask=present).to(tl.float32)
    b = tl.load(strength + token * strength_stride + head, mask=present).to(tl.float32)
    a += tl.load(decay_bias + head)
    softplus = tl.maximum(a, 0.0) + log1p(tl.exp(-tl.abs(a)))

    factors += 4 * rows.to(tl.int64)
    tl.store(factors, _inverse_length(q, present, KEY_DIM) * KEY_DIM**-0.5, mask=present)
    tl.store(factors + 1, _inverse_length(k, present, KEY_DIM), mask=present)
    tl.store(factors + 2, tl.exp(-tl.load(rates + head) * softplus), mask=present)
    tl.store(factors + 3, activate(b, "sigmoid"), mask=present)


@triton.jit
def _sum_keys(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 2, keep_dims=True), 0, keep_dims=True)


@triton.jit
def _load_token(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    factors: tl.tensor,
    target: tl.tensor,
    in_head: tl.tensor,
) -> tl.tuple:
    return (
        tl.load(q, mask=in_head, other=0.0),
        tl.load(k, mask=in_head, other=0.0),
        tl.load(v),
        tl.load(factors),
        tl.load(factors + 1),
        tl.load(factors + 2),
        tl.load(factors + 3),
        tl.load(target),
    )


@triton.jit
def _run_strip(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    source: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    slot_stride: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Take this program's strip through one sequence's rows, from `first` to `end`."""
    q_token_stride, q_head_stride = q_strides
    k_token_stride, k_head_stride = k_strides
    v_token_stride, v_head_stride = v_strides
    strip = tl.program_id(0)
    head = strip // (DIM // STRIP)
    columns = tl.arange(0, STRIP)[None, :, None]
    runs, in_run = tl.arange(0, KEYS // _RUN)[:, None, None], tl.arange(0, _RUN)[None, None, :]
    # Each thread loads the keys that it needs, so that none has to be passed between them.
    keys = tl.broadcast_to(runs * _RUN + in_run, (KEYS // _RUN, STRIP, _RUN))
    in_head = keys < KEY_DIM
    states += strip * (KEY_DIM * STRIP) + ((runs * STRIP + columns) * _RUN + in_run)
    stored = keys < tl.where(source < 0, 0, KEY_DIM)
    state = tl.load(states + source * slot_stride, mask=stored, other=0.0)

    row = first.to(tl.int64)
    q += (row * q_token_stride + head // SHARING * q_head_stride) * _GRAIN
    k += (row * k_token_stride + head // SHARING * k_head_stride) * _GRAIN
    v += (row * v_token_stride + head * v_head_stride) * _GRAIN + strip % (DIM // STRIP) * STRIP
    factors += 4 * (row * HEADS + head)
    targets += row
    out += row * (HEADS * DIM) + strip * STRIP
    upcoming = _load_token(q + keys, k + keys, v + columns, factors, targets, in_head)
    for left in range(end - first, 0, -1):
        query, key, value, q_scale, k_scale, keep, beta, target = upcoming
        # The next token's loads are in flight while this one is computed.
        more = tl.minimum(left - 1, 1)
        q += more * q_token_stride * _GRAIN
        k += more * k_token_stride * _GRAIN
        v += more * v_token_stride * _GRAIN
        factors += more * (4 * HEADS)
        targets += more
        upcoming = _load_token(q + keys, k + keys, v + columns, factors, targets, in_head)

        # The scales of q and k multiply their sums, which are far fewer than their elements.
        key = key.to(tl.float32)
        state *= keep
        error = value.to(tl.float32) - k_scale * _sum_keys(key * state)
        state = tl.fma(key, error * (beta * k_scale), state)
        output = _sum_keys(query.to(tl.float32) * state)
        tl.store(out + columns, output * q_scale)
        out += HEADS * DIM
        if target >= 0:
            tl.store(states + target.to(tl.int64) * slot_stride, state, mask=in_head)


@triton.jit(
    do_not_specialize=[
        "query_starts",
        "sources",
        "targets",
        "sequences",
        "q_token_stride",
        "q_head_stride",
        "k_token_stride",
        "k_head_stride",
        "v_token_stride",
        "v_head_stride",
    ]
)
def delta_rule_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    sequences: tl.int32,
    slot_stride: tl.int64,
    q_token_stride: tl.int32,
    q_head_stride: tl.int32,
    k_token_stride: tl.int32,
    k_head_stride: tl.int32,
    v_token_stride: tl.int32,
    v_head_stride: tl.int32,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    q_strides, k_strides = (q_token_stride, q_head_stride), (k_token_stride, k_head_stride)
    for sequence in range(tl.program_id(1), sequences, tl.num_programs(1)):
        first, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        source = tl.load(sources + sequence).to(tl.int64)
        if first < end:
            _run_strip(
                q,
                k,
                v,
                factors,
                states,
                source,
                targets,
                out,
                first,
                end,
                slot_stride,
                q_strides,
                k_strides,
                (v_token_stride, v_head_stride),
                HEADS,
                SHARING,
                KEY_DIM,
                DIM,
                KEYS,
            )


def delta_rule(
    launch: Launcher,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: DeltaGates,
    states: Tensor,
    batch: StateBatch,
) -> Tensor:
    (tokens, heads, dim), (_, key_heads, key_dim) = v.shape, k.shape
    if key_dim % 16 or dim % 16:
        raise ValueError(f"the delta rule takes heads of multiples of 16, not {key_dim} x {dim}")
    shape = {"HEADS": heads, "SHARING": heads // key_heads, "KEY_DIM": key_dim}
    out = v.new_empty(v.shape)
    factors = v.new_empty((tokens, heads, 4), dtype=torch.float32)
    (q, q_strides), (k, k_strides), (v, v_strides) = map(aligned, (q, k, v))
    launch(
        delta_factors_kernel,
        (ceil_div(tokens * heads, _FACTOR_ROWS),),
        q,
        k,
        gates.decay,
        gates.strength,
        gates.rates,
        gates.decay_bias,
        factors,
        tokens,
        *q_strides,
        *k_strides,
        gates.decay.stride(0),
        gates.strength.stride(0),
        **shape,
        ROWS=_FACTOR_ROWS,
    )
    # Programs stride over the sequences. With one for each, a graph's empty sequences would start
    # a hundred thousand in every layer.
    strips, sequences = heads * dim // STRIP.value, len(batch.sources)
    side_by_side = ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * launch.multiprocessors, strips)
    launch(
        delta_rule_kernel,
        (strips, min(sequences, side_by_side)),
        q,
        k,
        v,
        factors,
        states,
        batch.query_starts,
        batch.sources,
        batch.targets,
        out,
        sequences,
        states.stride(0),
        *q_strides,
        *k_strides,
        *v_strides,
        **shape,
        DIM=dim,
        KEYS=ceil_pow2(key_dim),
        num_warps=1,
    )
    return out
