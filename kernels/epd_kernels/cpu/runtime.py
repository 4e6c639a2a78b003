"""Calls into the C extension, and records those calls so that they can be made again.

Checking tensors and allocating results costs a small model's decode step a fifth of its time. A
recording keeps every result's memory, so that a replay has only the calls left, as a CUDA graph.
It makes them in C, where the threads never wait for the GIL while Python sends out tokens.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from epd_kernels.cpu import _native

_ALLOCATIONS = (torch.ops.aten.empty.memory_format, torch.ops.aten.new_empty.default)


class Runtime:
    """The extension's threads."""

    def __init__(self, threads: int, instruction_set: str) -> None:
        self._handle = _native.create_runtime(threads, instruction_set)
        self._tapes: dict[int, _Tape] = {}  # by the thread that is recording

    def run(self, function: Callable[..., None], *args: float) -> None:
        function(self._handle, *args)
        if self._tapes and (tape := self._tapes.get(threading.get_ident())):
            function(tape.recording(), *args)

    def call_out(self, call: Callable[[], None]) -> None:
        if not (tape := self._tapes.get(threading.get_ident())):
            call()
            return
        with _disable_current_modes():
            call()
        tape.note(call)

    def pack(self, *args: int) -> None:
        _native.pack(self._handle, *args)

    def record(self, compute: Callable[[], Tensor]) -> "Recording":
        self._tapes[threading.get_ident()] = tape = _Tape(self._handle, compute)
        try:
            with tape:
                return Recording(tape, compute())
        finally:
            del self._tapes[threading.get_ident()]


class Recording:
    """As in a CUDA graph, shapes and addresses are fixed, and each replay overwrites the result."""

    def __init__(self, tape: "_Tape", result: Tensor) -> None:
        self._tape = tape
        self._result = result

    def launch(self) -> Callable[[], Tensor]:
        """Start a replay. Returns its last call, which holds all the kernels since PyTorch ran."""
        with torch.inference_mode():
            for call in self._tape.calls[:-1]:
                call()
        return self._finish

    def _finish(self) -> Tensor:
        with torch.inference_mode():
            for call in self._tape.calls[-1:]:
                call()
        return self._result


class _Tape(TorchDispatchMode):
    """Notes PyTorch's own operations, such as an embedding's lookup, in among the kernels."""

    def __init__(self, runtime: "_native.Runtime", compute: object) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []
        self._alive = [compute]  # the owners of all that the calls' addresses point into
        self._runtime = runtime
        self._latest: _native.Runtime | None = None

    def recording(self) -> "_native.Runtime":
        """Where the next kernel call goes: with those before it, up to PyTorch's last operation."""
        if self._latest is None:
            self._latest = _native.create_recording()
            self.calls.append(partial(_native.replay, self._runtime, self._latest))
        return self._latest

    def note(self, call: Callable[[], object]) -> None:
        self.calls.append(call)
        self._latest = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = partial(operation, *args, **(kwargs or {}))
        result = call()
        results = tree_leaves(result)
        if not all(isinstance(each, Tensor) for each in results):
            raise ValueError(f"cannot record {operation}, which reads a tensor's value")
        self._alive.append(result)
        if operation._schema.is_mutable:
            self.note(call)
        elif operation not in _ALLOCATIONS and not _storages(result) <= _storages(args):
            self.note(partial(_recompute, call, results))
        return result


def _storages(values: object) -> set[int]:
    return {x.untyped_storage().data_ptr() for x in tree_leaves(values) if isinstance(x, Tensor)}


def _recompute(call: Callable[[], Any], results: list[Tensor]) -> None:
    new = call()
    for result, value in zip(results, [new] if isinstance(new, Tensor) else new, strict=True):
        result.copy_(value)
