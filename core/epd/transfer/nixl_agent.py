"""A worker's NIXL agent: the host memory that peers may read, and reads of theirs.

NIXL cannot cancel a read, and does not tell a worker that it is being read. So transfers touch
only the buffers here, never a cache, and a buffer is used again only once its read is known to
be over.
"""

import asyncio
import ctypes
import importlib
import logging
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from epd.errors import StartupError
from epd.telemetry.counters import Counters
from epd.transfer.buffers import copy_into
from epd.v1.transfer_pb2 import BorrowResponse

log = logging.getLogger(__name__)

BUFFER_BYTES = 4 << 20
BUFFERS = 32
"""In each direction."""
READS_PER_PEER = BUFFERS // 2
"""A frozen peer keeps the buffers of its reads, and must leave some for the others."""
READ_TIMEOUT_S = 5.0
RETRY_AFTER_S = 30.0
_FORGET_AFTER_S = 600.0
_SPIN_S = 0.0003
_PROGRESS_WAKE_US = 10_000

_UCX_DEFAULTS = {
    "UCX_TCP_CONN_NB": "y",  # or a peer behind a firewall would block the event loop
    "UCX_DEBUG_SIGNO": "0",  # or UCX would take SIGHUP for itself
}


class Declined(Exception):
    """No read was started."""


class ReadFailed(Exception):
    """A read failed or is overdue, and may still be running."""


class _Library:
    """NIXL's bindings. Its Python wrapper has the progress thread spin on a core for good.

    One thread makes every call: the agent has no lock, and over shared memory or TCP the call that
    starts or polls a read is the one that copies.
    """

    def __init__(self, name: str) -> None:
        self._api: Any = importlib.import_module("nixl._bindings")
        self._thread = ThreadPoolExecutor(1, "nixl")
        config = self._api.nixlAgentConfig()
        config.useProgThread, config.useListenThread = True, False
        config.pthrDelay = _PROGRESS_WAKE_US
        self._agent = self._api.nixlAgent(name, config)
        self._backends = [self._agent.createBackend("UCX", {})]

    def register(self, address: int) -> bytes:
        """Returns what a peer must `load` to read that buffer. It waits, but is seldom called."""

        def register() -> bytes:
            region = self._region(address)
            self._agent.registerMem(region, self._backends)
            return bytes(self._agent.getLocalPartialMD(region, True, self._backends))

        return self._thread.submit(register).result()

    def deregister(self, address: int) -> None:
        self._thread.submit(self._agent.deregisterMem, self._region(address), self._backends)

    async def load(self, metadata: bytes) -> None:
        await self._call(self._agent.loadRemoteMD, metadata)

    def forget(self, peer: str) -> None:
        def forget() -> None:
            try:
                self._agent.invalidateRemoteMD(peer)
            except self._api.nixlNotFoundError:
                log.debug("NIXL has already forgotten %s", peer)

        self._thread.submit(forget)

    async def read(self, peer: str, source: int, target: int, size: int) -> None:
        """Ends when NIXL says that the read has, however long that takes."""
        api, agent, started = self._api, self._agent, time.monotonic()
        regions = (api.nixlXferDList(api.DRAM_SEG, [(at, size, 0)]) for at in (target, source))
        handle = await self._call(
            agent.createXferReq, api.NIXL_READ, *regions, peer, "", self._backends
        )
        try:
            status = await self._call(agent.postXferReq, handle, "")
            while status == api.NIXL_IN_PROG:
                age_s = time.monotonic() - started
                await asyncio.sleep(0 if age_s < _SPIN_S else min(max(age_s / 10, 0.001), 0.1))
                status = await self._call(agent.getXferStatus, handle)
        finally:
            self._thread.submit(agent.releaseXferReq, handle)
        if status != api.NIXL_SUCCESS:
            raise ReadFailed(status.name)

    async def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _region(self, address: int) -> Any:
        return self._api.nixlRegDList(self._api.DRAM_SEG, [(address, BUFFER_BYTES, 0, "")])


