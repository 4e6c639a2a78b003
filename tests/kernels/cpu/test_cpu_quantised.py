from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from epd_kernels.ops import Fp8Weight, Int4Weight
from epd_kernels.quantization import widen
from tests.kernels.cpu.cases import (
    REFERENCE,
    assert_close,
    examples,
    fp8,
    int4,
    kernels,
    normal,
    same_bits,
    variants,
)


@examples(80)
@given(
    make=st.sampled_from([fp8, int4]),
    rows=st.integers(1, 20),
    inputs=st.integers(1, 70) | st.sampled_from([127, 128, 129, 257, 777]),
    outputs=st.integers(1, 70) | st.just(129),
    group_size=st.sampled_from([32, 64, 96, 128, 256, None]),
    gated=st.booleans(),
)
@example(make=fp8, rows=197, inputs=899, outputs=33, group_size=128, gated=False)
@example(make=int4, rows=197, inputs=904, outputs=17, group_size=None, gated=True)
def test_it_is_right_and_a_row_keeps_its_bits(make, rows, inputs, outputs, group_size, gated):
    if make is int4:
        inputs += -inputs % 8
    weight = make(0, outputs * (1 + gated), inputs, group_size or inputs)
    bias = normal(1, outputs * (1 + gated))
    x, residual = normal(2, rows, inputs + 3)[:, 3:], normal(3, rows, outputs)

    def layer(backend):
        return (backend.gated_linear if gated else backend.linear)(weight, bias, "silu")

    linear = layer(kernels())
    out = linear(x, residual)
    assert_close(out, layer(REFERENCE)(x, residual))
    for other in (linear, *map(layer, variants())):
        for part in (slice(0, rows), slice(rows - 1, rows), slice(0, 1 + rows % 6)):
            assert same_bits(other(x[part], residual[part]), out[part])


def every_fp8_code():
    finite = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    codes = torch.stack([finite.roll(77 * place) for place in range(5)], dim=1)
    return Fp8Weight(codes.view(torch.float8_e4m3fn), normal(0, 254, 1), 5)


def every_nibble_and_zero():
    byte, zeros = torch.cartesian_prod(torch.arange(256), torch.arange(16)).byte().T[:, :, None]
    return Int4Weight(byte + torch.arange(4).byte(), zeros, normal(0, 4096, 1), 8)


@pytest.mark.parametrize("make", [every_fp8_code, every_nibble_and_zero])
def test_every_value_widens_exactly_at_every_place_in_its_word(make):
    weight = make()
    expected = widen(weight).T
    identity = torch.eye(len(expected))
    for backend in [kernels(), *variants()]:
        linear = backend.linear(weight)
        assert torch.equal(torch.cat([linear(row[None]) for row in identity]), expected)
        assert torch.equal(linear(identity.repeat(4, 1)), expected.repeat(4, 1))


@pytest.mark.parametrize(("make", "share"), [(fp8, 0.55), (int4, 0.35)])
@pytest.mark.parametrize("group_size", [128, 1024])
def test_it_stays_narrow_in_memory(make, share, group_size):
    wide = kernels().linear(normal(0, 128, 1024).bfloat16())
    narrow = kernels().linear(make(0, 128, 1024, group_size))
    assert narrow.weight_bytes <= share * wide.weight_bytes


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (fp8, {"group_size": 48}, "group_size must"),
        (fp8, {"group_size": 0}, "group_size must"),
        (fp8, {"scales": torch.ones(3, 1)}, "scales must"),
        (fp8, {"values": torch.ones(3, 64, dtype=torch.uint8)}, "cannot pack"),
        (int4, {"nibbles": torch.ones(3, 30, dtype=torch.uint8)}, "multiple of 8"),
        (int4, {"zeros": torch.ones(2, 2, dtype=torch.uint8)}, "zeros must"),
        (int4, {"zeros": torch.full((3, 2), 16, dtype=torch.uint8)}, "from 0 to 15"),
    ],
)
def test_a_bad_weight_is_refused(make, changes, message):
    kernels().linear(make(0, 3, 64))
    with pytest.raises(ValueError, match=message):
        kernels().linear(replace(make(0, 3, 64), **changes))
