"""How long pulls of a large model's KV hold up the event loops of their holder and their puller.

kv_transfer.py runs this. Each end is a process with a worker's own transfer code and a pool of
that model's blocks, but no weights. A timer that is due every millisecond notes how late it is.
"""

import asyncio
import contextlib
import gc
import multiprocessing
import statistics
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from epd.device.choose import open_device
from epd.device.cuda_ipc import open_ipc
from epd.engine.kv_store import Store
from epd.engine.pool import BlockPool
from epd.fleet.channels import Channels
from epd.fleet.server import Server
from epd.settings import DeviceSettings, FleetSettings
from epd.tasks import in_thread
from epd.telemetry.counters import Counters
from epd.transfer.buffers import RunBuffers
from epd.transfer.ipc_lender import Lender
from epd.transfer.ipc_mapper import Mapper
from epd.transfer.nixl_agent import Agent
from epd.transfer.nixl_transport import NixlTransport
from epd.transfer.pool import PoolSource
from epd.transfer.puller import Links
from epd.transfer.servicer import SERVICE, TransferServicer
from epd.transfer.source import BlockSource
from epd.transfer.transport import GrpcTransport
from epd_cli import process

_TICK_S = 0.001
_ROUNDS = 5


@dataclass(frozen=True)
class Case:
    name: str
    block_bytes: int
    blocks: int  # of one pull
    pulls: int  # at once

    @property
    def keys(self) -> list[bytes]:
        return [block.to_bytes(16) for block in range(self.blocks)]


_BLOCK_OF_7B = 16 * 28 * 2 * 4 * 128 * 2  # tokens, layers, K and V, heads, head size, bf16
CASES = (
    Case("2,048 tokens of a 7B model", _BLOCK_OF_7B, 128, 1),
    Case("8 pulls of 512 tokens at once", _BLOCK_OF_7B, 32, 8),
    Case("a recurrent state of 60 MiB", 60 << 20, 1, 1),
    Case("4 such states at once", 60 << 20, 1, 4),
)
TINY_CASES = (Case("2 pulls of 32 tokens at once", _BLOCK_OF_7B, 2, 2),)


@dataclass
class Stalls:
    """In seconds. `working` leaves out the time in which the loop's thread did not run."""

    longest: float = 0.0
    working: float = 0.0


@contextlib.contextmanager
def _watching() -> Iterator[Stalls]:
    loop, stalls = asyncio.get_running_loop(), Stalls()
    timer: asyncio.TimerHandle

    def tick(last_s: float, last_cpu_s: float) -> None:
        nonlocal timer
        now_s, cpu_s = time.perf_counter(), time.thread_time()
        late_s = now_s - last_s - _TICK_S
        stalls.longest = max(stalls.longest, late_s)
        stalls.working = max(stalls.working, min(late_s, cpu_s - last_cpu_s))
        timer = loop.call_later(_TICK_S, tick, now_s, cpu_s)

    gc.freeze()  # as a worker does once it is up
    timer = loop.call_later(_TICK_S, tick, time.perf_counter(), time.thread_time())
    try:
        yield stalls
    finally:
        timer.cancel()


class _End:
    """What a worker has for moving KV, on the default device."""

    def __init__(self, name: str, fleet: FleetSettings) -> None:
        self.device, self.counters = open_device(DeviceSettings()), Counters()
        self.ipc = open_ipc(self.device) if fleet.cuda_ipc else None
        self.nixl = None
        if fleet.transport == "nixl":
            self.nixl = Agent(name, self.counters, loopback_only=True)

    def store(self, case: Case) -> Store:
        store = Store([(case.block_bytes,)], case.blocks, torch.uint8, self.device)
        store.layers[0].fill_(1)
        self.device.synchronize()
        return store


