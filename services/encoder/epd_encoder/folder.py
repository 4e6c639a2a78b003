"""Embeddings on disk, shared between encoders. Whatever goes wrong with a file, it is a miss.

A file is `embeddings-v1/<first byte of the key>/<key>.safetensors`, in hex. It holds the tensors
`embedding` and `checksum`, which ties the embedding to the key, and the metadata `format`.
"""

import asyncio
import logging
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from epd import keys
from epd.disk.folder import BoundedFolder
from epd.disk.threads import READ_TIMEOUT_S, WRITE_TIMEOUT_S, DiskThreads
from epd.errors import Unavailable
from epd.transfer.buffers import tensor_bytes

log = logging.getLogger(__name__)

FORMAT = "1"

_MAX_BACKLOG_BYTES = 256 << 20


class EmbeddingFolder:
    def __init__(self, path: Path, capacity_bytes: int) -> None:
        self._files = BoundedFolder(path / f"embeddings-v{FORMAT}", capacity_bytes, names=".+")
        self._capacity_bytes = capacity_bytes
        self._readers = DiskThreads(4, READ_TIMEOUT_S)
        self._writer = DiskThreads(1, WRITE_TIMEOUT_S)
        self._backlog: set[asyncio.Task[None]] = set()
        self._backlog_bytes = 0
        self._warned = False

    async def load(self, key: bytes) -> Tensor | None:
        try:
            return await self._readers.call(self._read, key)
        except TimeoutError:
            return None

    def store(self, key: bytes, embedding: Tensor) -> None:
        """Write in the background, or not at all if the disk is far behind."""
        if self._backlog_bytes <= _MAX_BACKLOG_BYTES:
            self._backlog_bytes += embedding.nbytes
            self._backlog.add(task := asyncio.create_task(self._store(key, embedding)))
            task.add_done_callback(self._backlog.remove)

    async def flush(self) -> None:
        if self._backlog:
            await asyncio.wait(self._backlog)

    async def clear(self) -> None:
        await self.flush()
        try:
            await self._writer.call(self._files.remove_all)
        except TimeoutError:
            raise Unavailable("--cache-dir does not answer") from None

    async def _store(self, key: bytes, embedding: Tensor) -> None:
        try:
            await self._writer.call(self._write, key, embedding)
        except OSError as error:
            if not self._warned:
                log.warning("Cannot write to --cache-dir: %s", str(error) or "it does not answer")
            self._warned = True
        finally:
            self._backlog_bytes -= embedding.nbytes

    def _read(self, key: bytes) -> Tensor | None:
        path = self._files.path(_name(key))
        try:
            # Read, not mapped: a mapped file that another process truncates kills the reader.
            tensors = safetensors.torch.load(path.read_bytes())
            embedding, checksum = tensors["embedding"], tensor_bytes(tensors["checksum"])
            if checksum != _checksum(key, embedding):
                return None
        except (OSError, KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
            return None
        self._files.touch(_name(key))
        return embedding

    def _write(self, key: bytes, embedding: Tensor) -> None:
        checksum = torch.frombuffer(bytearray(_checksum(key, embedding)), dtype=torch.uint8)
        tensors = {"embedding": embedding, "checksum": checksum}
        data = safetensors.torch.save(tensors, metadata={"format": FORMAT})
        if len(data) <= self._capacity_bytes:
            self._files.write(_name(key), data)


def _name(key: bytes) -> str:
    return f"{key.hex()}.safetensors"


def _checksum(key: bytes, embedding: Tensor) -> bytes:
    layout = f"{str(embedding.dtype).removeprefix('torch.')}{list(embedding.shape)}"
    return keys.digest("embedding-file", key, layout, tensor_bytes(embedding))
