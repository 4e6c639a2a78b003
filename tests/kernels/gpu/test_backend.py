from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from epd_kernels import backends
from epd_kernels.ops import PagedBatch, SamplingBatch
from tests.kernels.gpu.rig import DEVICE, ON_CARD, Random, backend, card_only, ints, run_python


def test_is_loaded_by_name_and_names_what_decides_its_bits():
    kernels = backends.load("triton", DEVICE, torch.float16, exact=False, threads=1)
    assert (kernels.name, kernels.dtype, kernels.exact) == ("triton", torch.float16, False)
    assert kernels.device_class.startswith("sm_" if ON_CARD else "interpreter")


@pytest.mark.skipif(ON_CARD, reason="is about the interpreter")
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(ValueError, match="bfloat16 wrong; use float32 or float16"):
        backend(torch.bfloat16)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("pass", "need a GPU, not cpu"),
        ("os.environ['TRITON_INTERPRET'] = '1'", "changed after triton was imported"),
    ],
)
def test_a_cpu_is_refused_unless_the_interpreter_was_asked_for_in_time(setup, message):
    script = (
        f"import os, torch, triton; {setup}; from epd_kernels.triton import TritonKernels; "
        "TritonKernels(torch.device('cpu'), torch.float32, exact=True)"
    )
    error = run_python("-c", script).stderr.splitlines()[-1]
    assert error.startswith("ValueError")
    assert message in error


def test_several_threads_may_call_at_once():
    random = Random(0, torch.float32)
    layer = backend(torch.float32).linear(random.normal(256, 256).cpu())
    inputs = [random.normal(rows, 256) for rows in (70, 3, 130, 20)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(layer, inputs))
    assert all(torch.equal(y, layer(x)) for x, y in zip(inputs, results, strict=True))


@card_only
def test_a_captured_decode_step_follows_its_inputs_with_the_bits_of_an_eager_one():
    kernels, random = backend(torch.bfloat16), Random(0, torch.bfloat16)
    norm = kernels.rms_norm(random.normal(512).cpu(), 1e-6)
    qkv = kernels.linear(random.normal(6 * 128, 512, scale=0.05).cpu())
    head = kernels.linear(random.normal(9000, 512, scale=0.2).cpu(), float32_output=True)
    x, angles = random.normal(2, 512), random.normal(2, 64).float()
    pool, tables = random.normal(512, 2, 1, 16, 128), random.order(512).view(2, 256)
    tables, starts, lens = tables.to(DEVICE, torch.int32), ints([0, 1, 2]), ints([1, 1])
    ones = torch.ones(2, device=DEVICE)
    settings = SamplingBatch(ones, ints([0, 40]), 0.9 * ones, 0 * ones, ints([1, 2], torch.int64))

    def step(max_context_len):
        last = lens - 1
        slots = tables.gather(1, last[:, None].long() // 16)[:, 0] * 16 + last % 16
        q, k, v = qkv(norm(x)).view(2, 6, 128).split([4, 1, 1], dim=1)
        q = kernels.rope_write_kv(q, k, v, angles.cos(), angles.sin(), pool, slots)
        batch = PagedBatch(starts, lens, tables, 1, max_context_len)
        logits = head(kernels.paged_attention(q, pool, batch, 0.1).flatten(1))
        tokens = kernels.sample(logits, settings)
        return logits, tokens, *vars(kernels.logprobs(logits, tokens, 5)).values()

    step(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(4096)
    for contexts in ([3000, 17], [512, 513], [2, 4096]):
        lens.copy_(ints(contexts))
        x.copy_(random.normal(2, 512))
        graph.replay()
        assert all(map(torch.equal, captured, step(max(contexts))))
