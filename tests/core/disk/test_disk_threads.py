"""Opening a FIFO that has no writer hangs in the kernel, as a call into a dead mount does."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest

from epd.disk import threads
from epd.disk.threads import DiskThreads


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    return path


async def hang(disk, fifo):
    with pytest.raises(TimeoutError):
        await disk.call(fifo.read_bytes)


async def answers_again(disk, fifo):
    async with asyncio.timeout(60):
        while True:
            os.close(os.open(fifo, os.O_RDWR))  # lets every reader go
            try:
                return await disk.call(fifo.exists)
            except TimeoutError:
                await asyncio.sleep(0.01)


async def test_after_a_call_has_hung_no_other_is_made_until_it_returns(fifo):
    disk, calls = DiskThreads(4, 0.05), []
    await hang(disk, fifo)
    with pytest.raises(TimeoutError):
        await disk.call(calls.append, 1)
    assert await answers_again(disk, fifo)
    assert not calls


async def test_calls_that_hang_take_no_more_threads_than_there_are(fifo, monkeypatch):
    monkeypatch.setattr(threads, "REST_S", 0)
    disk, before = DiskThreads(3, 0.05), set(threading.enumerate())
    await hang(disk, fifo)
    await asyncio.gather(*(hang(disk, fifo) for _ in range(50)))
    await hang(disk, fifo)
    assert len(set(threading.enumerate()) - before) == 3
    assert await answers_again(disk, fifo)


def test_a_process_exits_though_a_call_hangs(fifo):
    program = (
        "import asyncio, sys; from epd.disk.threads import DiskThreads;"
        "asyncio.run(DiskThreads(1, 0.05).call(open, sys.argv[1]))"
    )
    ended = subprocess.run([sys.executable, "-c", program, fifo], capture_output=True, timeout=120)
    assert ended.stderr.strip().endswith(b"TimeoutError")
