import subprocess
import sys

import psutil
import pytest

from epd import host


@pytest.mark.parametrize(
    ("files", "memory"),
    [
        ({"memory.max": "1073741824", "cpu.max": "50000 100000"}, 1 << 30),
        (
            {
                "memory/memory.limit_in_bytes": "536870912",
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            1 << 29,
        ),
    ],
    ids=["cgroup 2", "cgroup 1"],
)
def test_a_containers_limits_count(tmp_path, files, memory):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (host.memory_bytes(tmp_path), host.cores(tmp_path)) == (memory, 1)


def test_a_ulimit_counts():
    script = 'ulimit -d 524288; "$0" -c "from epd import host; print(host.memory_bytes())"'
    assert int(subprocess.check_output(["sh", "-c", script, sys.executable])) == 1 << 29


def test_without_limits_the_machine_counts(tmp_path):
    cores = host.cores(tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert (host.memory_bytes(tmp_path), host.cores(tmp_path)) == (
        psutil.virtual_memory().total,
        cores,
    )
