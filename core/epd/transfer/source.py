"""Where KV blocks can come from."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from torch import Tensor

from epd.errors import Miss
from epd.telemetry.counters import Counters, microseconds_since


class SourceFailed(Miss):
    """It did not just lack the key, so another key is not worth asking for."""


class BlockSource(Protocol):
    def runs(self, keys: Sequence[bytes]) -> AsyncGenerator[Tensor, None]:
        """The blocks with these keys in order, a few at a time, as uint8 [blocks, block_bytes].

        It ends, or raises `Miss`, at the first block that it cannot deliver. A run is valid until
        the next one is asked for, and no copy of one is made on the event loop. It lies in the
        host's memory or in the device's.
        """


def count_pulled(
    counters: Counters, blocks: int, block_bytes: int, tails: bool, started_s: float
) -> None:
    if tails:
        counters.pulled_tail_blocks += blocks
    else:
        counters.pulled_blocks += blocks
    counters.pulled_block_bytes += blocks * block_bytes
    counters.block_pull_us += microseconds_since(started_s)
