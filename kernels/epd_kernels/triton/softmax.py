"""Online softmax: the inner loop of both attention kernels.

A tile of heads is a pair (body, tail). Tile sides are powers of two, so a head of 72 or 80 is
64 + 16 columns and not a padded 128. Where `TAIL` is 0 the tail is a placeholder, never computed.

A state is (peak, mass, body, tail), per row: the largest score so far in log2 units, the sum of
`exp2(score - peak)`, and the values summed under those weights. Keys that a row cannot see, and
empty states, leave its state unchanged bit for bit: they scale it by exactly 1 and add 0.
"""

import math

import triton
import triton.language as tl

from epd_kernels.triton.arithmetic import dot, sum_by_halves
from epd_kernels.triton.launch import ceil_pow2

LOG2_E = math.log2(math.e)

MAX_VALUE_DIM = 128
"""The most columns of values whose sums fit in a program's registers."""

# Finite, so that the difference of two empty peaks is 0 and not NaN.
_NO_PEAK = tl.constexpr(-1e30)


def head_shape(dim: int) -> dict[str, int]:
    """The `DIM`, `BODY` and `TAIL` of a kernel for heads of `dim` elements."""
    body = max(16, 1 << (dim.bit_length() - 1))
    tail = max(16, ceil_pow2(dim - body)) if dim > body else 0
    return {"DIM": dim, "BODY": body, "TAIL": tail}


@triton.jit
def load_heads(
    heads: tl.tensor, present: tl.tensor, DIM: tl.constexpr, BODY: tl.constexpr, TAIL: tl.constexpr
) -> tl.tuple:
    """Load from a vector of pointers. Absent rows are zeros, and their memory is not read."""
    columns = tl.arange(0, BODY)[None, :]
    body = tl.load(heads[:, None] + columns, mask=present[:, None] & (columns < DIM), other=0.0)
    tail = body
    if TAIL:
        rest = BODY + tl.arange(0, TAIL)[None, :]
        tail = tl.load(heads[:, None] + rest, mask=present[:, None] & (rest < DIM), other=0.0)
    return body, tail


@triton.jit
def store_heads(
    heads: tl.tensor,
    present: tl.tensor,
    body: tl.tensor,
    tail: tl.tensor,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
) -> None:
    columns = tl.arange(0, body.shape[1])[None, :]
    tl.store(heads[:, None] + columns, body, mask=present[:, None] & (columns < DIM))
    if TAIL:
        rest = body.shape[1] + tl.arange(0, TAIL)[None, :]
        tl.store(heads[:, None] + rest, tail, mask=present[:, None] & (rest < DIM))


@triton.jit
def empty_state(ROWS: tl.constexpr, BODY: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    return (
        tl.full((ROWS,), _NO_PEAK, tl.float32),
        tl.full((ROWS,), 0.0, tl.float32),
        tl.full((ROWS, BODY), 0.0, tl.float32),
        tl.full((ROWS, TAIL if TAIL else 1), 0.0, tl.float32),
    )


@triton.jit
def emptied(state: tl.tuple) -> tl.tuple:
    """As good as an empty state, and cheaper: under this peak the old sums get a weight of 0."""
    return tl.full(state[0].shape, _NO_PEAK, tl.float32), state[1], state[2], state[3]


@triton.jit
def attend(
    state: tl.tuple,
    q: tl.tuple,  # a tile for each slice of the head, as in `k`
    k: tl.tuple,
    v: tl.tuple,
    hidden: tl.tensor,  # [rows], how many of these keys are before each row's window, or None
    visible: tl.tensor,  # [rows], how many are not in its future
    all_visible: tl.tensor,  # true only if every row sees every key
    scale: tl.tensor,  # positive, in log2 units
    TAIL: tl.constexpr,
) -> tl.tuple:
    """Add one step of keys to the state."""
    peak, mass, body, tail = state
    ROWS: tl.constexpr = peak.shape[0]
    KEYS: tl.constexpr = v[0].shape[0]
    # The mask is what the scores are added to. A branch between the two dots would hide from the
    # compiler that one feeds the other, and it would pass the weights through shared memory.
    scores = tl.full((ROWS, KEYS), 0.0, tl.float32)
    if not all_visible:
        keys = tl.arange(0, KEYS)[None, :]
        scores = tl.where(keys < visible[:, None], 0.0, float("-inf"))
        if hidden is not None:
            scores = tl.where(keys < hidden[:, None], float("-inf"), scores)
    for part in tl.static_range(len(q)):
        scores = dot(q[part][0], tl.trans(k[part][0]), scores)
        if TAIL:
            scores = dot(q[part][1], tl.trans(k[part][1]), scores)

    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    decay = tl.exp2(peak - new_peak)
    mass = tl.fma(mass, decay, sum_by_halves(weights))
    weights = weights.to(v[0].dtype)
    body = dot(weights, v[0], body * decay[:, None])
    if TAIL:
        tail = dot(weights, v[1], tail * decay[:, None])
    return new_peak, mass, body, tail


@triton.jit
def merge(earlier: tl.tuple, later: tl.tuple, TAIL: tl.constexpr) -> tl.tuple:
    """The state of two runs of keys. It is elementwise, so any kernel gets the same bits."""
    peak = tl.maximum(earlier[0], later[0])
    a = tl.exp2(earlier[0] - peak)
    b = tl.exp2(later[0] - peak)
    mass = tl.fma(later[1], b, earlier[1] * a)
    body = tl.fma(later[2], b[:, None], earlier[2] * a[:, None])
    tail = earlier[3]
    if TAIL:
        tail = tl.fma(later[3], b[:, None], tail * a[:, None])
    return peak, mass, body, tail


@triton.jit
def store_result(
    heads: tl.tensor, present: tl.tensor, state: tl.tuple, DIM: tl.constexpr, TAIL: tl.constexpr
) -> None:
    _, mass, body, tail = state
    inverse = tl.div_rn(tl.full(mass.shape, 1.0, tl.float32), mass)[:, None]
    store_heads(heads, present, body * inverse, tail * inverse, DIM, TAIL)
