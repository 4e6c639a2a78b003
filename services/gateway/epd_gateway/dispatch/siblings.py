"""What the processes of one gateway share, so that they limit and route as one.

It lies in files that each process maps. A process writes only its own counts, so nobody waits for
a lock to count, and those of a dead process can be struck out.
"""

import asyncio
import contextlib
import fcntl
import mmap
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from pathlib import Path

from epd_gateway.budget import MemoryBudget

_TALLIES = ("requests", "sequences", "prefill_tokens", "memory")
_CELLS = 4096
"""Of a tally. Names that hash to one cell are added up, which only blurs an estimate of load."""

_STARTED_S, _RESET_NS = range(2)
_LOCK_POLL_S = 0.05


class Tally:
    """Counts by name, over all the processes."""

    def __init__(self, published: memoryview | None, others: Sequence[memoryview]) -> None:
        self.own: Counter[str] = Counter()
        self._published = published
        self._others = others

    def __getitem__(self, name: str) -> int:
        return self.own[name] + sum(cells[_cell(name)] for cells in self._others)

    @contextlib.contextmanager
    def counting(self, name: str, amount: int = 1) -> Iterator[None]:
        self.add(name, amount)
        try:
            yield
        finally:
            self.add(name, -amount)

    def add(self, name: str, amount: int) -> None:
        self.own[name] += amount
        if not self.own[name]:
            del self.own[name]
        if self._published is not None:
            self._published[_cell(name)] += amount


def _cell(name: str) -> int:
    return zlib.crc32(name.encode()) % _CELLS


class Siblings:
    """Without a folder, a process has none. Without a number, it only watches them."""

    def __init__(self, folder: Path | None = None, number: int | None = None) -> None:
        self.folder = folder
        self._lock = asyncio.Lock()
        self._counts = (
            {int(p.suffix[1:]): _map(p) for p in folder.glob("counts.*")} if folder else {}
        )
        self._times = _map(folder / "times") if folder else memoryview(_times()).cast("q")
        self._requests, self.sequences, self.prefill_tokens, self._memory = (
            self._tally(place * _CELLS, number) for place in range(len(_TALLIES))
        )

    @classmethod
    def create(cls, folder: Path, count: int) -> "Siblings":
        """For the parent of `count` processes, which are numbered from 0."""
        (folder / "times").write_bytes(_times())
        for number in range(count):
            (folder / f"counts.{number}").write_bytes(bytes(8 * _CELLS * len(_TALLIES)))
        return cls(folder)

    @property
    def requests(self) -> int:
        """In progress."""
        return self._requests[""]

    def counting_request(self) -> contextlib.AbstractContextManager[None]:
        return self._requests.counting("")

    @property
    def processes(self) -> int:
        return len(self._counts) or 1

    @property
    def memory_used(self) -> int:
        """Of the processes' budgets, in bytes."""
        return self._memory["used"]

    @property
    def memory_capacity(self) -> int:
        return self._memory["capacity"]

    def new_budget(self, capacity: int) -> MemoryBudget:
        """This process's own, which the others only see."""
        self._memory.add("capacity", capacity)
        return MemoryBudget(capacity, partial(self._memory.add, "used"))

    @property
    def started_s(self) -> int:
        return self._times[_STARTED_S]

    @property
    def reset_ns(self) -> int:
        """When any process was last asked to empty the caches."""
        return self._times[_RESET_NS]

    def note_reset(self) -> None:
        self._times[_RESET_NS] = time.time_ns()

    def strike_out(self, number: int) -> None:
        """The counts of a process that has ended."""
        cells = self._counts[number].cast("B")
        cells[:] = bytes(len(cells))

    @contextlib.asynccontextmanager
    async def exclusively(self) -> AsyncIterator[None]:
        """One task of one process at a time. The kernel unlocks the file if that process dies."""
        async with self._lock:
            with contextlib.ExitStack() as held:
                if self.folder:
                    file = held.enter_context((self.folder / "lock").open("ab"))
                    while not _try_lock(file.fileno()):
                        await asyncio.sleep(_LOCK_POLL_S)
                yield

    def _tally(self, start: int, number: int | None) -> Tally:
        cells = {each: counts[start : start + _CELLS] for each, counts in self._counts.items()}
        published = None if number is None else cells.pop(number)
        return Tally(published, list(cells.values()))


def _times() -> bytearray:
    times = bytearray(16)
    memoryview(times).cast("q")[_STARTED_S] = int(time.time())
    return times


def _map(path: Path) -> memoryview:
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
