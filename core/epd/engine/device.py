"""What differs between a CPU and a GPU. All the code above this module is the same on both."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from epd import host
from epd.engine.memory import Memory
from epd.errors import StartupError
from epd.settings import DeviceSettings
from epd_kernels import backends

if TYPE_CHECKING:
    from epd_kernels.cpu import CpuKernels

Computation = Callable[[], Tensor]

_CUDA_CONTEXT_BYTES = 768 << 20
"""What a process takes on a card outside PyTorch's allocator: the context, kernels and graphs."""


class Device:
    def __init__(self, settings: DeviceSettings) -> None:
        self.torch = _choose(settings.device)
        self.is_gpu = self.torch.type == "cuda"
        self._share = settings.gpu_memory_utilization
        self._step_bytes = 0
        if self.is_gpu:
            torch.cuda.set_device(self.torch)
        dtype = settings.dtype
        if dtype == "auto":
            dtype = "bfloat16" if self.is_gpu else "float32"
        threads = settings.threads or host.cores()
        try:
            self.kernels = backends.load(
                settings.kernels,
                self.torch,
                getattr(torch, dtype),
                exact=settings.exact,
                threads=threads,
            )
        except (ValueError, ImportError) as error:
            raise StartupError(f"--kernels {settings.kernels}: {error}") from error
        self.quantization = settings.quantization
        # PyTorch's threads would only compete with the kernels' own.
        torch.set_num_threads(threads if self.kernels.name == "reference" else 1)
        self._copy_stream = torch.cuda.Stream(self.torch) if self.is_gpu else None

    def bind_thread(self) -> None:
        """A role's thread calls this first, and gets a stream of its own.

        On a shared one, each decode step would wait behind a whole step of the worker's encoder.
        """
        if self.is_gpu:
            torch.cuda.set_device(self.torch)
            torch.cuda.default_stream(self.torch).synchronize()  # where the weights were loaded
            torch.cuda.empty_cache()  # another stream cannot reuse what warm-up left there
            torch.cuda.set_stream(torch.cuda.Stream(self.torch))

    def staging(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Host memory that the device can copy to and from without the host waiting."""
        return torch.zeros(shape, dtype=dtype, pin_memory=self.is_gpu)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.torch, non_blocking=True) if self.is_gpu else tensor

    def download(self, tensors: list[Tensor]) -> list[Tensor]:
        """Host copies that each own their memory, for one wait."""
        staged = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # pinned, on a GPU
        self.synchronize()
        return [torch.empty(t.shape, dtype=t.dtype).copy_(t) for t in staged]

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.current_stream(self.torch).synchronize()

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Copies made within run beside the step, and have landed on exit."""
        if self._copy_stream is None:
            yield
            return
        with torch.cuda.stream(self._copy_stream):
            yield
        self._copy_stream.synchronize()

    def graph_recorder(self, launched: Callable[[], None]) -> Callable[[Computation], Computation]:
        """Freezes computations that read static buffers only. A result lasts until the next replay.

        One recorder's graphs share their memory, so the largest should come first. A replay calls
        `launched` once it has no more use for the GIL.
        """
        pool = torch.cuda.graph_pool_handle() if self.is_gpu else None

        def record(compute: Computation) -> Computation:
            if self.kernels.name == "cpu":
                recording = cast("CpuKernels", self.kernels).record(compute)

                def finish() -> Tensor:
                    last = recording.launch()
                    launched()
                    return last()

                return finish
            compute()  # compiles the kernels, which cannot happen during a capture
            if not self.is_gpu:
                return compute
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                result = compute()

            def replay() -> Tensor:
                graph.replay()
                launched()
                return result

            return replay

        return record

    def keep_room_for_steps(self) -> None:
        """Count as used the most that has been taken, and freed again, since the last count.

        Counts add up, because a worker's roles run at the same time.
        """
        if self.is_gpu:
            torch.cuda.synchronize(self.torch)
            peak = torch.cuda.max_memory_reserved(self.torch)
            self.loaded()
            self._step_bytes += peak - torch.cuda.memory_reserved(self.torch)

    def memory(self) -> Memory:
        """Measure once the weights are loaded and room is kept for the steps."""
        if not self.is_gpu:
            return Memory.of_host(self._share)
        free, total = torch.cuda.mem_get_info(self.torch)
        return Memory(
            allowance=int(total * self._share),
            used=torch.cuda.memory_reserved(self.torch) + self._step_bytes + _CUDA_CONTEXT_BYTES,
            free=free - self._step_bytes - _CUDA_CONTEXT_BYTES // 2,
        )

    def loaded(self) -> None:
        """Forget the memory that loading took, which no step needs."""
        if self.is_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.torch)


def _choose(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise StartupError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise StartupError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", int(index or 0))
