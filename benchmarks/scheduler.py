"""Times the scheduler, in CPU time, at the usual size and with each dimension ten times larger.

Usage: python benchmarks/scheduler.py [--tiny]
"""

import argparse
import time
from dataclasses import dataclass, replace

from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.scheduler import Limits, Scheduler
from epd.engine.sequence import Sample, Sequence
from epd.plan import Plan, Sampling, Ticket, text_positions

BLOCK_SIZE = 16


@dataclass(frozen=True)
class Size:
    running: int = 32
    waiting: int = 100  # for blocks, which the running ones hold
    context: int = 1024


def step_us(size: Size, steps: int) -> float:
    """A decode step's `schedule` and `commit`, with a full pool and a queue behind it."""
    max_len = size.context + steps + 2
    blocks = size.running * (max_len // BLOCK_SIZE + 2)
    cache = PrefixCache(BlockPool(blocks), BLOCK_SIZE, True, lambda *_: None, lambda _: None)
    scheduler = Scheduler(cache, Limits(max_len, size.running, size.running, size.waiting))
    positions, rest = text_positions(size.context), (0,) * (size.context - 1)
    for index in range(size.running + size.waiting):
        plan = Plan(b"", "", (index, *rest), positions)
        sequence = Sequence(
            Ticket(arrival_ns=index), plan, BLOCK_SIZE, Sampling(max_tokens=max_len)
        )
        if index == size.running:  # the blocks that are left are for the running to grow into
            spare = [cache.pool.allocate() for _ in range(cache.pool.free)]
        scheduler.add(sequence)
        if sequence.admitted:
            cache.advance(sequence, sequence.prefill_len)
            scheduler.allow(sequence, max_len)

    elapsed_s = 0.0
    for _ in range(steps):
        cache.pool.release(spare.pop() for _ in range(size.running - cache.pool.free) if spare)
        started = time.process_time()
        chunks = scheduler.schedule()
        scheduler.commit(chunks, [Sample(0)] * len(chunks))
        elapsed_s += time.process_time() - started
    if (len(scheduler.admitted), len(scheduler.waiting)) != (size.running, size.waiting):
        raise SystemExit("the load did not stay as it was set up")
    return elapsed_s / steps * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    usual, steps = (Size(2, 2, 64), 20) if parser.parse_args().tiny else (Size(), 256)
    larger = [replace(usual, **{name: 10 * value}) for name, value in vars(usual).items()]
    times_us = {size: min(step_us(size, steps) for _ in range(3)) for size in (usual, *larger)}
    for size, us in times_us.items():
        print(
            f"{size.running} running, {size.waiting} waiting, {size.context} tokens each: "
            f"{us:.0f} microseconds a step ({us / times_us[usual]:.1f}x)"
        )


if __name__ == "__main__":
    main()
