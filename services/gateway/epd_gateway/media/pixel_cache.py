"""Holds the pixels of units until an encoder asks for them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from cachetools import LRUCache

from epd.errors import RequestError
from epd.models.layout import Pixels
from epd_gateway.budget import Account, MemoryBudget

_FIRST_CALL_S = 10.0
"""An encoder is called within this time of a cut, unless its request is queued."""


class PixelCache:
    """Has a size of its own. What must outlast that is held in the gateway's budget, if it fits."""

    def __init__(self, capacity_bytes: int) -> None:
        self._recent = LRUCache[bytes, Sequence[Pixels]](capacity_bytes, _bytes)
        self._kept: dict[bytes, Sequence[Pixels]] = {}
        self._keepers = Counter[bytes]()
        self._accounts: dict[bytes, Account] = {}

    def get(self, key: bytes) -> Sequence[Pixels] | None:
        return self._recent.get(key) or self._kept.get(key)

    def put(self, key: bytes, units: Sequence[Pixels], budget: MemoryBudget) -> None:
        if _bytes(units) <= self._recent.maxsize:
            self._recent[key] = units
        elif self._recent.maxsize:
            self._keepers[key] += 1
            asyncio.get_running_loop().call_later(_FIRST_CALL_S, self._leave, key)
        if key in self._keepers and key not in self._kept:
            with contextlib.suppress(RequestError):
                account = Account(budget)
                account.take(_bytes(units), "the media's pixels")
                self._kept[key], self._accounts[key] = units, account

    @contextlib.contextmanager
    def keeping(self, key: bytes) -> Iterator[None]:
        """What is put under `key` meanwhile stays until the last keeper leaves."""
        self._keepers[key] += 1
        try:
            yield
        finally:
            self._leave(key)

    def clear(self) -> None:
        self._recent.clear()

    def _leave(self, key: bytes) -> None:
        self._keepers[key] -= 1
        if not self._keepers[key]:
            del self._keepers[key]
            if units := self._kept.pop(key, None):
                self._accounts.pop(key).give_back(_bytes(units))


def _bytes(units: Sequence[Pixels]) -> int:
    return sum(unit.nbytes for unit in units)
