"""Reads a checkpoint's tensors, one at a time and only those that are asked for."""

import contextlib
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from epd.errors import StartupError
from epd.models.tensor_index import PACKED_SPELLINGS, StoredTensor, is_pickle, read_index


class Weights:
    """A file is mapped only while its tensors live, so loading never holds two copies."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._index = read_index(files)
        self._readers: dict[Path, Callable[[str], Tensor]] = {}
        self._keeps_open = False

    def __contains__(self, name: str) -> bool:
        """A layer has its `.weight` also if that is packed under another name."""
        return name in self._index or (
            name.endswith(".weight")
            and any(name.removesuffix(".weight") + end in self._index for end in PACKED_SPELLINGS)
        )

    def prefix(self, spellings: Sequence[str], member: str) -> str:
        """The spelling of a module's name under which the checkpoint has its tensor `member`."""
        for prefix in spellings:
            if f"{prefix}.{member}" in self:
                return prefix
        raise StartupError(f"the checkpoint lacks the tensor {spellings[0]}.{member}")

    def shape(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Floats as stored, which must have the `shape` that the config implies."""
        tensor = self.raw(name)
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise StartupError(f"{name} is stored as {tensor.dtype}, which is not supported")
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {tuple(tensor.shape)}; the config says {shape}")
        return tensor

    def raw(self, name: str) -> Tensor:
        """The tensor, whatever its type and shape."""
        stored = self._find(name)
        if not (read := self._readers.get(stored.path)):
            if not self._keeps_open:
                self._readers.clear()
            read = _open(stored.path)
            # Opening a pickle builds all of its tensors, which is too slow to do for each.
            if self._keeps_open or is_pickle(stored.path):
                self._readers[stored.path] = read
        return read(stored.key)

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """For reading hundreds of small tensors, since each opening parses a file's header."""
        self._keeps_open = True
        try:
            yield
        finally:
            self._keeps_open = False
            self._readers.clear()

    def _find(self, name: str) -> StoredTensor:
        if name not in self._index:
            if name in self:
                raise StartupError(f"{name} is packed in 4 bits, which only a linear layer may be")
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        return self._index[name]


def _open(path: Path) -> Callable[[str], Tensor]:
    try:
        if not is_pickle(path):
            return _open_safetensors(path)
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    return lambda key: tensors[key].detach().contiguous()


def _open_safetensors(path: Path) -> Callable[[str], Tensor]:
    try:
        file = safe_open(path, "pt")
    except RuntimeError:  # torch maps a file as writable, which fails if it is larger than memory
        file = safe_open(path, "pt", backend="pread")
    read: Callable[[str], Tensor] = file.get_tensor
    return read
