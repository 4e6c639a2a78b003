"""A folder of cached files that stays within a size, with any number of writers and no lock.

A writer first claims room, by an empty file whose name says how much. Only then does it list the
claims, measure the folder, and evict until both fit. Of two writers that do so at once, at least
one sees the other's claim, so they never count on the same room.
"""

import contextlib
import errno
import heapq
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from epd.atomic import PARTIAL_SUFFIX, write_atomically

ABANDONED_S = 120
"""A claim or a half-written file that is this old belongs to a writer that is dead or idle."""

_SUBFOLDER = re.compile(r"[0-9a-f]{2}")
_CLAIM = re.compile(r"[0-9a-f]{16}-([0-9]+)")


class _File(NamedTuple):
    used_s: float
    size: int
    path: str


class BoundedFolder:
    """Every method but `path` blocks and may raise `OSError`. Only one thread may write."""

    def __init__(self, root: Path, capacity_bytes: int, names: str) -> None:
        """It counts and evicts only the files whose names match the pattern `names`."""
        self._root = root
        self._claims = root.with_name(f"{root.name}.claims")
        self._capacity_bytes = capacity_bytes
        self._names = re.compile(names)
        self._claim: Path | None = None
        self._room_bytes = 0  # what is left of the claim

    def path(self, name: str) -> Path:
        """`name` starts with two hex digits."""
        return self._root / name[:2] / name

    def touch(self, name: str) -> None:
        """Make it the last to be evicted, if we may."""
        with contextlib.suppress(OSError):
            os.utime(self.path(name))

    def write(self, name: str, *parts: bytes | memoryview) -> None:
        size = sum(map(len, parts))
        if size > self._room_bytes or not self._renew_claim():
            self._make_room(size)
        self._room_bytes -= size
        write_atomically(self.path(name), *parts)

    def has_vanished(self) -> bool:
        """Since this process last wrote to it. That is said once."""
        vanished = self._claim is not None and not self._claims.exists()
        if vanished:
            self._give_up_claim()
        return vanished

    def remove(self, *endings: str) -> None:
        """The files whose names end so."""
        for files in self._files():
            for file in files:
                if file.path.endswith(endings):
                    Path(file.path).unlink(missing_ok=True)

    def remove_all(self) -> None:
        """As far as we may. Each writer then finds its claim gone, and makes another."""
        for folder in (self._root, self._claims):
            shutil.rmtree(folder, ignore_errors=True)

    def _renew_claim(self) -> bool:
        try:
            os.utime(self._claim or "")
        except FileNotFoundError:
            return False
        return True

    def _give_up_claim(self) -> None:
        claim, self._claim, self._room_bytes = self._claim, None, 0
        if claim:
            claim.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        self._give_up_claim()
        self._claims.mkdir(parents=True, exist_ok=True)
        # Large, since each costs a look at every file, and smaller the more is claimed already.
        room = max(size, (self._capacity_bytes // 2 - self._claimed_bytes()) // 8)
        self._claim = self._claims / f"{secrets.token_hex(8)}-{room}"
        self._claim.touch()
        try:
            # By the file system's clock, since machines' clocks differ.
            abandoned_s = self._claim.stat().st_mtime - ABANDONED_S
            self._evict(self._capacity_bytes - self._claimed_bytes(abandoned_s), abandoned_s)
        except OSError:
            self._give_up_claim()
            raise
        self._room_bytes = room

    def _claimed_bytes(self, abandoned_s: float = 0) -> int:
        total = 0
        for file in _listing(self._claims, _CLAIM):
            if file.used_s >= abandoned_s or not _removed(file):
                total += int(file.path.rpartition("-")[2])
        return total

    def _evict(self, target_bytes: int, abandoned_s: float) -> None:
        if target_bytes < 0:
            raise OSError(errno.ENOSPC, "The size limit leaves no room for a file")
        total, evictable = 0, []
        for files in self._files():
            whole = sorted(file for file in files if not file.path.endswith(PARTIAL_SUFFIX))
            evictable.append(whole)  # one sort of all would hold the GIL for too long
            total += sum(file.size for file in files)
            for file in files:
                if file.path.endswith(PARTIAL_SUFFIX) and file.used_s < abandoned_s:
                    total -= file.size * _removed(file)
        for file in heapq.merge(*evictable):
            if total <= target_bytes:
                break
            total -= file.size * _removed(file)
        if total > target_bytes:
            raise OSError(errno.ENOSPC, "The size limit is reached, and no file can be evicted")

    def _files(self) -> Iterator[list[_File]]:
        """Those of each subfolder."""
        for entry in _entries(self._root, _SUBFOLDER):
            if entry.is_dir(follow_symlinks=False):
                yield list(_listing(Path(entry.path), self._names))


def _entries(folder: Path, names: re.Pattern[str]) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if names.fullmatch(entry.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _listing(folder: Path, names: re.Pattern[str]) -> Iterator[_File]:
    for entry in _entries(folder, names):
        with contextlib.suppress(FileNotFoundError):
            if entry.is_file(follow_symlinks=False):
                status = entry.stat(follow_symlinks=False)
                yield _File(status.st_mtime, status.st_size, entry.path)


def _removed(file: _File) -> bool:
    try:
        Path(file.path).unlink(missing_ok=True)
    except PermissionError:  # another user's, perhaps
        return False
    return True
