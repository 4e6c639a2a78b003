import pytest
import torch

from tests.kernels.gpu.rig import (
    DEVICE,
    ORACLE,
    Random,
    among_nans,
    assert_close,
    backend,
    each_dtype,
    ints,
    wide,
)

grouped = pytest.importorskip("epd_kernels.triton.grouped_matmul")


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("experts", "k"), [(512, 16), (60, 4), (3, 3)])
def test_routes_as_the_reference_does_with_the_same_bits_in_any_batch(experts, k, renormalise):
    kernels = backend(torch.float32)
    logits = Random(k, torch.float32).normal(3, experts, scale=2.0) + 90
    logits[1] = logits[1].round()  # ties
    logits[2, 1:] = -torch.inf  # which tie with the lanes past the last expert

    routing = kernels.route(among_nans(logits, 8, 8), k, renormalise=renormalise)

    expected = ORACLE.route(wide(logits), k, renormalise=renormalise)
    assert torch.equal(routing.experts.cpu(), expected.experts)
    assert_close(routing.weights, expected.weights, torch.float32)
    alone = kernels.route(logits[1:2], k, renormalise=renormalise)
    assert torch.equal(alone.weights, routing.weights[1:2])


def test_any_row_gets_distinct_experts_that_exist():
    logits = torch.full((2, 5), torch.nan, device=DEVICE)
    logits[1, 4] = torch.inf
    routing = backend(torch.float32).route(logits, 3, renormalise=True)
    assert routing.experts.tolist() == [[0, 1, 2], [0, 1, 4]]


@each_dtype
def test_combines_as_the_reference_does_with_the_same_bits_in_any_batch(dtype):
    kernels, random = backend(dtype), Random(0, dtype)
    outputs, residual = among_nans(random.normal(3, 5, 1032), 8, 8), random.normal(3, 1032)
    weights = random.normal(3, 5).float().softmax(1)
    for skip in (None, among_nans(residual, 8, 16)):
        y = kernels.combine(outputs, weights, skip)
        assert_close(y, ORACLE.combine(wide(outputs), wide(weights), wide(skip)), dtype)
    assert torch.equal(kernels.combine(outputs[2:], weights[2:], residual[2:]), y[2:])


def test_a_rows_experts_are_summed_from_first_to_last_and_then_its_residual():
    terms = torch.tensor([2.0**24, 1, 1, -(2.0**24), 0.5], device=DEVICE)
    y = backend(torch.float32).combine(
        terms[None, :4, None], torch.ones_like(terms[None, :4]), terms[None, 4:]
    )
    assert y.item() == 0.5


@pytest.mark.parametrize(
    "counts", [[0, 9, 0, 4, 1, 0], [1, 0, 0, 0, 0, 1], [0, 0, 70], [3, 5, 3, 5]], ids=str
)
def test_the_jobs_hold_each_pair_once_and_under_its_own_expert(counts, monkeypatch):
    if grouped.INTERPRETED:  # so that pairs and jobs take several reads
        monkeypatch.setattr(grouped, "_SCAN", grouped.tl.constexpr(16))
    pairs, tile = sum(counts), 4
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    experts = experts[Random(0, None).order(pairs)].tolist()
    room = min(pairs, pairs // tile + len(counts))
    order, jobs = ints([-9] * pairs), ints([[-9] * 3] * (room + 1))
    grouped.Launcher.open(DEVICE)(
        grouped.group_pairs_kernel, (len(counts),), ints(experts), order, jobs, pairs, tile
    )
    assert jobs[:room].min() >= 0
    assert jobs[room].tolist() == [-9] * 3
    placed = [
        (pair, expert)
        for expert, first, end in jobs.tolist()
        for pair in order[first : min(end, first + tile)].tolist()
    ]
    assert sorted(placed) == list(enumerate(experts))


@pytest.mark.parametrize(
    ("dtype", "weight_format", "activation"),
    [
        (torch.float32, "dense", None),
        (torch.float16, "dense", "gelu_tanh"),
        (torch.float16, "int8", None),
        (torch.float16, "fp8 by 128", "silu"),
        (torch.float16, "int4 by 32", None),
    ],
    ids=str,
)
def test_a_pair_has_the_bits_of_its_experts_own_layer_in_any_tile_and_batch(
    dtype, weight_format, activation
):
    kernels, random = backend(dtype), Random(0, dtype)
    weights = [random.weight(144 if activation else 72, 136, weight_format) for _ in range(4)]
    # Expert 3 has more pairs than the smallest tile, and expert 1 none.
    experts = ints([[0, 3]] * 15 + [[2, 3]] * 2)
    x = among_nans(random.normal(17, 1 if activation else 2, 136), 8, 8).expand(-1, 2, -1)
    layer = kernels.grouped_linear(weights, activation)

    y = layer(x, experts)

    assert_close(y, ORACLE.grouped_linear(weights, activation)(wide(x), experts.cpu()), dtype)
    own = (
        kernels.gated_linear(weights[2], None, activation)
        if activation
        else kernels.linear(weights[2])
    )
    assert torch.equal(own(x[15:, 0]), y[15:, 0])
    for tile in layer.tiles:
        assert torch.equal(layer.run(x[16:, 1:], experts[16:, 1:], tile), y[16:, 1:]), tile


def test_refuses_rows_of_another_width_and_more_experts_than_there_are():
    kernels, x = backend(torch.float32), Random(0, torch.float32).normal(1, 1, 8)
    with pytest.raises(ValueError, match="takes 16 inputs, not 8"):
        kernels.grouped_linear([torch.eye(16)])(x, ints([[0]]))
    with pytest.raises(ValueError, match="cannot choose 9 of 8 experts"):
        kernels.route(x[0], 9, renormalise=True)
