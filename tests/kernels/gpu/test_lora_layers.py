"""Layers with LoRA adapters on the GPU's kernels, whose 16-bit rounding a CPU would not show."""

import pytest
import torch

from epd.models.networks import stacking
from epd.models.networks.lora import Adapters, Factors
from epd.models.networks.matrices import Matrix
from epd.models.shards import Shard
from tests.kernels.gpu.rig import ORACLE, Random, assert_close, backend, each_dtype, ints, wide

INPUTS, OUTPUTS = 72, 40
RANKS = {"narrow": {"up": 3}, "wide": {"gate": 70, "up": 66}}
KINDS = ["plain", "activated", "gated", "gated, of two formats"]


def factors(name, module):
    rank = RANKS[name][module]
    random = Random(rank, torch.bfloat16)  # so that every type holds them, or nearly
    a, b = random.normal(rank, INPUTS, scale=0.05), random.normal(OUTPUTS, rank, scale=0.05)
    return Factors(module, a.cpu().float(), b.cpu())


def run(kernels, kind, loaded, x, residual, names):
    """Row i has the adapter `names[i]`, or None."""
    random = Random(0, torch.float16)
    formats = "dense", "int8" if "formats" in kind else "dense"
    matrices = [Matrix(random.weight(OUTPUTS, INPUTS, name), OUTPUTS) for name in formats]
    read = {name: {module: factors(name, module) for module in RANKS[name]} for name in loaded}
    adapters = Adapters(read, dict.fromkeys(loaded, ""), str, kernels)
    update = adapters.low_rank(dict.fromkeys(("gate", "up"), Shard().whole(OUTPUTS)), INPUTS)
    if any(names):
        adapters.select(ints([[None, *loaded].index(name) for name in names]).to(kernels.device))
    if kind.startswith("gated"):
        return stacking.gated_linear(kernels, matrices, None, "silu", update)(x)
    activation, added = ("gelu", None) if kind == "activated" else (None, residual)
    return stacking.linear(kernels, matrices, None, activation, update=update)(x, added)


@each_dtype
@pytest.mark.parametrize("kind", KINDS)
def test_each_row_has_the_bits_that_it_has_without_the_other_adapters(kind, dtype):
    kernels, random = backend(dtype), Random(1, dtype)
    names = ["wide", None, "narrow"] * 4
    x, residual = random.normal(len(names), INPUTS), random.normal(len(names), 2 * OUTPUTS)
    mixed = run(kernels, kind, list(RANKS), x, residual, names)
    assert_close(mixed, run(ORACLE, kind, list(RANKS), wide(x), wide(residual), names), dtype)
    for first, name in enumerate(names[:3]):
        own = slice(first, None, 3)
        alone = run(kernels, kind, [name] if name else [], x[own], residual[own], names[own])
        assert torch.equal(mixed[own].contiguous().view(torch.uint8), alone.view(torch.uint8))
