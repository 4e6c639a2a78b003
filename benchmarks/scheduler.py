"""Times the host's part of a step, at the usual size and with each dimension ten times larger.

Usage: python benchmarks/scheduler.py [--tiny]

That is all but the kernels: scheduling, building the step, filling its buffers, the sampler's
bookkeeping and the commit. Every sequence has penalties. The first of those that wait has its whole
prompt cached, and no room.
"""

import argparse
import asyncio
import gc
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epd.device.cpu import CpuDevice
from epd.engine.kv_store import KvStore, Stores
from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.sampler import Sampler
from epd.engine.scheduler import Limits, Scheduler
from epd.engine.sequence import Sequence
from epd.engine.step_buffers import StepBuffers
from epd.engine.step_builder import StepBuilder
from epd.models.language import DecoderConfig
from epd.models.layers import CacheSpec
from epd.plan import Plan, Sampling, Ticket, text_positions
from epd.settings import DeviceSettings
from epd_kernels.ops import PenaltyBatch, SamplingBatch
from epd_kernels.reference import ReferenceKernels

BLOCK_SIZE = 16
VOCABULARY = 49280


@dataclass(frozen=True)
class Size:
    running: int = 32
    waiting: int = 100  # for blocks, which the running ones hold
    context: int = 1024


class InstantKernels(ReferenceKernels):
    def penalise(self, logits: Tensor, batch: PenaltyBatch) -> Tensor:
        return logits

    def sample(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        return torch.zeros(len(logits), dtype=torch.int32)


def loaded(size: Size, max_len: int) -> tuple[Scheduler, list[int]]:
    """A scheduler with a full pool, and blocks that are kept back for the running to grow into."""
    blocks = (size.running + 1) * (max_len // BLOCK_SIZE + 2)
    cache = PrefixCache(BlockPool(blocks), BLOCK_SIZE, True, lambda *_: None, lambda _: None)
    scheduler = Scheduler(cache, Limits(max_len, 2 * size.running, size.running + 1, size.waiting))
    positions, rest = text_positions(size.context), tuple(range(1, size.context))

    def add(index: int) -> Sequence:
        plan = Plan(b"", "", (index, *rest), positions)
        sampling = Sampling(max_len, temperature=1, repetition_penalty=1.05)
        sequence = Sequence(Ticket(arrival_ns=index), plan, BLOCK_SIZE, sampling)
        scheduler.add(sequence)
        if sequence.admitted:
            cache.advance(sequence, sequence.prefill_len)
            sequence.allowed = max_len
        return sequence

    *_, cached = [add(index) for index in range(size.running + 1)]
    own_blocks = len(cached.block_table)
    spare = [cache.pool.allocate() for _ in range(cache.pool.free)]
    scheduler.end(cached)
    for index in range(size.waiting):
        add(size.running + index)
    assert cache.pool.free == own_blocks
    return scheduler, spare


async def step_us(size: Size, steps: int) -> float:
    scheduler, spare = loaded(size, max_len=size.context + steps + 2)
    limits, pool = scheduler.limits, scheduler.cache.pool
    device = CpuDevice(DeviceSettings(threads=1))
    device.kernels = InstantKernels(device.torch)
    builder = StepBuilder(limits.max_num_seqs, scheduler.end)
    config = DecoderConfig(VOCABULARY, 2, (), 0.0, limits.max_model_len, tied_embeddings=False)
    store = KvStore([CacheSpec(1, 2)], 0, BLOCK_SIZE, device)
    buffers = StepBuffers(config, Stores(store), limits, device)
    sampler = Sampler(limits.max_num_seqs, VOCABULARY, device)
    logits = torch.empty(size.running, VOCABULARY)

    gc.freeze()  # as a worker does once it is up
    elapsed_s = 0.0
    for number in range(steps + 1):
        growing = sum(s.computed % BLOCK_SIZE == 0 for s in scheduler.admitted)
        pool.release(spare.pop() for _ in range(growing))
        started = time.process_time()
        scheduled = scheduler.schedule()
        step = await builder.build(scheduled)
        buffers.fill(step.chunks)
        scheduler.commit(scheduled, sampler(logits, list(step.chunks)))
        elapsed_s += (time.process_time() - started) * (number > 0)  # the first reads the prompts
    if (len(scheduler.admitted), len(scheduler.waiting)) != (size.running, size.waiting):
        raise SystemExit("the load did not stay as it was set up")
    return elapsed_s / steps * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    usual, steps = (Size(2, 2, 64), 20) if parser.parse_args().tiny else (Size(), 256)
    larger = [replace(usual, **{name: 10 * value}) for name, value in vars(usual).items()]
    sizes = (usual, *larger)
    times_us = {size: min(asyncio.run(step_us(size, steps)) for _ in range(3)) for size in sizes}
    for size, us in times_us.items():
        print(
            f"{size.running} running, {size.waiting} waiting, {size.context} tokens each: "
            f"{us:.0f} microseconds a step ({us / times_us[usual]:.1f}x)"
        )


if __name__ == "__main__":
    main()
