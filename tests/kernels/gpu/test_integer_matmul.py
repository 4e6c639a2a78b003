"""Layers that round their activations too. Before an activation, they have the reference's bits."""

import pytest
import torch
from hypothesis import given

from epd_kernels.quantization import to_w8a8
from epd_kernels.reference import ReferenceKernels
from tests.kernels import w8a8_cases
from tests.kernels.gpu.rig import (
    DEVICE,
    Random,
    among_nans,
    around,
    assert_close,
    backend,
    each_dtype,
    examples,
    seeds,
)

REFERENCE = ReferenceKernels(torch.device("cpu"))


@each_dtype
@examples(4)
@given(seeds, around(1, 5), around(8, 64, 128, 1024), around(8, 128))
def test_the_product_has_the_bits_of_the_reference(dtype, seed, tokens, inputs, outputs):
    random = Random(seed, dtype)
    weight, bias = to_w8a8(random.weight(outputs, inputs, "dense")), random.normal(outputs)
    x = random.normal(tokens, inputs)
    y = backend(dtype).linear(weight, bias, float32_output=True)(among_nans(x, 3, 5))
    assert torch.equal(y.cpu(), REFERENCE.linear(weight, bias)(x.cpu().float()))


@each_dtype
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
def test_an_activated_row_has_the_same_bits_in_any_batch(dtype, gated):
    random, outputs = Random(0, dtype), 132
    rows = 2 * outputs if gated else outputs
    parts = to_w8a8(random.weight(rows, 200, "dense")), random.normal(rows), "gelu_tanh"
    x, residual = random.normal(130, 200), among_nans(random.normal(130, outputs), 4, 8)
    layer, oracle = (
        (kernels.gated_linear if gated else kernels.linear)(*parts)
        for kernels in (backend(dtype), REFERENCE)
    )
    whole = layer(x, residual)
    assert_close(whole, oracle(x.cpu().float(), residual.cpu().float()), dtype)
    assert torch.equal(layer(x[127:], residual[127:]), whole[127:])


def test_no_sum_saturates_with_or_without_exactness():
    x, weight, expected = w8a8_cases.saturating(4352)
    for exact in (True, False):
        layer = backend(torch.float16, exact).linear(weight, float32_output=True)
        assert torch.equal(layer(x.to(DEVICE, torch.float16)).cpu(), expected)


def test_awkward_rows_round_alike_and_one_that_is_not_finite_spoils_only_itself():
    x = w8a8_cases.awkward_rows(200)
    weight = to_w8a8(Random(0, torch.float32).weight(70, 200, "dense"))
    y = backend(torch.float32).linear(weight)(x.to(DEVICE)).cpu()
    assert torch.equal(y[:-4], REFERENCE.linear(weight)(x[:-4]))
    assert y[-4:].isnan().all()
