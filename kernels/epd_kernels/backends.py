"""Chooses and loads a backend."""

import logging

import torch

from epd_kernels.ops import Kernels
from epd_kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def load(
    name: str, device: torch.device, dtype: torch.dtype, *, exact: bool, threads: int
) -> Kernels:
    """Load the backend `name`, or with "auto" the best one for `device`.

    `dtype` is for Triton: the CPU backends always compute in float32.
    """
    on_cpu = device.type == "cpu"
    if name == "reference":
        return ReferenceKernels(device, torch.float32 if on_cpu else dtype)
    if name == "triton" or (name == "auto" and not on_cpu):
        from epd_kernels.triton import TritonKernels

        return TritonKernels(device, dtype, exact=exact)
    if not on_cpu:
        raise ValueError(f"the cpu kernels cannot run on {device}; use --kernels triton")
    try:
        from epd_kernels.cpu import CpuKernels
    except ImportError as error:
        problem = f"the C extension was not built ({error}); reinstall with a C compiler on PATH"
        if name == "cpu":
            raise ValueError(problem) from error
        log.warning("Using the slow reference kernels, which are not bit-exact: %s", problem)
        return ReferenceKernels(device)
    return CpuKernels(threads)
