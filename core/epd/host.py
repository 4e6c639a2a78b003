"""The cores, memory and folders that this process may use, within a container's limits."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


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
    return min([psutil.virtual_memory().total, *limits])


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "epd"


def config_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "epd"
