"""How kernels reach a device, and how tensors reach a kernel without changing its binary."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from epd_kernels.triton.arithmetic import INTERPRETED
from epd_kernels.triton.interpreter import interpret

_MAX_STRIDE = 1 << 22  # offsets within a tile of 256 rows then fit in 32 bits


class Launcher:
    """Runs kernels on one device, and knows the two facts about it that tiles depend on."""

    def __init__(self, device: torch.device, capability: int, multiprocessors: int) -> None:
        self.device = device
        self.capability = capability  # 90 for sm_90
        self.multiprocessors = multiprocessors

    @staticmethod
    def open(device: torch.device) -> "Launcher":
        if isinstance(tl.sum, triton.JITFunction) == bool(INTERPRETED):
            raise ValueError("TRITON_INTERPRET changed after triton was imported; set it earlier")
        if INTERPRETED:
            return Launcher(device, capability=90, multiprocessors=1)
        if device.type != "cuda":
            raise ValueError(
                f"the triton kernels need a GPU, not {device}; use --kernels cpu, or set "
                "TRITON_INTERPRET=1 to run them slowly in Triton's interpreter"
            )
        if torch.version.hip or not torch.cuda.is_available():
            raise ValueError("the triton kernels need an NVIDIA GPU, and PyTorch sees none")
        index = torch.cuda.current_device() if device.index is None else device.index
        card = torch.cuda.get_device_properties(index)
        if card.major < 8:
            raise ValueError(
                f"the triton kernels need compute capability 8.0 or later, and {card.name} has "
                f"{card.major}.{card.minor}; use --kernels reference"
            )
        capability = 10 * card.major + card.minor
        return Launcher(torch.device("cuda", index), capability, card.multi_processor_count)

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        # Left to itself, the compiler may fuse a multiply and an add in one variant and not in
        # another. Kernels ask for `tl.fma` where they want it.
        self.run(kernel, grid, *args, enable_fp_fusion=False, **options)

    def run(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        if INTERPRETED:
            interpret(kernel, grid, *args, **options)
        elif torch.cuda.current_device() == self.device.index:
            kernel[grid](*args, **options)
        else:
            # Triton launches on the calling thread's device, wherever the tensors are.
            with torch.cuda.device(self.device.index):
                kernel[grid](*args, **options)


def grain(width: int) -> int:
    """The elements in the widest load that rows of `width` elements can all start with."""
    return math.gcd(width, 8)


def aligned(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """`x` on a 16-byte boundary, and its outer strides in units of `grain(x.shape[-1])`.

    Triton compiles a variant for each alignment of a pointer or an integer, and a reduction's
    order can differ between them. A kernel instead takes these strides unspecialised and
    multiplies them by the grain, so it has wide loads and one binary. The slices of a fused
    projection pass as they are; an odd view is copied.
    """
    strides, usable = _in_grains(x.stride(), x.shape[-1])
    if not usable or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
        strides, _ = _in_grains(x.stride(), x.shape[-1])
    return x, strides


@functools.lru_cache(maxsize=1024)
def _in_grains(strides: tuple[int, ...], width: int) -> tuple[tuple[int, ...], bool]:
    """The outer strides, and whether a kernel can take them."""
    unit, (*outer, last) = grain(width), strides
    usable = last == 1 and not any(s % unit or s > _MAX_STRIDE for s in outer)
    return tuple(stride // unit for stride in outer), usable


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << (n - 1).bit_length()
