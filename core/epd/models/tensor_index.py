"""What tensors a checkpoint's files hold, read without torch and without their values."""

import math
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from epd.errors import StartupError

PACKED_SPELLINGS = (".weight_packed", ".qweight")
"""What compressed-tensors and AWQ call a 4-bit layer's `.weight`."""

_STORAGE_TYPES = {
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "DoubleStorage": "F64",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    key: str  # in that file
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def value_bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) / 8 if bits else 1


def read_index(files: Sequence[Path]) -> dict[str, StoredTensor]:
    index = {}
    for path in files:
        try:
            described = _read_pickle(path) if is_pickle(path) else _read_header(path)
            for key, (dtype, shape) in described.items():
                # Some of OPT's files were saved from the model inside the one with the head.
                name = f"model.{key}" if key.startswith("decoder.") else key
                index[name] = StoredTensor(path, key, dtype, tuple(shape))
        except Exception as error:  # a damaged pickle may raise anything
            raise StartupError(f"cannot read {path}: {error}") from error
    return index


def is_pickle(path: Path) -> bool:
    return path.suffix == ".bin"


def _read_header(path: Path) -> dict[str, tuple[str, Sequence[int]]]:
    with safe_open(path, "np") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        return {key: (part.get_dtype(), part.get_shape()) for key, part in slices.items()}


def _read_pickle(path: Path) -> dict[str, tuple[str, Sequence[int]]]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as member:
                return dict(_ShapeUnpickler(member).load())
    with path.open("rb") as file:  # torch's first format: three pickles of preamble, and then it
        return dict([_ShapeUnpickler(file).load() for _ in range(4)][-1])


class _ShapeUnpickler(pickle.Unpickler):
    """Gives a type and a shape in place of each tensor, and imports nothing that a file names."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda dtype, offset, shape, *_: (dtype, shape)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only tensors are loaded")

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]  # its type
