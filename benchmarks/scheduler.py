"""Times the host's part of a step, and shows how much of it the device has to wait for.

Usage: python benchmarks/scheduler.py [--tiny]

The engine, its executor and its runner are real, and the model and the kernels answer at once. So
this is the CPU time of all but them: scheduling, building the step, filling its buffers, the
sampler's bookkeeping and the commit. Every sequence samples with penalties and has stop tokens. The
first of those that wait has its whole prompt cached, and no room.
"""

import argparse
import asyncio
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import cast

import torch
import uvloop
from torch import Tensor

from epd.device.base import Computation, Graph, padded_batch_sizes
from epd.device.cpu import CpuDevice
from epd.device.executor import Executor
from epd.engine.kv_store import KvStore, Stores
from epd.engine.loop import Engine
from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.runner import Runner
from epd.engine.sampler import Sampler
from epd.engine.scheduler import Limits, Scheduler
from epd.engine.sequence import Sequence
from epd.models.family import Model
from epd.models.language import DecoderConfig
from epd.models.layers import CacheSpec
from epd.models.networks.decoder import Decoder
from epd.plan import Plan, Sampling, Ticket, text_positions
from epd.settings import DeviceSettings
from epd.telemetry.counters import Counters
from epd_kernels.ops import PenaltyBatch, SamplingBatch
from epd_kernels.reference import ReferenceKernels

BLOCK_SIZE = 16
VOCABULARY = 152064
DEVICE_STEP_S = 0.006


@dataclass(frozen=True)
class Size:
    running: int = 32
    waiting: int = 100  # for blocks, which the running ones hold
    context: int = 1024

    def __str__(self) -> str:
        return f"{self.running} running, {self.waiting} waiting, {self.context} tokens each"


class InstantKernels(ReferenceKernels):
    def penalise(self, logits: Tensor, batch: PenaltyBatch) -> Tensor:
        return logits

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return batch.noise_keys.int() & 0xFFFF


class TimedDevice(CpuDevice):
    """As on a GPU, a graph's launch returns at once, and the graphs then take `step_s` each."""

    def __init__(self, step_s: float) -> None:
        super().__init__(DeviceSettings(threads=1))
        self.kernels = InstantKernels(self.torch)
        self._step_s = step_s
        self._busy_until_s = 0.0

    def graph_recorder(self) -> Callable[[Computation], Graph]:
        return lambda compute: partial(self._replay, compute())

    def fence(self) -> Callable[[], None]:
        until_s = self._busy_until_s
        return lambda: time.sleep(max(until_s - time.perf_counter(), 0))

    def _replay(self, result: Tensor) -> Computation:
        self._busy_until_s = max(self._busy_until_s, time.perf_counter()) + self._step_s
        return lambda: result


def new_engine(size: Size, max_len: int, device: TimedDevice, steps_in_flight: int) -> Engine:
    seats = size.running + 1
    limits = Limits(max_len, 2 * seats, seats, size.waiting)
    pool = BlockPool(seats * (max_len // BLOCK_SIZE + 2))
    cache = PrefixCache(pool, BLOCK_SIZE, True, lambda *_: None, lambda _: None)
    stores = Stores(KvStore([CacheSpec(1, 2)], 0, BLOCK_SIZE, device))
    logits = torch.empty(seats, VOCABULARY)
    decoder = SimpleNamespace(
        config=DecoderConfig(VOCABULARY, 2, (), 0.0, max_len, tied_embeddings=False),
        forward=lambda inputs: logits,
        logits=lambda hidden: hidden,
    )
    sampler = Sampler(seats, VOCABULARY, device)
    runner = Runner(cast(Decoder, decoder), None, sampler, stores, limits, device)
    runner.capture_graphs(padded_batch_sizes(size.running), [])
    executor = Executor("engine", device, runner.start, bool)
    scheduler, model = Scheduler(cache, limits), cast(Model, None)
    return Engine(model, {}, scheduler, stores, executor, Counters(), 0, steps_in_flight, 1)


def load(scheduler: Scheduler, size: Size) -> list[Sequence]:
    """Returns the running ones, whose lengths differ so that they do not fill blocks together."""
    cache, max_len = scheduler.cache, scheduler.limits.max_model_len

    def add(index: int) -> Sequence:
        tokens = (index, *range(1, size.context + index % BLOCK_SIZE))
        plan = Plan(b"", "", tokens, text_positions(len(tokens)))
        sampling = Sampling(
            max_len, 1, seed=index, repetition_penalty=1.05, stop_token_ids=(151643, 151645)
        )
        sequence = Sequence(Ticket(arrival_ns=index), plan, BLOCK_SIZE, sampling)
        scheduler.add(sequence)
        if sequence.admitted:
            cache.advance(sequence, sequence.prefill_len)
            sequence.allowed = max_len
        return sequence

    *running, cached = [add(index) for index in range(size.running + 1)]
    # The pool is kept full: a block comes back only when a running one is about to take it.
    spare, allocate = [cache.pool.allocate() for _ in range(cache.pool.free)], cache.pool.allocate
    scheduler.end(cached)
    for index in range(size.waiting):
        add(size.running + index)

    def allocate_spare() -> int:
        cache.pool.release([spare.pop()])
        return allocate()

    cache.pool.allocate = allocate_spare  # type: ignore[method-assign]
    return running


async def per_step_s(
    size: Size, steps: int, clock: Callable[[], float], device_s: float, in_flight: int
) -> float:
    engine = new_engine(size, size.context + steps + 32, TimedDevice(device_s), in_flight)
    running, readings, done = load(engine.scheduler, size), [], asyncio.Event()

    def on_token() -> None:
        readings.append(clock())
        if len(readings) > steps + 2:
            done.set()

    running[0].on_change = on_token
    gc.freeze()  # as a worker does once it is up
    run = asyncio.create_task(engine.run())
    await asyncio.wait([run, asyncio.create_task(done.wait())], return_when="FIRST_COMPLETED")
    if not run.cancel():
        run.result()
    if engine.scheduler.admitted != running or len(engine.scheduler.waiting) != size.waiting:
        raise SystemExit("the load did not stay as it was set up")
    return (readings[steps + 2] - readings[2]) / steps  # the first steps read the prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    tiny = parser.parse_args().tiny
    usual, steps = (Size(2, 2, 64), 20) if tiny else (Size(), 256)
    larger = [replace(usual, **{name: 10 * value}) for name, value in vars(usual).items()]
    loaded = usual if tiny else Size(256, 100, 8000)

    def best_s(size: Size, clock: Callable[[], float], device_s: float, in_flight: int) -> float:
        runs = (per_step_s(size, steps, clock, device_s, in_flight) for _ in range(3))
        return min(map(uvloop.run, runs))

    # One at a time, or with no device to wait for, the threads would only fight over the GIL.
    times_s = {size: best_s(size, time.process_time, 0, 1) for size in (usual, *larger, loaded)}
    for size, host_s in times_s.items():
        print(f"{size}: {host_s * 1e6:.0f} microseconds a step ({host_s / times_s[usual]:.1f}x)")
    for in_flight in (1, 2):
        step_s = best_s(loaded, time.perf_counter, DEVICE_STEP_S, in_flight)
        print(
            f"{loaded}, {in_flight} in flight, on a device of {DEVICE_STEP_S * 1e3:.0f} ms: "
            f"{step_s * 1e3:.2f} ms a step, with the device {DEVICE_STEP_S / step_s:.0%} busy"
        )


if __name__ == "__main__":
    main()
