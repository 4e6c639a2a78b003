"""Divides the memory that a worker has left between KV blocks and tails."""

from dataclasses import dataclass

from epd.errors import StartupError
from epd.memory import LEAST_STATES, gibibytes, window_tokens
from epd.models.language import DecoderConfig

_LEAST_SNAPSHOTS = 64
_MOST_WINDOW_SHARE = 0.75


@dataclass(frozen=True)
class Memory:
    """A worker's view of its device, in bytes, before the pool exists."""

    allowance: int  # what this worker may use in all
    used: int  # by all that is not the pool
    free: int  # on the whole device
    enough: int | None = None  # for blocks, and again for tails. More is left to others


@dataclass(frozen=True)
class PoolSize:
    blocks: int
    tail_blocks: int


@dataclass(frozen=True)
class PoolNeeds:
    block_bytes: int
    least_blocks: int  # what the longest sequence takes
    tail_block_bytes: int = 0
    least_tail_blocks: int = 0
    most_tail_blocks: float = 0
    most_tail_share: float = 0

    @staticmethod
    def of(
        config: DecoderConfig,
        value_bytes: int,
        block_size: int,
        *,
        max_model_len: int,
        step_tokens: int,
        max_num_seqs: int = 1,
    ) -> "PoolNeeds":
        block_bytes = config.kv_values_per_token * block_size * value_bytes
        blocks = -(-max_model_len // block_size)
        if config.window:
            tail_bytes = config.window_values_per_token * block_size * value_bytes
            least = min(window_tokens(config, step_tokens, block_size) // block_size, blocks + 1)
            # A tail block is of no use without a KV block, so the pool has no more of them.
            share = min(tail_bytes / (tail_bytes + block_bytes), _MOST_WINDOW_SHARE)
            return PoolNeeds(block_bytes, blocks, tail_bytes, least, float("inf"), share)
        if config.states:
            running = 2 * max_num_seqs
            most = running + max(running, _LEAST_SNAPSHOTS)
            return PoolNeeds(block_bytes, blocks, 4 * config.state_values, LEAST_STATES, most, 0.5)
        return PoolNeeds(block_bytes, blocks)

    @property
    def least_bytes(self) -> int:
        return self.least_blocks * self.block_bytes + self.least_tail_blocks * self.tail_block_bytes

    def fit(self, memory: Memory, requested: int | None) -> PoolSize:
        least_kv = self.least_blocks * self.block_bytes
        least_tails = self.least_bytes - least_kv
        most_tails = self.most_tail_blocks * self.tail_block_bytes
        size = requested or max(min(memory.allowance - memory.used, memory.free), 0)
        if requested is None and memory.enough is not None:
            most_tails = max(min(most_tails, memory.enough), least_tails)
            size = min(size, max(memory.enough, least_kv) + int(most_tails))
        if size < self.least_bytes:
            remedy = "give this worker more memory"
            raise StartupError(
                f"the KV pool has {size} bytes ({gibibytes(size)}), but one sequence of the "
                f"longest length needs {self.least_bytes}: lower --max-model-len or "
                f"{'raise --kv-cache-memory-bytes' if requested else remedy}"
            )
        for_tails = max(min(most_tails, size * self.most_tail_share, size - least_kv), least_tails)
        tails = int(for_tails) // (self.tail_block_bytes or 1)
        return PoolSize((size - tails * self.tail_block_bytes) // self.block_bytes, tails)
