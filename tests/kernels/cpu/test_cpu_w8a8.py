"""Layers that round their activations too: every instruction set gives the definition's bits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epd_kernels.ops import MAX_W8A8_INPUTS, W8A8Weight
from epd_kernels.quantization import rotate, to_int8, to_w8a8, widen
from tests.kernels import w8a8_cases
from tests.kernels.cpu.cases import (
    REFERENCE,
    assert_close,
    examples,
    kernels,
    normal,
    same_bits,
    variants,
)

sizes = st.sampled_from([1, 3, 15, 16, 17, 31, 33, 63, 64, 65, 130, 200])
row_counts = st.sampled_from([0, 1, 2, 5, 6, 7, 17, 95, 96, 97, 200])


def backends():
    return [kernels(), *variants()]


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@examples(40)
@given(row_counts, sizes, sizes, st.booleans())
def test_every_variant_has_the_bits_of_the_reference(rows, inputs, outputs, plain):
    weight, bias = to_w8a8(normal(0, outputs, inputs)), None if plain else normal(1, outputs)
    x = normal(2, rows, inputs + 5)[:, 2:-3]
    residual = None if plain else normal(3, rows, outputs + 3)[:, 1:-2]
    expected = REFERENCE.linear(weight, bias)(x, residual)
    for backend in backends():
        assert torch.equal(backend.linear(weight, bias)(x, residual), expected)


@examples(20)
@given(sizes, sizes, st.sampled_from(["silu", "gelu", "gelu_tanh", "quick_gelu"]), st.booleans())
def test_an_activated_row_has_the_same_bits_in_any_batch(inputs, outputs, activation, gated):
    rows = 2 * outputs if gated else outputs
    parts = to_w8a8(normal(0, rows, inputs) / inputs**0.5), normal(1, rows), activation
    x, residual = normal(2, 103, inputs), normal(3, 103, outputs)

    def layer(backend):
        return (backend.gated_linear if gated else backend.linear)(*parts)

    whole = layer(kernels())(x, residual)
    assert_close(whole, layer(REFERENCE)(x, residual))
    for backend in backends():
        for part in (slice(0, 1), slice(5, 12), slice(1, 103)):
            assert same_bits(layer(backend)(x[part], residual[part]), whole[part])


@pytest.mark.parametrize("inputs", [64, 4352, MAX_W8A8_INPUTS])
def test_no_sum_saturates_or_overflows(inputs):
    x, weight, expected = w8a8_cases.saturating(inputs)
    assert expected.abs().max() == 127 * 128 * inputs
    for backend in [REFERENCE, *backends()]:
        assert torch.equal(backend.linear(weight)(x), expected)


def test_awkward_rows_round_alike_and_one_that_is_not_finite_spoils_only_itself():
    x, weight = w8a8_cases.awkward_rows(200), to_w8a8(normal(0, 70, 200))
    expected = REFERENCE.linear(weight)(x[:-4])
    assert expected.isfinite().all()
    for backend in [REFERENCE, *backends()]:
        y = backend.linear(weight)(x)
        assert torch.equal(y[:-4], expected)
        assert y[-4:].isnan().all()


def test_the_rotation_is_sylvesters_hadamard_matrix():
    matrix = torch.ones(1, 1)
    for _ in range(6):
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    assert torch.equal(rotate(torch.eye(128)), torch.block_diag(matrix, matrix))


def test_an_outlier_does_not_drown_the_other_inputs():
    """The outlier's own weights are small, as they are in a trained tower."""
    x, dense = normal(0, 50, 300), normal(1, 40, 300)
    x[:, 7], dense[:, 7] = 100, dense[:, 7] / 100
    weight, expected = to_w8a8(dense), x @ dense.T
    assert relative_error(widen(weight), dense) < 0.01
    unrotated = widen(to_int8(x)) @ widen(to_int8(dense)).T
    error = relative_error(kernels().linear(weight)(x), expected)
    assert error < 0.07 < relative_error(unrotated, expected) / 3


def test_a_recording_rounds_each_replays_rows():
    layer, x = kernels().linear(to_w8a8(normal(0, 70, 100))), normal(1, 3, 100)
    recording = kernels().record(lambda: layer(x))
    x.copy_(normal(2, 3, 100) * 9)
    assert same_bits(recording.launch()(), layer(x))


def test_what_would_be_read_wrongly_is_refused():
    weight = to_w8a8(normal(0, 7, 100))
    with pytest.raises(ValueError, match=r"x must be .* \[2, 100\]"):
        kernels().linear(weight)(normal(1, 2, 128))
    with pytest.raises(ValueError, match=r"weight must be torch.int8 \[7, 192\]"):
        kernels().linear(W8A8Weight(weight.values, weight.scales, 129))
    with pytest.raises(ValueError, match="cannot have shape"):
        kernels().gated_linear(weight, None, "silu")
    with pytest.raises(ValueError, match="experts cannot"):
        kernels().grouped_linear([weight])
    with pytest.raises(ValueError, match="1 to 131072 inputs"):
        to_w8a8(normal(0, 1, MAX_W8A8_INPUTS + 1))
