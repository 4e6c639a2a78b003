"""Sizes the KV pool, once, at start-up."""

from dataclasses import dataclass

import psutil

from epd import host
from epd.errors import StartupError

HOST_POOL_BYTES = 2 << 30
"""A host's memory is not ours alone, so a pool takes no more unless one sequence needs it."""

HOST_STEP_BYTES = 384 << 20
"""Set aside on a host for activations, embeddings and transfers."""


@dataclass(frozen=True)
class Memory:
    """A worker's view of its device, in bytes, before the pool exists."""

    allowance: int  # what this worker may use in all
    used: int  # by its weights and its largest step
    free: int  # on the whole device, with that step running
    enough: int | None = None  # a pool size past which more memory is left to others

    @staticmethod
    def of_host(share: float) -> "Memory":
        return Memory(
            allowance=int(host.memory_bytes() * share),
            used=psutil.Process().memory_info().rss + HOST_STEP_BYTES,
            free=psutil.virtual_memory().available,
            enough=HOST_POOL_BYTES,
        )


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def pool_blocks(memory: Memory, requested: int | None, block_bytes: int, least: int) -> int:
    """How many blocks the pool gets. It must hold the `least` that the longest sequence needs."""
    size = requested or max(min(memory.allowance - memory.used, memory.free), 0)
    if requested is None and memory.enough is not None:
        size = min(size, max(memory.enough, least * block_bytes))
    if size < least * block_bytes:
        remedy = "raise --kv-cache-memory-bytes" if requested else "give this worker more memory"
        raise StartupError(
            f"the KV pool has {size} bytes ({gibibytes(size)}), but one sequence of the longest "
            f"length needs {least * block_bytes}: lower --max-model-len or {remedy}"
        )
    return size // block_bytes
