import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from epd_kernels.quantization import to_int8
from tests.kernels.cpu.cases import (
    REFERENCE,
    assert_close,
    examples,
    kernels,
    normal,
    same_bits,
    variants,
)

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "sigmoid", "tanh"]


@examples(120)
@given(
    rows=st.integers(1, 20) | st.sampled_from([127, 128, 192, 193]),
    inputs=st.integers(1, 70) | st.sampled_from([127, 128, 129, 767, 768, 769]),
    outputs=st.integers(1, 70) | st.just(129),
    dtype=st.sampled_from(DTYPES),
    activation=st.sampled_from([None, *ACTIVATIONS]),
    flags=st.tuples(*[st.booleans()] * 4),
)
@example(rows=389, inputs=771, outputs=33, dtype=DTYPES[0], activation="silu", flags=(1, 1, 1, 0))
@example(rows=389, inputs=771, outputs=33, dtype=DTYPES[0], activation="silu", flags=(1, 1, 1, 1))
def test_linear_is_right_and_a_row_keeps_its_bits(rows, inputs, outputs, dtype, activation, flags):
    gated, (biased, with_residual, int8) = flags[0] and activation is not None, flags[1:]
    weight = (normal(0, outputs * (1 + gated), inputs) / inputs**0.5).to(dtype)
    bias = normal(1, len(weight)).to(dtype) if biased else None
    x = normal(2, rows, inputs + 3)[:, 3:]
    residual = normal(3, rows, outputs + 1)[:, 1:] if with_residual else None

    def layer(backend):
        build = backend.gated_linear if gated else backend.linear
        return build(to_int8(weight) if int8 else weight, bias, activation)

    linear = layer(kernels())
    out = linear(x, residual)
    assert_close(out, layer(REFERENCE)(x, residual))
    for backend in variants():
        assert same_bits(layer(backend)(x, residual), out)
    for part in (slice(0, 1), slice(rows - 1, rows), slice(rows // 2, rows)):
        assert same_bits(linear(x[part], residual[part] if with_residual else None), out[part])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_over_the_whole_range(activation):
    extremes = torch.tensor([0, 1e-30, -1e-30, 90, -90, 1e4, -1e4, 1e18, -1e18])
    x = torch.cat([torch.linspace(-30, 30, 6001), extremes])[:, None]
    one = torch.ones(1, 1)
    exact = type(REFERENCE)(REFERENCE.device, torch.float64).linear(one, None, activation)
    out = kernels().linear(one, None, activation)(x)
    torch.testing.assert_close(out.double(), exact(x.double()), rtol=5e-7, atol=3e-7)
    for backend in variants():
        assert same_bits(backend.linear(one, None, activation)(x), out)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(3, 1, 1), (5, 3, 21), (70, 4, 128)])
def test_an_activation_alone_has_the_bits_of_a_linear_layers(activation, shape):
    x, factor = (3 * normal(0, *shape[:2], 2 * shape[2])).chunk(2, dim=2)
    fused = kernels().linear(torch.ones(1, 1), None, activation)(x.reshape(-1, 1)).view(shape)
    assert_close(fused * factor, REFERENCE.activate(x, activation, factor))
    for backend in [kernels(), *variants()]:
        assert same_bits(backend.activate(x, activation), fused)
        assert same_bits(backend.activate(x, activation, factor), fused * factor)
    assert kernels().activate(x * torch.nan, activation).isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_value_widens_exactly(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    weight = values[~values.isnan()][:, None]
    for backend in [kernels(), *variants()]:
        assert torch.equal(backend.linear(weight)(torch.ones(1, 1)), weight.float().T)


def test_float32_is_narrowed_only_when_that_loses_nothing():
    narrow = normal(0, 64, 131).bfloat16()
    wide = narrow.float()
    stored, narrowed = kernels().linear(narrow), kernels().linear(wide)
    wide[-1, -1] = 1 + 2**-23
    kept = kernels().linear(wide)
    assert stored.weight_bytes == narrowed.weight_bytes == kept.weight_bytes // 2
    assert torch.equal(narrowed(torch.eye(131)), narrow.float().T)
    assert torch.equal(kept(torch.eye(131)), wide.T)


def test_int8_rounds_each_row_to_the_nearest_of_its_own_steps():
    weight = normal(0, 1088, 130) * torch.logspace(-20, 20, 1088)[:, None]
    weight[0] = 0
    weight[1, :4] = torch.tensor([-127, 0.4, 0.6, 126.6])
    int8, identity = kernels().linear(to_int8(weight)), torch.eye(130)
    rounded = int8(identity).T
    step = weight.abs().amax(1, keepdim=True) / 127
    assert ((rounded - weight).abs() <= 0.5001 * step).all()
    assert rounded[1, :4].tolist() == [-127, 0, 1, 127]
    plain = kernels().linear(weight)
    assert torch.equal(plain(identity).T, weight)
    assert int8.weight_bytes * 4 == plain.weight_bytes


def test_layers_own_their_weights():
    weight, bias, x = normal(0, 8, 8), normal(1, 8), normal(2, 3, 8)
    layers = [kernels().linear(weight.T, bias), kernels().layer_norm(bias, bias, 1e-5)]
    expected = [REFERENCE.linear(weight.T, bias)(x), REFERENCE.layer_norm(bias, bias, 1e-5)(x)]
    weight.zero_()
    bias.zero_()
    assert_close([layer(x) for layer in layers], expected)


@examples(40)
@given(rows=st.integers(1, 70), width=st.integers(1, 50) | st.just(576), centred=st.booleans())
def test_norms_are_right_and_a_row_keeps_its_bits(rows, width, centred):
    weight, bias = normal(0, width).bfloat16(), normal(1, width).bfloat16()
    x = (normal(2, rows, width + 5) + 1)[:, 5:]

    def layer(backend):
        return backend.layer_norm(weight, bias, 0.01) if centred else backend.rms_norm(weight, 0.01)

    out = layer(kernels())(x)
    assert_close(out, layer(REFERENCE)(x))
    assert same_bits(layer(kernels())(x[-1:]), out[-1:])
    for backend in variants():
        assert same_bits(layer(backend)(x), out)


def test_no_rows_give_no_rows():
    assert kernels().linear(torch.ones(3, 4))(torch.empty(0, 4)).shape == (0, 3)
    assert kernels().rms_norm(torch.ones(4), 1e-5)(torch.empty(0, 4)).shape == (0, 4)


@pytest.mark.parametrize(
    ("dim", "pairs"), [(2, 1), (72, 36), (80, 40), (8, 0), (256, 32), (512, 9)]
)
def test_rope_turns_each_pair_of_a_fused_projections_slice(dim, pairs):
    x, angles = normal(0, 67, 3, 4, dim)[:, 1], 3 * normal(1, 67, pairs)
    inputs = (x, angles.cos(), angles.sin())
    real, imaginary, rest = x.split([pairs, pairs, dim - 2 * pairs], dim=-1)
    turned = torch.complex(real, imaginary) * torch.exp(1j * angles)[:, None]
    out = kernels().rope(*inputs)
    for result in (out, REFERENCE.rope(*inputs)):
        assert_close(result, torch.cat([turned.real, turned.imag, rest], dim=-1))
    assert same_bits(kernels().rope(*(x[40:41] for x in inputs)), out[40:41])
    for backend in variants():
        assert same_bits(backend.rope(*inputs), out)
