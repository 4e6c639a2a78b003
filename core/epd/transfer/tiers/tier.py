"""What host memory and a folder have in common."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from epd.transfer.source import BlockSource


class Tier(BlockSource, Protocol):
    """Holds blocks of one layout, and evicts the least recently used. It may raise `SourceFailed`.

    After that, or a cancellation, it may still be reading what was passed to `put`.
    """

    async def holds(self, keys: Sequence[bytes]) -> list[bool]:
        """A hint: a block may be gone by the time that it is read."""

    async def renew(self, keys: Sequence[bytes]) -> list[bytes]:
        """Count these as used now, and return those that it lacks."""

    async def put(self, blocks: Mapping[bytes, Tensor]) -> int:
        """Each is uint8 [block_bytes] in the host's memory. Returns how many it had room for."""

    async def clear(self) -> None: ...
