from typing import get_args

import pytest
import torch

from epd_kernels.ops import Activation
from tests.kernels.gpu.rig import (
    DEVICE,
    ORACLE,
    Random,
    among_nans,
    assert_close,
    backend,
    each_dtype,
    wide,
)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_is_right_near_and_far_from_zero_alone_and_in_a_matmul(activation):
    kernels = backend(torch.float32)
    x = torch.cat([Random(0, torch.float32).normal(2, 64, scale=s) for s in (0.3, 3.0, 200.0)])
    y = kernels.activate(x[None], activation)
    assert_close(y, ORACLE.activate(wide(x)[None], activation), torch.float32)
    assert torch.equal(kernels.linear(torch.eye(64), None, activation)(x), y[0])
    assert kernels.activate(torch.nan * x[None, :1], activation).isnan().all()


def test_tanh_keeps_the_digits_of_a_small_input():
    x = torch.logspace(-20, 1, 1000, device=DEVICE)[None, None]
    y = backend(torch.float32).activate(x, "tanh")
    torch.testing.assert_close(wide(y), wide(x).tanh(), rtol=2e-6, atol=0)


@each_dtype
@pytest.mark.parametrize("dim", [72, 1027])
def test_gates_the_slices_of_a_fused_projection_and_keeps_float32(dtype, dim):
    kernels, random = backend(dtype), Random(0, dtype)
    x, factor = among_nans(random.normal(3, 3, dim), 8, 8), random.normal(3, 6, dim)[:, ::2]
    y = kernels.activate(x, "sigmoid", factor)
    assert_close(y, ORACLE.activate(wide(x), "sigmoid", wide(factor)), dtype)
    assert torch.equal(kernels.activate(x[2:], "sigmoid", factor[2:]), y[2:])
    assert_close(kernels.activate(x.float(), "tanh"), wide(x).tanh(), torch.float32)
