import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epd_kernels.ops import Fp8Weight, Int4Weight
from epd_kernels.quantization import widen
from tests.kernels.gpu.rig import (
    DEVICE,
    ON_CARD,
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

tiles = pytest.importorskip("epd_kernels.triton.tiles")

# (activation, gated, float32 output)
KINDS = [
    (None, False, False),
    (None, False, True),
    ("gelu", False, False),
    ("gelu_tanh", False, False),
    ("silu", True, False),
]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind)))

# (inputs, outputs). On a card each alignment compiles anew, so the list is short.
SHAPES = [(200, 136), (64, 128), (129, 65), (12, 4), (136, 264), (63, 127)]
if ON_CARD:
    SHAPES = [(200, 136), (129, 65), (3420, 1280), (3584, 1152)]


def build(kernels, kind, weight, bias):
    activation, gated, float32_output = kind
    bias = None if bias is None else bias.cpu()
    if gated:
        return kernels.gated_linear(weight, bias, activation)
    return kernels.linear(weight, bias, activation, float32_output=float32_output)


def parameters(random, kind, inputs, outputs):
    features = 2 * outputs if kind[1] else outputs
    return random.weight(features, inputs, "dense"), random.normal(features, scale=0.5)


@each_dtype
@each_kind
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "vendor"])
@examples(5)
@given(
    seed=seeds,
    shape=st.sampled_from(SHAPES),
    rows=around(1, 16, 64, 128, 256),
    biased=st.booleans(),
    skip=st.booleans(),
    margin=st.sampled_from([0, 8, 3]),
)
def test_matches_the_reference(dtype, kind, exact, seed, shape, rows, biased, skip, margin):
    random = Random(seed, dtype)
    weight, bias = parameters(random, kind, *shape)
    bias = bias if biased else None
    x = among_nans(random.normal(rows, shape[0]), margin, margin)
    residual = among_nans(random.normal(rows, shape[1]), margin, 8) if skip else None

    y = build(backend(dtype, exact), kind, weight, bias)(x, residual)

    assert y.dtype == (torch.float32 if kind[2] else dtype)
    expected = build(ORACLE, kind, weight, bias)(wide(x), wide(residual))
    assert_close(y, expected, dtype)


@each_dtype
@each_kind
@examples(2)
@given(seed=seeds, shape=st.sampled_from(SHAPES), rows=around(256), data=st.data())
def test_a_row_has_the_same_bits_in_any_tile_and_batch(dtype, kind, seed, shape, rows, data):
    random = Random(seed, dtype)
    layer = build(backend(dtype), kind, *parameters(random, kind, *shape))
    x, residual = random.normal(rows, shape[0]), random.normal(rows, shape[1])
    together = layer(x, residual)

    row = data.draw(st.integers(0, rows - 1))
    assert torch.equal(layer(x[row : row + 1], residual[row : row + 1])[0], together[row])
    for tile in layer.tiles:
        some = random.order(rows)[: tile.tokens + 1]
        assert torch.equal(layer.run(x[some], residual[some], tile), together[some]), tile


@each_dtype
@pytest.mark.parametrize(
    ("weight_format", "kind"),
    [
        ("int8", KINDS[1]),
        ("int8", KINDS[-1]),
        ("fp8", KINDS[1]),
        ("fp8 by 128", KINDS[-1]),
        ("fp8 by 96", KINDS[0]),
        ("int4", KINDS[2]),
        ("int4 by 64", KINDS[1]),
        ("int4 by 32", KINDS[-1]),
    ],
    ids=str,
)
def test_narrow_weights_are_right_and_a_row_keeps_its_bits(dtype, weight_format, kind):
    random, features = Random(0, dtype), 80 if kind[1] else 40
    weight, bias = random.weight(features, 200, weight_format), random.normal(features)
    x, residual = random.normal(18, 200), random.normal(18, 40)
    layer = build(backend(dtype), kind, weight, bias)

    y = layer(x, residual)

    assert_close(y, build(ORACLE, kind, weight, bias)(wide(x), wide(residual)), y.dtype)
    for tile in layer.tiles:
        assert torch.equal(layer.run(x[15:], residual[15:], tile), y[15:]), tile
    inexact = build(backend(dtype, exact=False), kind, weight, bias)
    assert torch.equal(inexact(x[:1], residual[:1]), y[:1])


@each_dtype
def test_every_fp8_and_every_nibble_and_zero_is_widened_exactly(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    finite = codes.where(codes & 127 != 127, 0).view(torch.float8_e4m3fn)
    scales, zeros = torch.full((16, 1), 0.3).half().float(), codes[:16, None]
    for weight in [
        Fp8Weight(finite.view(8, 32), scales[:8], 32),
        Int4Weight((17 * codes[:16] ^ 5).repeat(16, 1), zeros, scales, 32),
    ]:
        layer = backend(dtype).linear(weight, float32_output=True)
        assert torch.equal(layer(torch.eye(32).to(DEVICE, dtype)).cpu(), widen(weight).T)


@pytest.mark.parametrize(
    ("weight_format", "share"), [("fp8 by 128", 0.52), ("int4 by 128", 0.27), ("int4 by 32", 0.32)]
)
def test_narrow_weights_stay_narrow(weight_format, share):
    weight = Random(0, torch.float16).weight(128, 512, weight_format)
    packed = backend(torch.float16).linear(weight)._weights
    assert packed.values.nbytes + packed.scales.nbytes <= share * 2 * 128 * 512


@pytest.mark.parametrize("rows", [48, 64, 96, 128, 192, 256])
def test_a_7b_models_layers_keep_an_h100_busy_in_a_decode_step(rows):
    def programs(features):
        choices = tiles.tiles_for(90, torch.bfloat16).matmul
        return tiles.quickest_tile(choices, features, rows, 132).programs(features, rows)

    assert 110 <= programs(3584) <= 132  # the two layers that write the hidden state
    assert programs(4608) > 132 / 2  # q, k and v: halving a tile of 72 programs makes two waves
    assert programs(2 * 18944) > 2 * 132


def test_covers_every_row_of_a_batch_longer_than_one_band_of_programs():
    random = Random(0, torch.float16)
    weight, x = random.normal(136, 16, scale=0.25), random.normal(2048 + 300, 16)
    y = backend(torch.float16).linear(weight.cpu())(x)
    assert_close(y, ORACLE.linear(weight)(wide(x)), torch.float16)


def test_float32_output_is_not_rounded_to_the_activations_type():
    random = Random(0, torch.float16)
    weight, x = random.normal(40, 72, scale=0.1), random.normal(3, 72)
    y = backend(torch.float16).linear(weight.cpu(), float32_output=True)(x)
    assert_close(y, wide(x) @ wide(weight).T, torch.float32)


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "vendor"])
def test_a_layer_owns_its_weights(exact):
    weight, x = torch.eye(16), Random(0, torch.float32).normal(2, 16)
    layer = backend(torch.float32, exact).linear(weight)
    weight.zero_()
    assert torch.equal(layer(x), x)


def test_refuses_rows_of_another_width():
    layer = backend(torch.float32).linear(torch.eye(16))
    with pytest.raises(ValueError, match="takes 16 inputs, not 200"):
        layer(Random(0, torch.float32).normal(2, 200))