class Buffer:
    def __init__(self, library: _Library) -> None:
        self.memory = mmap.mmap(-1, BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.metadata = library.register(self.address)


class Buffers:
    """At most BUFFERS, which are made as they are needed."""

    def __init__(self, library: _Library, counters: Counters) -> None:
        self.taken = 0
        self._library = library
        self._counters = counters
        self.memories: dict[int, mmap.mmap] = {}  # by address, with those of retired buffers
        self._free = [self._make()]
        self._limit = BUFFERS

    def take(self) -> Buffer | None:
        if self.taken >= self._limit:
            return None
        try:
            buffer = self._free.pop() if self._free else self._make()
        except Exception as error:  # NIXL's errors share no base
            self._limit = max(self.taken, 1)
            log.warning("NIXL stays at %d buffer(s): %s. Check `ulimit -l`", self._limit, error)
            return None
        self.taken += 1
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        self.taken -= 1
        self._free.append(buffer)

    def retire(self, buffer: Buffer) -> None:
        """For a buffer that a read may still touch.

        Its pages are freed, but its addresses stay mapped and are never used again: UCX over TCP
        or shared memory goes by address, registered or not.
        """
        self.taken -= 1
        self._counters.nixl_retired_buffers += 1
        self._library.deregister(buffer.address)
        buffer.memory.madvise(mmap.MADV_DONTNEED)

    def _make(self) -> Buffer:
        buffer = Buffer(self._library)
        self.memories[buffer.address] = buffer.memory
        return buffer


@dataclass
class _Peer:
    loaded: set[int] = field(default_factory=set)
    """The addresses of its buffers that NIXL has been told of."""
    reads: set[asyncio.Task[memoryview | None]] = field(default_factory=set)
    used_at: float = 0.0
    failed_at: float | None = None


class Agent:
    """Only the event loop calls it."""

    def __init__(self, name: str, counters: Counters, *, loopback_only: bool) -> None:
        # Left alone, UCX listens on every interface.
        devices = {"UCX_NET_DEVICES": "lo"} if loopback_only else {}
        for variable, value in (_UCX_DEFAULTS | devices).items():
            os.environ.setdefault(variable, value)
        try:
            importlib.import_module("nixl")
        except ImportError as error:
            raise StartupError(f"--transport nixl needs epd's `nixl` extra: {error}") from error
        try:
            self._library = _Library(name)
            self.outbound = Buffers(self._library, counters)
            self.inbound = Buffers(self._library, counters)
        except Exception as error:
            raise StartupError(
                f"--transport nixl: UCX did not start ({error}). "
                f"Check {_ucx_settings()} and `ulimit -l`"
            ) from error
        self.name = name
        self.counters = counters
        self._peers: dict[str, _Peer] = {}

    def __str__(self) -> str:
        return f"NIXL, through host memory ({_ucx_settings()})"

    async def read(self, offer: BorrowResponse.Loan) -> memoryview:
        """A caller that is cancelled or gives up leaves the read to run on, with its buffer."""
        if offer.agent == self.name:
            return await self._read_own(offer)
        peer = self._peer(offer.agent)
        if peer.failed_at is not None or len(peer.reads) >= READS_PER_PEER:
            raise Declined
        if offer.size > BUFFER_BYTES or (buffer := self.inbound.take()) is None:
            raise Declined
        read = asyncio.create_task(self._read(peer, offer, buffer))
        peer.reads.add(read)
        read.add_done_callback(peer.reads.discard)
        await asyncio.wait([read], timeout=READ_TIMEOUT_S)
        if not read.done():
            _fail(peer, offer.agent, f"no answer in {READ_TIMEOUT_S:g} s")
        elif (data := read.result()) is not None:
            return data
        raise ReadFailed

    async def _read_own(self, offer: BorrowResponse.Loan) -> memoryview:
        """For a worker with several roles. NIXL would crash if the buffer were retired mid-read."""
        if (memory := self.outbound.memories.get(offer.address)) is None:
            raise Declined
        return await _copy_of(memory, offer.size)

    async def _read(
        self, peer: _Peer, offer: BorrowResponse.Loan, buffer: Buffer
    ) -> memoryview | None:
        try:
            if offer.address not in peer.loaded:
                await self._library.load(offer.metadata)
                peer.loaded.add(offer.address)
            await self._library.read(offer.agent, offer.address, buffer.address, offer.size)
        except Exception as error:
            self.inbound.retire(buffer)
            _fail(peer, offer.agent, str(error))
            return None
        data = await _copy_of(buffer.memory, offer.size)
        self.inbound.give_back(buffer)
        return data

    def _peer(self, name: str) -> _Peer:
        """A peer that failed gets a new connection, once it has rested and its reads are over."""
        now, peer = time.monotonic(), self._peers.get(name)
        if peer and peer.failed_at is not None and now - peer.failed_at > RETRY_AFTER_S:
            self._forget(name)
        if name not in self._peers:
            for other in [n for n, p in self._peers.items() if now - p.used_at > _FORGET_AFTER_S]:
                self._forget(other)
            log.info("Reading from %s with NIXL", name)
        peer = self._peers.setdefault(name, _Peer())
        peer.used_at = now
        return peer

    def _forget(self, name: str) -> None:
        if not self._peers[name].reads and self._peers.pop(name).loaded:
            self._library.forget(name)


async def _copy_of(memory: mmap.mmap, size: int) -> memoryview:
    source = memoryview(memory)[:size]
    await copy_into(data := np.empty(len(source), np.uint8).data, source)
    return data


def _fail(peer: _Peer, name: str, reason: str) -> None:
    if peer.failed_at is None:
        peer.failed_at = time.monotonic()
        log.warning("A NIXL read from %s failed (%s). Using gRPC with it for now", name, reason)


def _ucx_settings() -> str:
    return ", ".join(f"{v}={os.environ.get(v, 'all')}" for v in ("UCX_TLS", "UCX_NET_DEVICES"))
