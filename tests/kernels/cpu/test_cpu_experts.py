import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from epd_kernels.quantization import to_int8
from tests.kernels.cpu.cases import (
    REFERENCE,
    assert_close,
    examples,
    fp8,
    int4,
    integers,
    ints,
    kernels,
    normal,
    same_bits,
    variants,
)


def bf16(seed, outputs, inputs):
    return (normal(seed, outputs, inputs) / inputs**0.5).bfloat16()


def int8(seed, outputs, inputs):
    return to_int8(bf16(seed, outputs, inputs))


def float32_of_which_some_narrow(seed, outputs, inputs):
    return bf16(seed, outputs, inputs).float() + seed % 2 * 1e-4


@examples(40)
@given(
    make=st.sampled_from([bf16, int8, fp8, int4, float32_of_which_some_narrow]),
    rows=st.integers(1, 20),
    k=st.integers(1, 4),
    count=st.integers(1, 9),
    outputs=st.integers(1, 70),
    gated=st.booleans(),
    shared_input=st.booleans(),
)
@example(make=bf16, rows=230, k=2, count=2, outputs=20, gated=True, shared_input=True)
@example(make=int4, rows=20, k=4, count=40, outputs=330, gated=False, shared_input=False)
def test_a_row_gets_the_bits_of_its_experts_own_layer(
    make, rows, k, count, outputs, gated, shared_input
):
    weights = [make(seed, outputs * (1 + gated), 40) for seed in range(count)]
    activation = "silu" if gated else None
    x = normal(0, rows, 1 if shared_input else k, 43)[:, :, 3:].expand(rows, k, 40)
    experts = integers(1, count, rows, k + 1, dtype=torch.int32)[:, 1:]
    out = kernels().grouped_linear(weights, activation)(x, experts)
    assert_close(out, REFERENCE.grouped_linear(weights, activation)(x, experts))
    build = kernels().gated_linear if gated else kernels().linear
    for number, weight in enumerate(weights):
        chosen = experts == number
        assert same_bits(build(weight, None, activation)(x[chosen]), out[chosen])
    for backend in variants():
        assert same_bits(backend.grouped_linear(weights, activation)(x, experts), out)


@pytest.mark.parametrize(("count", "k"), [(1, 1), (5, 5), (60, 4), (512, 16), (40, 33)])
@pytest.mark.parametrize("renormalise", [False, True])
def test_routing_breaks_ties_downwards_and_a_row_keeps_its_bits(count, k, renormalise):
    logits = (3 * normal(0, 37, count + 1))[:, 1:]
    logits[::2] = logits[::2].round()
    out, expected = (b.route(logits, k, renormalise=renormalise) for b in (kernels(), REFERENCE))
    assert torch.equal(out.experts, expected.experts)
    assert_close(out.weights, expected.weights)
    for backend in variants():
        part = backend.route(logits[19:], k, renormalise=renormalise)
        assert torch.equal(part.experts, out.experts[19:])
        assert same_bits(part.weights, out.weights[19:])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_any_row_goes_to_distinct_experts_that_exist(bad):
    logits = normal(0, 3, 40)
    logits[0], logits[1, ::3], logits[2, 2:] = bad, bad, bad
    experts = kernels().route(logits, 6, renormalise=True).experts
    assert (experts.diff() > 0).all()
    assert ((experts >= 0) & (experts < 40)).all()


@pytest.mark.parametrize(("k", "width"), [(1, 1), (3, 37), (16, 64)])
def test_combine_is_right_and_a_row_keeps_its_bits(k, width):
    outputs, weights = normal(0, 35, k, width + 1)[:, :, 1:], normal(1, 35, k + 1)[:, 1:]
    residual = normal(2, 35, width + 1)[:, 1:]
    out = kernels().combine(outputs, weights, residual)
    assert_close(out, REFERENCE.combine(outputs, weights, residual))
    for backend in variants():
        assert same_bits(backend.combine(outputs[19:], weights[19:]) + residual[19:], out[19:])


def test_a_replay_routes_by_its_inputs_later_values():
    backend, x = kernels(), normal(0, 3, 32)
    router = backend.linear(bf16(0, 12, 32))
    up = backend.grouped_linear([fp8(seed, 48, 32) for seed in range(12)], "silu")
    down = backend.grouped_linear([int4(seed, 32, 24) for seed in range(12)])

    def compute():
        routing = backend.route(router(x), 2, renormalise=True)
        hidden = backend.activate(up(x[:, None].expand(3, 2, 32), routing.experts), "tanh")
        return backend.combine(down(hidden, routing.experts), routing.weights, x)

    recording = backend.record(compute)
    for seed in range(1, 4):
        x.copy_(normal(seed, 3, 32))
        assert same_bits(recording.launch()(), compute())


def test_no_rows_give_no_rows():
    routing = kernels().route(torch.empty(0, 4), 2, renormalise=False)
    outputs = kernels().grouped_linear([torch.ones(3, 5)])(torch.empty(0, 2, 5), routing.experts)
    assert kernels().combine(outputs, routing.weights).shape == (0, 3)


def grouped(experts=((0, 1),), shapes=((3, 4), (3, 4))):
    layer = kernels().grouped_linear([torch.ones(shape) for shape in shapes])
    return layer(torch.ones(1, 2, 4), ints(experts))


def route(k=4):
    return kernels().route(torch.ones(1, 4), k, renormalise=False)


def combine(k=2, width=4):
    return kernels().combine(torch.ones(1, 2, 4), torch.ones(1, k), torch.ones(1, width))


@pytest.mark.parametrize(
    ("call", "changes", "message"),
    [
        (grouped, {"experts": [[0, 2]]}, "does not exist"),
        (grouped, {"experts": [[-1, 1]]}, "does not exist"),
        (grouped, {"experts": [[0, 1, 1]]}, "x must"),
        (grouped, {"shapes": [(3, 4), (3, 5)]}, "one shape"),
        (grouped, {"shapes": []}, "one shape"),
        (route, {"k": 5}, "cannot choose"),
        (route, {"k": 0}, "cannot choose"),
        (combine, {"k": 1}, "weights must"),
        (combine, {"width": 3}, "residual must"),
    ],
)
def test_a_bad_argument_is_refused(call, changes, message):
    call()
    with pytest.raises(ValueError, match=message):
        call(**changes)
