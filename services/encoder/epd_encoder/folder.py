"""Embeddings on disk, shared between encoders. Whatever goes wrong with a file, it is a miss.

A file is `embeddings-v1/<first byte of the key>/<key>.safetensors`, in hex. It holds the tensors
`embedding` and `checksum`, which ties the embedding to the key, and the metadata `format`.
"""

import asyncio
import contextlib
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from epd import keys
from epd.atomic import write_atomically
from epd.transfer.buffers import tensor_bytes

log = logging.getLogger(__name__)

FORMAT = "1"

_READ_TIMEOUT_S = 5.0
_MAX_BACKLOG_BYTES = 256 << 20


class EmbeddingFolder:
    def __init__(self, path: Path, capacity_bytes: int) -> None:
        self._root = path / f"embeddings-v{FORMAT}"
        self._capacity_bytes = capacity_bytes
        self._readers = ThreadPoolExecutor(4, "folder-read")
        self._writer = ThreadPoolExecutor(1, "folder-write")
        self._backlog_bytes = 0
        self._unchecked_bytes = capacity_bytes  # so that the first write measures the folder
        self._warned = False

    async def load(self, key: bytes) -> Tensor | None:
        reading = asyncio.get_running_loop().run_in_executor(self._readers, self._read, key)
        try:
            async with asyncio.timeout(_READ_TIMEOUT_S):
                return await reading
        except TimeoutError:
            return None

    def store(self, key: bytes, embedding: Tensor) -> None:
        """Write in the background, or not at all if the disk is far behind."""
        size = embedding.nbytes
        if self._backlog_bytes > _MAX_BACKLOG_BYTES:
            return

        def written(_: object) -> None:
            self._backlog_bytes -= size

        self._backlog_bytes += size
        loop = asyncio.get_running_loop()
        loop.run_in_executor(self._writer, self._write, key, embedding).add_done_callback(written)

    async def clear(self) -> None:
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._writer, shutil.rmtree, self._root, True)

    def _path(self, key: bytes) -> Path:
        return self._root / key[:1].hex() / f"{key.hex()}.safetensors"

    def _read(self, key: bytes) -> Tensor | None:
        path = self._path(key)
        try:
            # Read, not mapped: a mapped file that another process truncates kills the reader.
            tensors = safetensors.torch.load(path.read_bytes())
            embedding, checksum = tensors["embedding"], tensor_bytes(tensors["checksum"])
            if checksum != _checksum(key, embedding):
                return None
        except (OSError, KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return embedding

    def _write(self, key: bytes, embedding: Tensor) -> None:
        checksum = torch.frombuffer(bytearray(_checksum(key, embedding)), dtype=torch.uint8)
        tensors = {"embedding": embedding, "checksum": checksum}
        data = safetensors.torch.save(tensors, metadata={"format": FORMAT})
        if len(data) > self._capacity_bytes:
            return
        try:
            # Each writer adds a sixteenth of the limit at most between its looks at the folder.
            self._unchecked_bytes += len(data)
            if self._unchecked_bytes > self._capacity_bytes // 16:
                self._unchecked_bytes = 0
                self._prune(self._capacity_bytes * 3 // 4 - len(data))
            write_atomically(self._path(key), data)
        except OSError as error:
            if not self._warned:
                log.warning("Cannot write to --cache-dir: %s", error)
            self._warned = True

    def _prune(self, target_bytes: int) -> None:
        files = []
        for path in self._root.glob("*/*"):
            with contextlib.suppress(OSError):
                stat = path.stat()
                files.append((stat.st_mtime_ns, stat.st_size, path))
        total = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if total <= target_bytes:
                return
            with contextlib.suppress(OSError):
                path.unlink()
            total -= size


def _checksum(key: bytes, embedding: Tensor) -> bytes:
    layout = f"{str(embedding.dtype).removeprefix('torch.')}{list(embedding.shape)}"
    return keys.digest("embedding-file", key, layout, tensor_bytes(embedding))
