"""The host's own cores."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

import psutil
import torch
from torch import Tensor, distributed

from epd import host
from epd.device.base import Computation, Device, Graph, Tuning
from epd.device.shared_cores import SharedCores
from epd.memory import HOST_POOL_BYTES, HOST_STEP_TOKENS
from epd.models.shards import Shard
from epd.pool_size import Memory
from epd.settings import DeviceSettings

if TYPE_CHECKING:
    from epd_kernels.cpu import CpuKernels

_LARGEST_GRAPH = 8


class CpuDevice(Device):
    tuning = Tuning(
        max_num_seqs=32,
        max_num_batched_tokens=HOST_STEP_TOKENS,
        max_batched_patches=1024,  # a batch of tiles gains nothing, and the first would be later
        prefault_tokens=4096,  # a virtual machine can take 4 ms to back one MB
        async_scheduling=False,  # the host's work would only take a core from the step
        profiles_steps=False,
        computes_on_host=True,
    )

    def __init__(self, settings: DeviceSettings) -> None:
        super().__init__(torch.device("cpu"), settings, "float32")
        self._cores = SharedCores.of(settings.cores_lock_file, settings.threads or host.cores())

    def bind_thread(self) -> None:
        """Any thread may call the kernels."""

    def synchronize(self) -> None:
        """A kernel has ended when it returns."""

    def fence(self) -> Callable[[], None] | None:
        return None

    def host_buffer(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor

    def copying(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def graph_sizes(self, max_num_seqs: int) -> list[int]:
        """A CPU pays for each row of padding, and a large batch hides Python's share of a step."""
        largest = min(max_num_seqs, _LARGEST_GRAPH) if self.kernels.name == "cpu" else 0
        return list(range(1, largest + 1))

    def mixed_graph_sizes(self, max_tokens: int) -> list[int]:
        return []

    def graph_recorder(self) -> Callable[[Computation], Graph]:
        def record(compute: Computation) -> Graph:
            if self.kernels.name == "cpu":
                return cast("CpuKernels", self.kernels).record(compute).launch
            return lambda: compute  # the other backends run afresh, over the same padded buffers

        return record

    def connect(self, rendezvous: distributed.Store, shard: Shard, timeout: timedelta) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()  # the only way to name an address, short of the environment
        options._devices, options._threads = [gloo.create_device(hostname="127.0.0.1")], 1
        options._timeout = timeout
        return gloo(rendezvous, shard.rank, shard.size, options)

    def call_out(self, collective: Callable[[], None]) -> None:
        if self.kernels.name == "cpu":
            cast("CpuKernels", self.kernels).call_out(collective)
        else:
            collective()

    def computing_picture(self) -> contextlib.AbstractContextManager[None]:
        return self._cores.computing_picture() if self._cores else contextlib.nullcontext()

    def shares_cores_with_picture(self) -> bool:
        return self._cores is not None and self._cores.has_picture()

    def forget_peak_memory(self) -> None:
        host.return_freed_memory()

    def reserve_peak_memory(self) -> None:
        """A step's memory is estimated on a host, and not measured."""

    def memory(self) -> Memory:
        return Memory(
            allowance=int(host.memory_bytes() * self._share),
            used=psutil.Process().memory_info().rss,
            free=psutil.virtual_memory().available,
            enough=HOST_POOL_BYTES,
        )
