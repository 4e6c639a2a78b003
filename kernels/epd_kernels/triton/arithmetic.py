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
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of 1 + x, in which a small x is lost."""
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """By its series near 0, where the form with an exponential cancels."""
    s = x * x
    series = x * (1.0 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
    return tl.where(s < 1 / 16, series, 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x)))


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
    elif ACTIVATION == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif ACTIVATION == "sigmoid":
        x = 1.0 / (1.0 + tl.exp(-x))
    elif ACTIVATION == "tanh":
        x = _tanh(x)
    else:
        tl.static_assert(ACTIVATION is None, "unknown activation")
    return x
