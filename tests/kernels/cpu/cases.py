"""What the CPU kernels' tests share."""

import functools

import torch
from hypothesis import settings

from epd_kernels.cpu import CpuKernels, instruction_sets
from epd_kernels.ops import Fp8Weight, Int4Weight
from epd_kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


@functools.cache
def kernels(threads=2, instruction_set=None):
    return CpuKernels(threads, instruction_set)


def variants():
    """Backends that must all give the bits of `kernels()`."""
    return [kernels(1), kernels(3), *(kernels(2, name) for name in instruction_sets()[1:])]


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def integers(seed, end, *shape, dtype=torch.uint8):
    return torch.randint(end, shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def fp8(seed, outputs, inputs, group_size=32):
    """Any finite codes, with scales that keep a product near 1."""
    codes = integers(seed, 127, outputs, inputs) + 128 * integers(seed + 1, 2, outputs, inputs)
    scales = normal(seed, outputs, -(-inputs // group_size)) / 100 / inputs**0.5
    return Fp8Weight(codes.view(torch.float8_e4m3fn), scales, group_size)


def int4(seed, outputs, inputs, group_size=32):
    scales = normal(seed, outputs, -(-inputs // group_size)) / 8 / inputs**0.5
    nibbles = integers(seed, 256, outputs, inputs // 2)
    return Int4Weight(nibbles, integers(seed + 1, 16, *scales.shape), scales, group_size)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
