"""The KV pool's bookkeeping: which blocks are in use, and which keys they answer to."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    """Counts references to blocks. A block without any stays cached until it is allocated.

    A block has a key for each published number of its rows. Two sequences may compute the same
    block at once, so a key may have several blocks: it is found for as long as either is pinned.
    """

    def __init__(self, size: int, on_forget: Callable[[bytes], None] = lambda key: None) -> None:
        self.size = size
        self._on_forget = on_forget
        self._references = [0] * size
        self._keys: list[list[bytes]] = [[] for _ in range(size)]
        self._blocks: dict[bytes, list[int]] = {}
        # Also the order of eviction.
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, key: bytes) -> int | None:
        """A block with this key. Unless it is pinned, the next `allocate` may take it."""
        blocks = self._blocks.get(key)
        return blocks[0] if blocks else None

    def is_pinned(self, block: int) -> bool:
        return self._references[block] > 0

    def pin(self, block: int) -> None:
        self._free.pop(block, None)
        self._references[block] += 1

    def allocate(self) -> int:
        block = next(iter(self._free))
        self._forget(block)
        self.pin(block)
        return block

    def publish(self, block: int, key: bytes) -> None:
        """The rows that `key` covers are final from now on."""
        if key not in self._keys[block]:
            self._keys[block].append(key)
            self._blocks.setdefault(key, []).append(block)

    def release(self, blocks: Iterable[int], *, keep: bool = True) -> None:
        """Unpin `blocks`, which are evicted in the order given. Without `keep`, forget them."""
        for block in blocks:
            self._references[block] -= 1
            if self._references[block] > 0:
                continue
            self._free[block] = None
            if not keep or all(len(self._blocks[key]) > 1 for key in self._keys[block]):
                self._forget(block)
                self._free.move_to_end(block, last=False)

    def forget_all(self) -> None:
        for block in range(self.size):
            self._forget(block)

    def _forget(self, block: int) -> None:
        for key in self._keys[block]:
            self._blocks[key].remove(block)
            if not self._blocks[key]:
                del self._blocks[key]
                self._on_forget(key)
        self._keys[block].clear()