async def _hold(cases: Sequence[Case], fleet: FleetSettings, puller: Connection) -> None:
    end, servers = _End("holder", fleet), []
    for case in cases:
        blocks = PoolSource(BlockPool(case.blocks), end.store(case))
        for key in case.keys:
            blocks.pool.publish(blocks.pool.allocate(), key, 0)
        lender = Lender(end.ipc, blocks, None, end.counters)
        servers.append(server := Server(None))
        server.add(SERVICE, TransferServicer(blocks, None, None, end.counters, end.nixl, lender))
        puller.send(f"127.0.0.1:{server.bind('127.0.0.1', 0)}")
        await server.start()
    while await asyncio.to_thread(puller.recv):
        with _watching() as stalls:
            await asyncio.to_thread(puller.recv)
        puller.send(stalls)


async def _pull(cases: Sequence[Case], fleet: FleetSettings, holder: Connection) -> None:
    end, channels = _End("puller", fleet), Channels(fleet)
    transport = NixlTransport(end.nixl, channels) if end.nixl else GrpcTransport(channels)
    largest = max(case.block_bytes for case in cases)
    mapper = Mapper(end.ipc, end.device, largest, channels, end.counters) if end.ipc else None
    links, longest_s = Links(transport, 1, mapper), 0.0
    addresses = [holder.recv() for _ in cases]
    await _measure("no pull", partial(asyncio.sleep, 0.1), 0, holder)
    for case, address in zip(cases, addresses, strict=True):
        store = end.store(case)
        source = links.source(address, RunBuffers(store), end.counters, tails=False)
        pulls, size = partial(_import, case, source, store), case.pulls * store.layers[0].nbytes
        longest_s = max(longest_s, await _measure(case.name, pulls, size, holder))
    holder.send(False)
    way = "CUDA IPC" if end.counters.ipc_bytes else fleet.transport
    print(f"longest stall, by {way}: {longest_s * 1e3:.1f} ms")


async def _import(case: Case, source: BlockSource, store: Store) -> None:
    async def pull() -> None:
        first = 0
        async for run in source.runs(case.keys):
            await in_thread(store.write, range(first, first + len(run)), run)
            first += len(run)
        if first < case.blocks:
            raise RuntimeError("a pull missed")

    await asyncio.gather(*(pull() for _ in range(case.pulls)))


async def _measure(
    name: str, work: Callable[[], Awaitable[None]], size: int, holder: Connection
) -> float:
    """Prints a line, and returns the longest stall at either end."""
    await work()  # which connects
    rounds, times_s = [], []
    for _ in range(_ROUNDS):
        holder.send(True)
        started_s = time.perf_counter()
        with _watching() as own:
            await work()
        times_s.append(time.perf_counter() - started_s)
        holder.send(None)
        rounds.append((holder.recv(), own))
    ends = [
        f"{end} {max(each.longest for each in stalls) * 1e3:.1f} ms "
        f"(working {max(each.working for each in stalls) * 1e3:.1f})"
        for end, stalls in zip(("holder", "puller"), zip(*rounds, strict=True), strict=True)
    ]
    speed = f", {size / statistics.median(times_s) / 1e9:.2f} GB/s" if size else ""
    print(f"{name}: stalls of up to {', '.join(ends)}{speed}")
    return max(stalls.longest for pair in rounds for stalls in pair)


def _run(end: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> None:
    process.run(end(*arguments))


def report(cases: Sequence[Case], fleet: FleetSettings) -> None:
    process.quieten_libraries()
    context = multiprocessing.get_context("spawn")
    ends = [
        context.Process(target=_run, args=(end, cases, fleet, connection), daemon=True)
        for end, connection in zip((_hold, _pull), context.Pipe(), strict=True)
    ]
    for end in ends:
        end.start()
    multiprocessing.connection.wait([end.sentinel for end in ends])
    if all(end.exitcode in (0, None) for end in ends):
        ends[1].join()
    if ends[1].exitcode != 0:
        raise SystemExit("the pulls failed")
