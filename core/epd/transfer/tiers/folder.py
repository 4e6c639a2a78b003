"""The tier in a folder, which workers and machines may share. Whatever goes wrong is a miss.

A block is the file `kv-v1/<first byte of the key>/<key>-<model>.<kind>`, in hex. It holds `MAGIC`,
a checksum that ties it to its key and layout, and the block's bytes. See docs/kv-tiers.md.
"""

import contextlib
import logging
import stat
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from torch import Tensor

from epd.disk.folder import BoundedFolder
from epd.disk.threads import READ_TIMEOUT_S, WRITE_TIMEOUT_S, DiskThreads
from epd.engine.kv_store import Store
from epd.keys import KEY_BYTES, digest
from epd.telemetry.counters import Counters
from epd.transfer.buffers import RunBuffers, tensor_bytes
from epd.transfer.source import SourceFailed
from epd.transfer.tiers.layout import BlockLayout

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
MAGIC = b"EPDKV\0\0" + bytes([FORMAT])
HEADER_BYTES = len(MAGIC) + KEY_BYTES

READERS = 8

_NAMES = r"[0-9a-f]{64}-[0-9a-f]{8}\.(kv|window|state)|[0-9a-f]{16}\.partial"


class KvFolder:
    """What a worker's blocks and tails share. Making one does not touch the disk."""

    def __init__(self, path: Path, capacity_bytes: int, counters: Counters) -> None:
        self.files = BoundedFolder(path / f"kv-v{FORMAT}", capacity_bytes, _NAMES)
        self._readers = DiskThreads(READERS, READ_TIMEOUT_S)
        self._writer = DiskThreads(1, WRITE_TIMEOUT_S)
        self._counters = counters
        self._logged: set[str] = set()

    async def reading(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._call(self._readers, function, *arguments)

    async def writing(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._call(self._writer, function, *arguments)

    def note(self, fault: Literal["damaged", "error", "timeout"], reason: str) -> None:
        self._counters.add(f"folder_{fault}_faults", 1)
        if fault not in self._logged:
            self._logged.add(fault)
            log.warning("--kv-cache-dir: %s. Serving goes on, and more are only counted", reason)

    async def _call(
        self, threads: DiskThreads, function: Callable[..., T], *arguments: object
    ) -> T:
        try:
            return await threads.call(function, *arguments)
        except TimeoutError:
            self.note("timeout", reason := "the folder does not answer")
        except OSError as error:
            self.note("error", reason := str(error))
        raise SourceFailed(f"--kv-cache-dir: {reason}")


class FolderTier:
    def __init__(
        self, folder: KvFolder, store: Store, layout: BlockLayout, fingerprint: bytes
    ) -> None:
        self._folder = folder
        self._files = folder.files
        self._layout = str(layout)
        # The key settles the model already. This lets a reset leave other models' files alone.
        self._ending = f"-{fingerprint[:4].hex()}.{layout.kind}"
        self._file_bytes = HEADER_BYTES + store.block_bytes
        self._buffers = RunBuffers(store, reuse_after_error=False)

    async def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return await self._folder.reading(lambda: [self._path(key).exists() for key in keys])

    async def renew(self, keys: Sequence[bytes]) -> list[bytes]:
        return await self._folder.writing(self._renew, keys)

    async def put(self, blocks: Mapping[bytes, Tensor]) -> int:
        await self._folder.writing(self._write, blocks)
        return len(blocks)

    async def clear(self) -> None:
        await self._folder.writing(self._files.remove, self._ending)

    async def runs(self, keys: Sequence[bytes]) -> AsyncGenerator[Tensor, None]:
        async with self._buffers.lend(len(keys)) as buffer:
            for first in range(0, len(keys), len(buffer)):
                wanted = keys[first : first + len(buffer)]
                if count := await self._folder.reading(self._read, wanted, buffer):
                    yield buffer[:count]
                if count < len(wanted):
                    return

    def _name(self, key: bytes) -> str:
        return key.hex() + self._ending

    def _path(self, key: bytes) -> Path:
        return self._files.path(self._name(key))

    def _header(self, key: bytes, block: memoryview) -> bytes:
        return MAGIC + digest("kv-file", key, self._layout, block)

    def _read(self, keys: Sequence[bytes], run: Tensor) -> int:
        """How many of them, from the first on, are now in `run`."""
        for row, key in enumerate(keys):
            path, block = self._path(key), tensor_bytes(run[row])
            try:
                # Read, not mapped: a mapped file that another process truncates kills the reader.
                with path.open("rb") as file:
                    header, size = file.read(HEADER_BYTES), file.readinto(block)
            except FileNotFoundError:
                return row
            if size < len(block) or header != self._header(key, block):
                self._folder.note("damaged", f"{path} is damaged")
                with contextlib.suppress(OSError):  # the folder may be read-only
                    path.unlink()  # so that it is written again
                return row
        return len(keys)

    def _renew(self, keys: Sequence[bytes]) -> list[bytes]:
        if self._files.has_vanished():
            self._folder.note("error", "the folder has vanished")
        lacking = []
        for key in keys:
            if self._looks_whole(self._path(key)):
                self._files.touch(self._name(key))
            else:
                lacking.append(key)
        return lacking

    def _looks_whole(self, path: Path) -> bool:
        try:
            status = path.stat()
        except FileNotFoundError:
            return False
        return stat.S_ISREG(status.st_mode) and status.st_size == self._file_bytes

    def _write(self, blocks: Mapping[bytes, Tensor]) -> None:
        for key, block in blocks.items():
            data = tensor_bytes(block)
            self._files.write(self._name(key), self._header(key, data), data)
