"""Lets a worker on a CPU use CUDA IPC, over libcuda.c in place of the driver."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

_OFFSET = 512  # PyTorch divides an allocation, so a pool need not lie at its start


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="epd-libcuda-")


@functools.cache
def library():
    path, source = Path(_folder().name, "libcuda.so"), Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", path, source], check=True)
    return str(path)


def allocator(path):
    """For `kv_store._allocate`."""

    def allocate(size, device):
        base, total = ctypes.c_uint64(), ctypes.c_size_t(_OFFSET + size)
        assert ctypes.CDLL(path).cuMemAlloc_v2(ctypes.byref(base), total) == 0
        memory = (ctypes.c_char * size).from_address(base.value + _OFFSET)
        return torch.frombuffer(memory, dtype=torch.uint8)

    return allocate


def install(path):
    """In a worker, before it starts."""
    from epd.device.cuda_ipc import CudaIpc
    from epd.engine import kv_store
    from epd_cli import worker

    kv_store._allocate = allocator(path)
    worker.open_ipc = lambda device: CudaIpc(0, path)


def maps_pool_of(mapper, holder):
    return f"memfd:card-{holder.pid}-" in Path(f"/proc/{mapper.pid}/maps").read_text()
