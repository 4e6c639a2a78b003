"""What differs between a CPU and a GPU. All the code above this package is the same on both."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributed import Store

from epd import host
from epd.errors import StartupError
from epd.models.shards import Shard
from epd.pool_size import Memory
from epd.settings import DeviceSettings
from epd_kernels import backends

Computation = Callable[[], Tensor]

Graph = Callable[[], Computation]
"""Starts a replay. What it returns finishes the replay, and has little use for the GIL."""


@dataclass(frozen=True)
class Tuning:
    """The first three are the defaults of the flags of those names."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_batched_patches: int
    prefault_tokens: int
    """How much of the unused KV pool an idle worker has the system back with memory."""
    async_scheduling: bool
    """The default of that flag."""
    profiles_steps: bool
    """Whether start-up runs steps of every size, to compile kernels and find the peak memory."""
    computes_on_host: bool
    """If so, a process that uses CPU time is making progress, however long its step."""


class Device(ABC):
    """A worker has one, which its roles share. Each role runs its steps on an `Executor`."""

    tuning: Tuning

    def __init__(self, where: torch.device, settings: DeviceSettings, default_dtype: str) -> None:
        self.torch = where
        self._share = settings.gpu_memory_utilization
        dtype = getattr(torch, default_dtype if settings.dtype == "auto" else settings.dtype)
        threads = settings.threads or host.cores()
        try:
            self.kernels = backends.load(
                settings.kernels, where, dtype, exact=settings.exact, threads=threads
            )
        except (ValueError, ImportError) as error:
            raise StartupError(f"--kernels {settings.kernels}: {error}") from error
        # PyTorch's threads would only compete with the kernels' own.
        torch.set_num_threads(threads if self.kernels.name == "reference" else 1)

    @abstractmethod
    def bind_thread(self) -> None:
        """An executor's thread calls this first."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all that this thread has launched."""

    @abstractmethod
    def fence(self) -> Callable[[], None] | None:
        """A wait, from any thread, for all that this one has launched. None if it has all ended."""

    @abstractmethod
    def host_buffer(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Uninitialised memory that the device can copy to and from without the host waiting."""

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """Never waits. What is launched next sees the values that `tensor` had at the call."""

    def upload_array(self, values: ArrayLike, dtype: type[np.generic]) -> Tensor:
        return self.upload(torch.from_numpy(np.asarray(values, dtype=dtype)))

    def download(self, tensors: list[Tensor]) -> list[Tensor]:
        """Host copies that each own their memory, for one wait."""
        staged = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # pinned, on a GPU
        self.synchronize()
        return [torch.empty(t.shape, dtype=t.dtype).copy_(t) for t in staged]

    @abstractmethod
    def copying(self) -> AbstractContextManager[object]:
        """Copies made within run beside the step, and have landed on exit."""

    @abstractmethod
    def graph_sizes(self, max_num_seqs: int) -> list[int]:
        """The sizes of decode steps that get a graph by default, in ascending order."""

    @abstractmethod
    def mixed_graph_sizes(self, max_tokens: int) -> list[int]:
        """The same for the tokens in any other step."""

    @abstractmethod
    def graph_recorder(self) -> Callable[[Computation], Graph]:
        """Freezes computations that read static buffers only. A result lasts until the next replay.

        One recorder's graphs share their memory, so the largest should come first.
        """

    @abstractmethod
    def connect(self, rendezvous: Store, shard: Shard, timeout: timedelta) -> Any:
        """A backend of `torch.distributed` among the worker's ranks, which listens on loopback."""

    def call_out(self, collective: Callable[[], None]) -> None:
        """Make the call, so that a graph that is being recorded repeats it."""
        collective()

    def computing_picture(self) -> AbstractContextManager[None]:
        """Within it, the workers that compete with this one for cores can see that it does."""
        return nullcontext()

    def shares_cores_with_picture(self) -> bool:
        return False

    @abstractmethod
    def forget_peak_memory(self) -> None:
        """What was taken so far and freed again, as by loading, no step needs."""

    @abstractmethod
    def reserve_peak_memory(self) -> None:
        """Count as used the most that has been taken, and freed again, since the last count.

        Counts add up, because a worker's roles run at the same time.
        """

    @abstractmethod
    def memory(self) -> Memory:
        """Measure once the weights are loaded and the steps' peak is reserved."""


def padded_batch_sizes(largest: int) -> list[int]:
    """Few enough to capture them all, and near enough for the padding to cost little."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, largest, 16))
    return [size for size in sizes if size < largest] + [largest]
