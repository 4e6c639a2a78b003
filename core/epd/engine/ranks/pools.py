"""A block has one number on all ranks, so their pools must have as many."""

from epd.device.base import Device
from epd.device.collectives import Collectives
from epd.pool_size import Memory, PoolNeeds, PoolSize


def fit_pools(
    needs: PoolNeeds, group: Collectives, device: Device, memory: Memory, requested: int | None
) -> PoolSize:
    """The most that every rank has room for. `requested` is the size of one rank's pool."""
    if device.tuning.computes_on_host:
        memory = _part_of_host(memory, needs, group)
    own = needs.fit(memory, requested)
    blocks, tails = zip(*group.exchange("pool", (own.blocks, own.tail_blocks)), strict=True)
    return PoolSize(min(blocks), min(tails))


def _part_of_host(memory: Memory, needs: PoolNeeds, group: Collectives) -> Memory:
    """The ranks share one allowance, and a rank with more heads gets more of what is left."""
    used, least = zip(*group.exchange("memory", (memory.used, needs.least_bytes)), strict=True)

    def part(size: int) -> int:
        return int(size * needs.least_bytes // sum(least))

    enough = memory.enough and part(memory.enough)
    return Memory(part(memory.allowance), part(sum(used)), part(memory.free), enough)
