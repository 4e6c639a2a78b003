"""Device functions whose bits do not depend on the tile that they are applied to."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b` in float32, never through TF32."""
    if INTERPRETED:
        # NumPy's BLAS picks an order by shape. Float64 hides that, and each call still rounds.
        exact = tl.dot(a.to(tl.float64), b.to(tl.float64), acc.to(tl.float64), out_dtype=tl.float64)
        acc = exact.to(tl.float32)
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def sum_by_halves(x: tl.tensor) -> tl.tensor:
    """Sum each row of `x` [rows, up to 128] by adding its halves until one column is left.

    `tl.sum` adds in an order that follows the tile's layout over threads. A sum of two has only
    one result, so this tree is the same in every layout.
    """
    tl.static_assert(x.shape[1] <= 128)
    for _ in tl.static_range(7):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return tl.reshape(x, (x.shape[0],))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x / (1.0 + tl.exp(-x))
    elif ACTIVATION == "quick_gelu":
        x = x / (1.0 + tl.exp(-1.702 * x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        x = x / (1.0 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
    return x
