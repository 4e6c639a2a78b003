import gc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from epd_kernels import backends
from epd_kernels.cpu import CpuKernels
from epd_kernels.ops import PagedBatch, SamplingBatch
from tests.kernels.cpu.cases import ints, kernels, normal, same_bits


def test_it_is_the_default_on_a_cpu():
    backend = backends.load("auto", torch.device("cpu"), torch.float32, exact=True, threads=1)
    assert isinstance(backend, CpuKernels)


def test_many_threads_may_call_at_once():
    linear = kernels(3).linear(normal(0, 512, 256).bfloat16())
    inputs = [normal(rows, rows, 256) for rows in range(1, 200, 13)]

    def repeat(x, expected):
        return all(same_bits(linear(x), expected) for _ in range(50))

    expected = [linear(x) for x in inputs]
    with ThreadPoolExecutor(len(inputs)) as executor:
        assert all(executor.map(repeat, inputs, expected))


def test_the_callers_flush_to_zero_mode_is_ignored_and_kept():
    weight, x = torch.full((4096, 4), 1e-20), torch.full((9, 4), 1e-20)
    expected = kernels().linear(weight)(x)
    assert expected.view(torch.int32).all()
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        results = [CpuKernels(threads).linear(weight)(x) for threads in (1, 3)]
        flushed = x * x
    finally:
        torch.set_flush_denormal(False)
    assert all(same_bits(result, expected) for result in results)
    assert not flushed.any()


def test_workers_last_as_long_as_a_layer_needs_them():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    weight, x = torch.ones(256, 2), torch.ones(1, 2)
    gc.collect()
    before = len(threads())
    linear = CpuKernels(9).linear(weight)
    assert linear(x).tolist() == [[2] * 256]
    assert len(threads()) == before + 8
    del linear
    assert len(threads()) < before + 8


def test_a_large_results_memory_is_reused_only_after_its_last_view_is_gone():
    linear, x = CpuKernels(1).linear(torch.ones(1024, 1)), torch.ones(128, 1)
    view = linear(x)[0]
    address = view.data_ptr()
    other = linear(x * 2)
    assert other.data_ptr() != address
    assert view.eq(1).all()
    del view
    assert linear(x).data_ptr() == address


def linear(x=None, residual=None):
    return kernels().linear(torch.ones(3, 4))(torch.ones(2, 4) if x is None else x, residual)


def rope(**changes):
    q, kv, angles = torch.ones(1, 4, 8), torch.ones(1, 2, 8), torch.ones(1, 4)
    pool, slots = torch.zeros(3, 2, 2, 16, 8), ints([47])
    arguments = {"q": q, "k": kv, "v": kv, "cos": angles, "sin": angles, "pool": pool}
    return kernels().rope_write_kv(**{**arguments, "slots": slots, **changes})


def paged(starts=(0, 2), lengths=(17,), tables=((0, 2),), heads=4, pool=None, **mask):
    pool = torch.zeros(3, 2, 2, 16, 8) if pool is None else pool
    batch = PagedBatch(ints(starts), ints(lengths), ints(tables), 2, 32)
    return kernels().paged_attention(torch.ones(2, heads, 8), pool, batch, 1.0, **mask)


def activate(factor=None):
    return kernels().activate(torch.ones(2, 3, 4), "tanh", factor)


def varlen(starts=(0, 4), dim=8, keys=4):
    q = torch.ones(4, 2, dim)
    return kernels().varlen_attention(q, q[:keys], q, ints(starts), 4, 1.0)


def sample(vocabulary=5, rows=1):
    one = torch.ones(1)
    batch = SamplingBatch(one, ints([0]), one, one, torch.tensor([0]))
    return kernels().sample(torch.ones(rows, vocabulary), batch)


def logprobs(token=4, top=2):
    return kernels().logprobs(torch.ones(1, 5), ints([token]), top)


