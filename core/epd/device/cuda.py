"""An NVIDIA GPU. Every call to `torch.cuda` that a running worker makes is here."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from epd.device.base import Computation, Device, Graph, Tuning, padded_batch_sizes
from epd.errors import StartupError
from epd.memory import (
    GPU_CONTEXT_BYTES,
    GPU_SEQUENCES,
    GPU_STEP_PATCHES,
    GPU_STEP_TOKENS,
    NCCL_BYTES,
)
from epd.models.shards import Shard
from epd.pool_size import Memory
from epd.settings import DeviceSettings

_LARGEST_MIXED_GRAPH = 1024
"""The device takes longer over more tokens than Python takes to launch them."""


class CudaDevice(Device):
    tuning = Tuning(
        max_num_seqs=GPU_SEQUENCES,
        max_num_batched_tokens=GPU_STEP_TOKENS,
        max_batched_patches=GPU_STEP_PATCHES,
        prefault_tokens=0,
        async_scheduling=True,
        profiles_steps=True,
        computes_on_host=False,
    )

    def __init__(self, index: int, settings: DeviceSettings) -> None:
        torch.cuda.set_device(index)
        super().__init__(torch.device("cuda", index), settings, "bfloat16")
        self._copy_stream = torch.cuda.Stream(self.torch)
        self._step_bytes = 0
        self._outside_bytes = GPU_CONTEXT_BYTES  # of PyTorch's allocator

    def bind_thread(self) -> None:
        """Each role gets a stream of its own, or a decode step would wait behind the encoder's."""
        torch.cuda.set_device(self.torch)
        torch.cuda.default_stream(self.torch).synchronize()  # where the weights were loaded
        torch.cuda.empty_cache()  # another stream cannot reuse what warm-up left there
        torch.cuda.set_stream(torch.cuda.Stream(self.torch))

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.torch).synchronize()

    def fence(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.torch))
        return event.synchronize

    def host_buffer(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.torch, non_blocking=True)

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        torch.cuda.set_device(self.torch)  # or a new thread would open a context on card 0
        with torch.cuda.stream(self._copy_stream):
            yield
        self._copy_stream.synchronize()

    def graph_sizes(self, max_num_seqs: int) -> list[int]:
        return padded_batch_sizes(max_num_seqs) if self._can_capture else []

    def mixed_graph_sizes(self, max_tokens: int) -> list[int]:
        largest = min(max_tokens, _LARGEST_MIXED_GRAPH)
        sizes = (*range(16, 64, 16), *range(64, 256, 32), *range(256, largest, 64))
        fitting = [size for size in sizes if size < largest] + [largest]
        return fitting if self._can_capture and largest > 1 else []

    @property
    def _can_capture(self) -> bool:
        """The reference kernels read a batch's lengths on the host."""
        return self.kernels.name != "reference"

    def graph_recorder(self) -> Callable[[Computation], Graph]:
        pool = torch.cuda.graph_pool_handle()

        def record(compute: Computation) -> Graph:
            if not self._can_capture:
                return lambda: compute  # afresh, over the same padded buffers
            compute()  # compiles the kernels, which cannot happen during a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                result = compute()

            def launch() -> Computation:
                graph.replay()
                return lambda: result

            return launch

        return record

    def connect(self, rendezvous: distributed.Store, shard: Shard, timeout: timedelta) -> Any:
        """A graph captures NCCL's kernels as it does any others on the stream."""
        if not distributed.is_nccl_available():
            raise StartupError("--tensor-parallel-size on GPUs needs a PyTorch built with NCCL")
        os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # which would listen on a fixed port
        self._outside_bytes += NCCL_BYTES
        options: Any = distributed.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return distributed.ProcessGroupNCCL(rendezvous, shard.rank, shard.size, options)

    def forget_peak_memory(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.torch)

    def reserve_peak_memory(self) -> None:
        torch.cuda.synchronize(self.torch)
        peak = torch.cuda.max_memory_reserved(self.torch)
        self.forget_peak_memory()
        self._step_bytes += peak - torch.cuda.memory_reserved(self.torch)

    def memory(self) -> Memory:
        free, total = torch.cuda.mem_get_info(self.torch)
        reserved = torch.cuda.memory_reserved(self.torch)
        # Warm-up ran on the stream that loaded the weights, and could use the gaps between them.
        # A role's own stream cannot.
        steps = self._step_bytes + reserved - torch.cuda.memory_allocated(self.torch)
        return Memory(
            allowance=int(total * self._share),
            used=reserved + steps + self._outside_bytes,
            free=free - steps - GPU_CONTEXT_BYTES // 2,
        )
