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
        self.first_unused = 0  # no block from here on has ever been allocated
        self.allocations = [0] * size  # of each block. Its rows last until the next
        self.listeners: list[Callable[[bytes, int], None]] = []  # of each new key and its length
        self._on_forget = on_forget
        # A block is in exactly one of these three.
        self._references: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # in the order of eviction
        self._blank = list(reversed(range(size)))

        self._keys: dict[int, list[bytes]] = {}
        self._blocks: dict[bytes, list[int]] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._references)

    def find(self, key: bytes) -> int | None:
        """A block with this key. Unless it is pinned, the next `allocate` may take it."""
        blocks = self._blocks.get(key)
        return blocks[0] if blocks else None

    def is_pinned(self, block: int) -> bool:
        return block in self._references

    def pin(self, block: int) -> None:
        """`block` is pinned already, or one that `find` gave."""
        self._cached.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1

    def allocate(self) -> int:
        block = self._blank.pop() if self._blank else next(iter(self._cached))
        self.first_unused = max(self.first_unused, block + 1)
        self.allocations[block] += 1
        self._forget(block)
        self.pin(block)
        return block

    def publish(self, block: int, key: bytes, length: int) -> None:
        """The rows that `key` covers, as the end of `length` tokens, are final from now on."""
        keys = self._keys.setdefault(block, [])
        if key not in keys:
            keys.append(key)
            self._blocks.setdefault(key, []).append(block)
            for listener in self.listeners:
                listener(key, length)

    def release(self, blocks: Iterable[int], *, keep: bool = True) -> None:
        """Unpin `blocks`, which are evicted in the order given. Without `keep`, forget them."""
        for block in blocks:
            self._references[block] -= 1
            if self._references[block] > 0:
                continue
            del self._references[block]
            if keep and any(len(self._blocks[key]) == 1 for key in self._keys.get(block, ())):
                self._cached[block] = None
            else:
                self._forget(block)
                self._blank.append(block)

    def forget_all(self) -> None:
        for block in list(self._keys):
            self._forget(block)
        self._blank += self._cached
        self._cached.clear()

    def _forget(self, block: int) -> None:
        for key in self._keys.pop(block, ()):
            self._blocks[key].remove(block)
            if not self._blocks[key]:
                del self._blocks[key]
                self._on_forget(key)
