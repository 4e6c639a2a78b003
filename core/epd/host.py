"""The cores, memory, files and folders that this process may use, within a container's limits."""

import ctypes
import math
import os
import platform
import resource
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_M_MMAP_THRESHOLD = -3
_MOST_FILES = 10240 if sys.platform == "darwin" else 1 << 20  # what the kernel gives for "no limit"


def _numbers(*names: str, root: Path) -> list[int]:
    """The numbers in these cgroup files, or none if one is missing or says "no limit"."""
    try:
        numbers = [int(word) for name in names for word in (root / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def cores(cgroup: Path = _CGROUP) -> int:
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = min(count, len(os.sched_getaffinity(0)))
    quota = _numbers("cpu.max", root=cgroup) or _numbers(
        "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us", root=cgroup
    )
    return min(count, math.ceil(quota[0] / quota[1])) if quota else count


def memory_bytes(cgroup: Path = _CGROUP) -> int:
    limits = _numbers("memory.max", root=cgroup) + _numbers(
        "memory/memory.limit_in_bytes", root=cgroup
    )
    if (ulimit := resource.getrlimit(resource.RLIMIT_DATA)[0]) != resource.RLIM_INFINITY:
        limits.append(ulimit)
    return min([psutil.virtual_memory().total, *limits])


def lower_thread_priority() -> None:
    """Where the cores are all busy, the calling thread then gets about a tenth of one."""
    if sys.platform == "linux":  # elsewhere the whole process has one priority
        os.nice(10)


def open_files_limit() -> int:
    return _capped(resource.getrlimit(resource.RLIMIT_NOFILE)[0])


def allow_more_open_files() -> None:
    """The usual soft limit of 1,024 is there for programs that call select(), and we do not."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (most := _capped(hard)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _capped(files: int) -> int:
    return _MOST_FILES if files == resource.RLIM_INFINITY else min(files, _MOST_FILES)


def boot_id() -> str:
    """The same in all of a machine's containers. Empty where the system has none."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def pid_namespace() -> str:
    try:
        return str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return ""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "epd"


def config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "epd"


def return_large_buffers() -> None:
    """Make glibc give each large buffer back when it is freed.

    By default it moves them into its heaps once it has seen one freed. Short-lived pixels then lie
    between long-lived objects, and the holes make a process grow.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def return_freed_memory() -> None:
    """glibc keeps what was freed between blocks that are still in use, until it is asked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
