"""What the CPU kernels' tests share."""

import functools

import torch
from hypothesis import settings

from epd_kernels.cpu import CpuKernels, instruction_sets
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


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
