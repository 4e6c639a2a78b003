"""The GPU backend, written in Triton. `docs/kernels.md` explains how it keeps bits equal."""

from epd_kernels.triton.backend import TritonKernels

__all__ = ["TritonKernels"]
