"""The device, types, sizes and tolerances that the Triton kernels are tested with."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from epd_kernels.ops import Fp8Weight, Int4Weight
from epd_kernels.quantization import to_int8
from epd_kernels.reference import ReferenceKernels

pytest.importorskip("triton", reason="Triton is published for Linux only")

from epd_kernels.triton import TritonKernels

ROOT = Path(__file__).parents[3]
ON_CARD = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = torch.device("cuda" if ON_CARD else "cpu")
DTYPES = [torch.float16, torch.float32, *([torch.bfloat16] if ON_CARD else [])]

# The oracle works in float64 on the CPU, from the same rounded inputs.
ORACLE = ReferenceKernels(torch.device("cpu"), torch.float64)

# Two roundings at the type's precision. TF32 would miss the float32 bound a hundredfold.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda d: str(d).removeprefix("torch."))
card_only = pytest.mark.skipif(not ON_CARD, reason="needs a GPU")
seeds = st.integers(0, 2**31)


def examples(count):
    """`count` seeded examples in the interpreter, and four times as many on a card."""
    return settings(
        max_examples=count * 4 if ON_CARD else count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def neighbours(*boundaries):
    return [b + d for b in boundaries for d in (1, -1, 0) if b + d > 0]


def around(*boundaries):
    return st.sampled_from(neighbours(*boundaries))


def backend(dtype, exact=True):
    return TritonKernels(DEVICE, dtype, exact=exact)


def run_python(*arguments):
    """Run a process that does not inherit the interpreter."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


class Random:
    def __init__(self, seed, dtype):
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = dtype

    def normal(self, *shape, scale=1.0):
        return (torch.randn(shape, generator=self.generator) * scale).to(DEVICE, self.dtype)

    def order(self, count):
        return torch.randperm(count, generator=self.generator)

    def weight(self, outputs, inputs, name):
        """On the host, in a format such as "dense", "int8", "fp8" or "int4 by 32"."""
        kind, _, size = name.partition(" by ")
        size, dense = (
            int(size or inputs),
            self.normal(outputs, inputs, scale=0.5 * inputs**-0.5).cpu(),
        )
        groups = (outputs, -(-inputs // size))
        scales = 0.5 + torch.rand(groups, generator=self.generator)
        if kind == "fp8":
            return Fp8Weight((256 * dense).to(torch.float8_e4m3fn), scales / 256, size)
        if kind == "int4":
            nibbles = torch.randint(256, (outputs, inputs // 2), generator=self.generator).byte()
            zeros = torch.randint(16, groups, generator=self.generator).byte()
            return Int4Weight(nibbles, zeros, scales * inputs**-0.5 / 16, size)
        return to_int8(dense * scales) if kind == "int8" else dense


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def wide(x):
    return None if x is None else x.cpu().double()


def among_nans(x, before, after):
    """`x` as a slice of wider rows, whose other elements must not be read."""
    rows = x.new_full((*x.shape[:-1], before + x.shape[-1] + after), torch.nan)
    view = rows[..., before : before + x.shape[-1]]
    return view.copy_(x)


def assert_close(actual, expected, dtype):
    assert actual.is_contiguous()
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(wide(actual), wide(expected), rtol=tolerance, atol=tolerance)
