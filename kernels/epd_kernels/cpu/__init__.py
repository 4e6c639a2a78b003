"""The exact CPU backend. Importing it raises ImportError where its C extension was not built."""

from epd_kernels.cpu._native import instruction_sets
from epd_kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels", "instruction_sets"]
