"""What joins a worker's ranks. If any part of it breaks, the worker ends."""

import logging
import os
import pickle
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from epd.device.collectives import Collectives

log = logging.getLogger(__name__)

_LENGTH = struct.Struct("Q")


def end_worker(reason: str | None) -> NoReturn:
    """The other ranks end with this one, and the gateway takes its requests elsewhere."""
    if reason:
        log.error("Exiting, since %s", reason)
    os._exit(1)  # a normal exit would wait for a thread that waits for another rank


class Link:
    """One end of a socket pair between rank 0 and another, for one thread at a time.

    The pair has no address, so no other process can write what is unpickled here.
    """

    def __init__(
        self, end: socket.socket, peer: int, fail: Callable[[str | None], NoReturn] = end_worker
    ) -> None:
        self.peer = peer
        self.fail = fail
        self._socket = end

    @staticmethod
    def broadcast(links: "list[Link]", message: object) -> None:
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        framed = _LENGTH.pack(len(pickled)) + pickled
        for link in links:
            link.send_bytes(framed)

    def send(self, message: object) -> None:
        self.broadcast([self], message)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def has_message(self, timeout_s: float) -> bool:
        self._socket.settimeout(timeout_s)
        try:
            with self._failing(), suppress(TimeoutError):
                self._socket.recv(1, socket.MSG_PEEK)
                return True
            return False
        finally:
            self._socket.settimeout(None)

    def send_bytes(self, data: bytes | NDArray[np.uint8]) -> None:
        with self._failing():
            self._socket.sendall(data if isinstance(data, bytes) else data.data)

    def receive_into(self, target: NDArray[np.uint8]) -> None:
        rest = target.data.cast("B")
        with self._failing():
            while rest:
                if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise ConnectionResetError
                rest = rest[count:]

    def _read(self, size: int) -> memoryview:
        self.receive_into(data := np.empty(size, np.uint8))
        return data.data

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError:  # the end of rank 0 is the worker's, and needs no further word
            self.fail(f"rank {self.peer} is gone" if self.peer else None)


@dataclass(frozen=True)
class Ranks:
    """Rank 0 has a link of each kind to every other rank, and they have one to it.

    Blocks have links of their own, so that a transfer never waits for a step.
    """

    group: Collectives
    steps: list[Link]
    blocks: list[Link]
