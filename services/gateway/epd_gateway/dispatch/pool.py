"""Workers that can do one job, of which a choice looks at only a few, however many there are."""

import random
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

NEAR = 8
"""How many workers are near a key. In a pool of no more, all are."""

_SAMPLED = 8
_POINTS = 32
"""Of each worker on the ring. With these, its share of the keys is within a fifth of the mean."""


class Pool:
    """It holds addresses, so it outlasts the heartbeats that change its workers' loads."""

    def __init__(self, addresses: Iterable[str]) -> None:
        self._addresses = sorted(addresses)
        self._set = frozenset(self._addresses)

    def __len__(self) -> int:
        return len(self._addresses)

    def __contains__(self, address: object) -> bool:
        return address in self._set

    def near(self, key: bytes) -> list[str]:
        """The next workers on a hash ring, which are the same for every gateway.

        A worker that comes or goes changes one of them, and only for the keys that it is near.
        """
        if len(self) <= NEAR:
            return self._addresses
        points, owners = self._ring
        place = int(points.searchsorted(_points(key, 1)[0]))
        found: dict[str, None] = {}
        while len(found) < NEAR:
            found[self._addresses[owners[place % len(owners)]]] = None
            place += 1
        return list(found)

    def sample(self, key: bytes) -> tuple[list[str], list[str]]:
        """Those near `key` and a few others at random, by which a popular key's load spreads.

        A small pool is all near.
        """
        if len(self) <= NEAR + _SAMPLED:
            return self._addresses, []
        return self.near(key), random.sample(self._addresses, _SAMPLED)

    @cached_property
    def _ring(self) -> tuple[NDArray[np.uint64], list[int]]:
        points = np.concatenate([_points(each.encode(), _POINTS) for each in self._addresses])
        order = points.argsort()
        return points[order], (order // _POINTS).tolist()


def _points(name: bytes, count: int) -> NDArray[np.uint64]:
    return np.frombuffer(blake3(name).digest(8 * count), "<u8")
