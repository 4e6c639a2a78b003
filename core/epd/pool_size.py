"""Divides the memory that a worker has left between KV blocks and recurrent states."""

from dataclasses import dataclass

from epd.errors import StartupError
from epd.memory import LEAST_STATES, gibibytes

_LEAST_SNAPSHOTS = 64


@dataclass(frozen=True)
class Memory:
    """A worker's view of its device, in bytes, before the pool exists."""

    allowance: int  # what this worker may use in all
    used: int  # by all that is not the pool
    free: int  # on the whole device
    enough: int | None = None  # for blocks, and again for states. More is left to others


@dataclass(frozen=True)
class PoolSize:
    blocks: int
    states: int


@dataclass(frozen=True)
class PoolNeeds:
    block_bytes: int
    least_blocks: int  # what the longest sequence takes
    state_bytes: int = 0
    max_num_seqs: int = 1

    def fit(self, memory: Memory, requested: int | None) -> PoolSize:
        """States get up to half: two for each sequence that runs, and as many for snapshots."""
        least_kv, least_states = (
            self.least_blocks * self.block_bytes,
            LEAST_STATES * self.state_bytes,
        )
        running = 2 * self.max_num_seqs
        wanted = (running + max(running, _LEAST_SNAPSHOTS)) * self.state_bytes
        size = requested or max(min(memory.allowance - memory.used, memory.free), 0)
        if requested is None and memory.enough is not None:
            wanted = max(min(wanted, memory.enough), least_states)
            size = min(size, max(memory.enough, least_kv) + wanted)
        if size < least_kv + least_states:
            remedy = "give this worker more memory"
            raise StartupError(
                f"the KV pool has {size} bytes ({gibibytes(size)}), but one sequence of the "
                f"longest length needs {least_kv + least_states}: lower --max-model-len or "
                f"{'raise --kv-cache-memory-bytes' if requested else remedy}"
            )
        for_states = max(min(wanted, size // 2, size - least_kv), least_states)
        states = for_states // (self.state_bytes or 1)
        return PoolSize((size - states * self.state_bytes) // self.block_bytes, states)
