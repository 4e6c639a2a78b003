"""Reads a checkpoint's tensors, one at a time and only those that are asked for."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from epd.errors import StartupError


class Weights:
    def __init__(self, files: Sequence[Path]) -> None:
        self._files: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from error

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def prefix(self, spellings: Sequence[str], member: str) -> str:
        """The spelling of a module's name under which the checkpoint has its tensor `member`."""
        for prefix in spellings:
            if f"{prefix}.{member}" in self:
                return prefix
        raise StartupError(f"the checkpoint lacks the tensor {spellings[0]}.{member}")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._files:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        with safe_open(self._files[name], "pt") as file:
            return tuple(file.get_slice(name).get_shape())

    def tensor(self, name: str, *shape: int) -> Tensor:
        """The tensor as stored, which must have the `shape` that the config implies."""
        if name not in self._files:
            raise StartupError(f"the checkpoint lacks the tensor {name}")
        # The file is mapped only while the tensor lives, so loading never holds two copies.
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise StartupError(f"{name} is stored as {tensor.dtype}, which is not supported")
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {tuple(tensor.shape)}; the config says {shape}")
        return tensor
