"""Tells the workers on the same CPU cores that one of them is computing a picture.

That worker locks one byte of a file for each core that it may run on. Nothing is written, looking
costs microseconds, and the system lifts the lock if the worker dies.
"""

import contextlib
import fcntl
import itertools
import logging
import os
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import psutil

log = logging.getLogger(__name__)

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class SharedCores:
    def __init__(self, path: Path, cores: Iterable[int]) -> None:
        self._path = path
        adjacent = itertools.groupby(enumerate(sorted(cores)), lambda pair: pair[1] - pair[0])
        runs = ([core for _, core in run] for _, run in adjacent)
        self._runs = [(run[0], len(run)) for run in runs]

    @classmethod
    def of(cls, path: Path | None, threads: int) -> Self | None:
        """None for a worker that leaves half of its cores to others, and so competes with none."""
        if sys.platform != "linux":
            return None
        cores = os.sched_getaffinity(0)
        if 2 * threads <= min(len(cores), psutil.cpu_count(logical=False) or len(cores)):
            return None
        shared = cls(path or Path(tempfile.gettempdir(), f"epd-cores-{os.getuid()}"), cores)
        try:
            shared._ask()
        except OSError as error:
            log.warning("Streams will not make way for pictures: --cores-lock-file: %s", error)
            return None
        return shared

    @contextlib.contextmanager
    def computing_picture(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):  # the picture then only takes longer
                file = held.enter_context(self._open())
                for lock in self._locks(fcntl.F_RDLCK):
                    fcntl.fcntl(file, fcntl.F_OFD_SETLK, lock)
            yield

    def has_picture(self) -> bool:
        """In this process or another."""
        try:
            return self._ask()
        except OSError:
            return False

    def _ask(self) -> bool:
        with self._open() as file:
            found = (fcntl.fcntl(file, fcntl.F_OFD_GETLK, at) for at in self._locks(fcntl.F_WRLCK))
            return any(_FLOCK.unpack(lock)[0] != fcntl.F_UNLCK for lock in found)

    def _locks(self, kind: int) -> list[bytes]:
        return [_FLOCK.pack(kind, os.SEEK_SET, first, count, 0) for first, count in self._runs]

    @contextlib.contextmanager
    def _open(self) -> Iterator[int]:
        """Anew each time, since a lock is held by one opening and the file may have been swept."""
        flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        file = os.open(self._path, flags, 0o600)
        try:
            if os.fstat(file).st_uid != os.geteuid():
                raise PermissionError(f"{self._path} belongs to another user")
            yield file
        finally:
            os.close(file)
