"""Rank 0's view of pools whose heads lie on several ranks.

Blocks go in and out in the layout that one device has, so no peer or folder knows of ranks.
"""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epd.device.base import Device
from epd.engine.kv_store import KvStore, Store, Stores
from epd.engine.ranks.links import Link, Ranks
from epd.models.language import DecoderConfig
from epd.models.layers import Cut, Shape
from epd.models.shards import Shard

Pool = Literal["kv", "window", "states"]


class _Read(NamedTuple):
    """Is answered with the rank's part of the blocks."""

    pool: Pool
    blocks: list[int]


class _Write(NamedTuple):
    """Is followed by that part, and answered once it has landed."""

    pool: Pool
    blocks: list[int]


class _Copy(NamedTuple):
    pool: Pool
    copies: list[tuple[int, int]]


class _Layout:
    """A whole block as equal pieces, and the pieces that make up each rank's block, in order."""

    def __init__(self, arrays: Sequence[tuple[Shape, Cut]], value_bytes: int) -> None:
        self.shapes = [shape for shape, _ in arrays]
        splits = [cut.split.times(math.prod(shape[cut.dim + 1 :])) for shape, cut in arrays]
        runs = [run for split in splits for of_rank in split.by_rank for run in of_rank]
        piece = math.gcd(*(end for run in runs for end in (run.start, run.stop)))
        self._piece_bytes = piece * value_bytes
        parts: list[list[NDArray[np.int64]]] = [[] for _ in splits[0].by_rank]
        first = 0
        for shape, split in zip(self.shapes, splits, strict=True):
            end = first + math.prod(shape) // piece
            grid = np.arange(first, end).reshape(-1, split.total // piece)
            for part, of_rank in zip(parts, split.by_rank, strict=True):
                own = [grid[:, run.start // piece : run.stop // piece] for run in of_rank]
                part.append(np.hstack(own).ravel())
            first = end
        self._pieces = [np.concatenate(part) for part in parts]

    def adds_any(self, rank: int) -> bool:
        """A rank may hold only copies of the heads of the one before it."""
        return not np.array_equal(self._pieces[rank], self._pieces[rank - 1])

    def empty_part(self, rank: int, blocks: int) -> NDArray[np.uint8]:
        return np.empty((blocks, len(self._pieces[rank]) * self._piece_bytes), np.uint8)

    def part(self, rank: int, run: Tensor) -> NDArray[np.uint8]:
        return self._in_pieces(run.numpy()).take(self._pieces[rank], 1).reshape(len(run), -1)

    def place(self, rank: int, part: NDArray[np.uint8], run: Tensor) -> None:
        self._in_pieces(run.numpy())[:, self._pieces[rank]] = self._in_pieces(part)

    def _in_pieces(self, blocks: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return blocks.reshape(len(blocks), -1, self._piece_bytes)


class SpreadStore(Store):
    """It has the shape of whole blocks and none of their memory, so it cannot be lent by IPC."""

    def __init__(
        self,
        pool: Pool,
        own: Store,
        arrays: Sequence[tuple[Shape, Cut]],
        device: Device,
        links: list[Link],
        turn: threading.Lock,  # at the links, which all pools share
    ) -> None:
        dtype = own.layers[0].dtype
        self._layout = _Layout(arrays, dtype.itemsize)
        Store.__init__(self, self._layout.shapes, 0, dtype, device)
        self.blocks = own.blocks
        self._pool = pool
        self._own = own
        self._links = links
        self._holders = [link for link in links if self._layout.adds_any(link.peer)]
        self._turn = turn
        self._buffer = own.run_buffer(self.run_blocks)

    def read(self, blocks: Sequence[int], run: Tensor) -> None:
        self.settle()
        for some, rows in self._in_runs(blocks, run):
            parts = [self._layout.empty_part(link.peer, len(some)) for link in self._holders]
            with self._exchange(self._holders, _Read(self._pool, some)):
                self._own.read(some, self._buffer)
                self._layout.place(0, self._buffer[: len(some)].numpy(), rows)
                for link, part in zip(self._holders, parts, strict=True):
                    link.receive_into(part)
            for link, part in zip(self._holders, parts, strict=True):
                self._layout.place(link.peer, part, rows)

    def write(self, blocks: Sequence[int], run: Tensor) -> None:
        self.settle()
        for some, rows in self._in_runs(blocks, run.cpu()):
            own, *parts = (self._layout.part(rank, rows) for rank in range(len(self._links) + 1))
            with self._exchange(self._links, _Write(self._pool, some)):
                for link, part in zip(self._links, parts, strict=True):
                    link.send_bytes(part)
                self._own.write(some, torch.from_numpy(own))
                self._await_landing()

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        with self._exchange(self._links, _Copy(self._pool, list(copies))):
            self._own.copy(copies)
            self._await_landing()

    def touch(self, block: int) -> None:
        """Only here, since the event loop calls it and must wait for no other rank."""
        self._own.touch(block)

    @contextlib.contextmanager
    def _exchange(self, links: list[Link], request: _Read | _Write | _Copy) -> Iterator[None]:
        """One that broke off would leave answers for the next to mistake for its own."""
        with self._turn:
            try:
                Link.broadcast(links, request)
                yield
            except Exception as error:
                self._links[0].fail(f"blocks could not be moved between the ranks: {error!r}")

    def _await_landing(self) -> None:
        for link in self._links:
            link.receive()

    def _in_runs(self, blocks: Sequence[int], run: Tensor) -> Iterator[tuple[list[int], Tensor]]:
        """A step that must settle waits for no more than one of these."""
        for first in range(0, len(blocks), self.run_blocks):
            some = list(blocks[first : first + self.run_blocks])
            yield some, run[first : first + len(some)]


class SpreadKvStore(SpreadStore, KvStore):
    def __init__(self, pool: Pool, own: KvStore, *rest: Any) -> None:
        super().__init__(pool, own, *rest)
        self.block_size, self.scratch_block = own.block_size, own.scratch_block


def spread(own: Stores, config: DecoderConfig, ranks: Ranks, device: Device) -> Stores:
    """`own` are rank 0's parts, and `config` is the whole model's."""
    arrays = _arrays(config, ranks.group.shard, own.kv.block_size)
    shared = device, ranks.blocks, threading.Lock()
    return Stores(
        SpreadKvStore("kv", own.kv, arrays["kv"], *shared),
        own.window and SpreadKvStore("window", own.window, arrays["window"], *shared),
        own.states and SpreadStore("states", own.states, arrays["states"], *shared),
    )


def _arrays(
    config: DecoderConfig, shard: Shard, block_size: int
) -> dict[Pool, list[tuple[Shape, Cut]]]:
    """What a block of each pool holds, in order."""
    arrays: dict[Pool, list[tuple[Shape, Cut]]] = {"kv": [], "window": [], "states": []}
    for mixer in (layer.mixer for layer in config.layers):
        cuts = iter(mixer.cuts(shard))
        for cache in mixer.caches:
            pool: Pool = "window" if cache.window else "kv"
            arrays[pool].append((cache.block_shape(block_size), next(cuts)))
        arrays["states"] += zip(mixer.states, cuts, strict=True)
    return arrays


class BlockServer:
    """Another rank's end, on a thread beside its steps."""

    def __init__(self, stores: Stores, link: Link) -> None:
        self._link = link
        self._stores: dict[Pool, Store] = {"kv": stores.kv}
        if stores.tail:
            self._stores["window" if stores.window else "states"] = stores.tail
        # Now, since pinning memory later could wait for a step that waits for rank 0.
        self._buffers = {pool: s.run_buffer(s.run_blocks) for pool, s in self._stores.items()}

    def run(self) -> NoReturn:
        while True:
            request = self._link.receive()
            try:
                self._answer(request)
            except Exception as error:
                self._link.fail(f"blocks could not be moved between the ranks: {error!r}")

    def _answer(self, request: _Read | _Write | _Copy) -> None:
        store, buffer = self._stores[request.pool], self._buffers[request.pool]
        match request:
            case _Read(_, blocks):
                store.read(blocks, buffer)
                self._link.send_bytes(buffer[: len(blocks)].numpy())
            case _Write(_, blocks):
                self._link.receive_into(buffer[: len(blocks)].numpy())
                store.write(blocks, buffer[: len(blocks)])
                self._link.send(None)
            case _Copy(_, copies):
                store.copy(copies)
                self._link.send(None)