@pytest.mark.parametrize(
    ("call", "changes", "message"),
    [
        (linear, {"x": torch.ones(2, 5)}, "x must"),
        (linear, {"x": torch.ones(4)}, "x must"),
        (linear, {"x": torch.ones(2, 4).half()}, "x must"),
        (linear, {"x": torch.ones(2, 1).expand(2, 4)}, "x must"),
        (linear, {"x": torch.ones(2, 4, device="meta")}, "x must"),
        (linear, {"residual": torch.ones(1, 3)}, "residual must"),
        (activate, {"factor": torch.ones(2, 3, 1)}, "factor must"),
        (rope, {"slots": ints([48])}, "slot is outside"),
        (rope, {"slots": ints([-1])}, "slot is outside"),
        (rope, {"slots": torch.tensor([0])}, "slots must"),
        (rope, {"v": torch.ones(1, 1, 8)}, "v must"),
        (rope, {"sin": torch.ones(1, 3)}, "sin must"),
        (rope, {"cos": torch.ones(1, 5), "sin": torch.ones(1, 5)}, "does not have 5 pairs"),
        (rope, {"pool": torch.zeros(3, 2, 2, 8, 8)}, "block size"),
        (paged, {"tables": [[0, 3]]}, "block outside"),
        (paged, {"tables": [[-1, 0]]}, "block outside"),
        (paged, {"lengths": [33]}, "longer than its block table"),
        (paged, {"lengths": [1]}, "shorter than its queries"),
        (paged, {"starts": [0, 3]}, "starts must rise"),
        (paged, {"starts": [1, 2]}, "starts must rise"),
        (paged, {"starts": [0, 1, 2]}, "query_starts must"),
        (paged, {"window": 0}, "at least one position"),
        (paged, {"window": 2, "tables": [[-1, 0]]}, "block outside"),
        (paged, {"last_visible": ints([16])}, "last_visible must"),
        (paged, {"last_visible": ints([14, 16])}, "before its query"),
        (paged, {"last_visible": ints([15, 17])}, "past the context"),
        (paged, {"heads": 3}, "cannot share"),
        (paged, {"pool": torch.zeros(3, 2, 2, 16, 4)}, "pool must"),
        (paged, {"pool": torch.zeros(3, 2, 1, 16, 8).expand(3, 2, 2, 16, 8)}, "contiguous"),
        (varlen, {"starts": [0, 5, 4]}, "starts must rise"),
        (varlen, {"starts": []}, "starts must"),
        (varlen, {"dim": 514}, "at most 512"),
        (varlen, {"keys": 3}, "k must"),
        (sample, {"rows": 2}, "temperature must"),
        (sample, {"vocabulary": 0}, "at least one column"),
        (logprobs, {"token": 5}, "outside the vocabulary"),
        (logprobs, {"token": -1}, "outside the vocabulary"),
        (logprobs, {"top": 21}, "top must"),
    ],
)
def test_a_bad_argument_is_refused(call, changes, message):
    call()
    with pytest.raises(ValueError, match=message):
        call(**changes)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CpuKernels(0), "threads"),
        (lambda: CpuKernels(1, "mmx"), "no instruction set"),
        (lambda: kernels().linear(torch.ones(2, 2).double()), "cannot pack"),
        (lambda: kernels().linear(torch.ones(2, 2), torch.ones(3)), "bias must"),
        (lambda: kernels().linear(torch.ones(2, 2), None, "swish"), "unknown activation"),
        (lambda: kernels().gated_linear(torch.ones(3, 2), None, "silu"), "cannot have shape"),
        (lambda: kernels().layer_norm(torch.ones(2), torch.ones(1), 1e-5), "bias must"),
    ],
)
def test_a_bad_layer_or_backend_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("rows", [2, 300], ids=["small results", "cached results"])
def test_a_replay_follows_its_inputs_with_the_bits_of_an_eager_call(rows):
    table, ids = normal(0, 9, 256).bfloat16(), torch.zeros(rows, dtype=torch.int32)
    layer = kernels().linear(normal(1, 256, 256))

    def compute():
        x = layer(table.index_select(0, ids).float())
        x[:, :3] *= 2
        return layer(torch.cat(x.chunk(2, dim=1)[::-1], dim=1).view(rows, -1), x)

    recording = kernels().record(compute)
    for seed in range(3):
        ids.copy_(torch.arange(seed, seed + rows) % 9)
        expected = compute()
        bystanders = [layer(torch.zeros(rows, 256)) for _ in range(8)]
        assert same_bits(recording.launch()(), expected)
        assert not any(each.any() for each in bystanders)


def test_a_computation_that_reads_a_value_cannot_be_recorded():
    x = torch.ones(1)
    with pytest.raises(ValueError, match="reads a tensor's value"):
        kernels().record(lambda: x * x.item())


def test_a_recording_leaves_out_other_threads_calls():
    layer, x = kernels().linear(torch.ones(1, 1)), torch.ones(1, 1)
    with ThreadPoolExecutor(1) as other:
        recording = kernels().record(lambda: other.submit(layer, x).result())
    x *= 2
    assert recording.launch()().item() == 1
