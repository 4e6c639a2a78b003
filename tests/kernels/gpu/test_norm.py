import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.gpu.rig import (
    DEVICE,
    ORACLE,
    Random,
    among_nans,
    around,
    assert_close,
    backend,
    each_dtype,
    examples,
    seeds,
    wide,
)


@each_dtype
@pytest.mark.parametrize("kind", ["rms_norm", "layer_norm"])
@examples(8)
@given(
    seed=seeds,
    shape=st.tuples(around(1, 64), st.sampled_from([64, 65, 7]))
    | st.tuples(around(2, 4), st.sampled_from([1152, 3420, 5120])),
    margin=st.sampled_from([0, 8, 3]),
)
def test_matches_the_reference_with_the_same_bits_in_any_batch(dtype, kind, seed, shape, margin):
    (rows, width), random = shape, Random(seed, dtype)
    weights = [random.normal(width).cpu() for _ in range(1 if kind == "rms_norm" else 2)]
    x = random.normal(rows, width, scale=300.0) + 100  # its squares overflow float16
    norm = getattr(backend(dtype), kind)(*weights, 1e-5)

    together = norm(among_nans(x, margin, margin))

    assert_close(together, getattr(ORACLE, kind)(*weights, 1e-5)(wide(x)), dtype)
    order = random.order(rows)
    assert torch.equal(norm(x[order]), together[order])
    assert torch.equal(norm(x[-1:]), together[-1:])


def test_eps_counts_for_a_row_near_zero():
    x = Random(0, torch.float32).normal(2, 64, scale=1e-3)
    y = backend(torch.float32).rms_norm(torch.ones(64), 1e-5)(x)
    assert_close(y, ORACLE.rms_norm(torch.ones(64), 1e-5)(wide(x)), torch.float32)


def test_a_float32_gain_is_not_rounded_to_the_activations_type():
    # The gain would round to 1 in float16, and changes how a product rounds.
    x, gain = torch.tensor([[3.0, 1.0]], dtype=torch.float16), torch.full((2,), 1 + 0.45 * 2**-10)
    y = backend(torch.float16).rms_norm(gain, 0.0)(x.to(DEVICE)).cpu()
    assert torch.equal(y, ORACLE.rms_norm(gain, 0.0)(wide(x)).half())
    assert not torch.equal(y, ORACLE.rms_norm(gain.half(), 0.0)(wide(x)).half())
