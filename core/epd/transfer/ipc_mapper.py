"""Maps the pools of the peers on this machine, for as long as each of them lives."""

import asyncio
import contextlib
import contextvars
import logging
import threading
from collections.abc import AsyncIterator, Sequence

import grpc
import torch
from torch import Tensor

from epd import host
from epd.device.base import Device
from epd.device.cuda_ipc import CudaIpc, IpcError
from epd.engine.kv_store import SIGNATURE_BYTES
from epd.fleet.channels import Channels
from epd.tasks import in_thread
from epd.telemetry.counters import Counters
from epd.transfer.source import SourceFailed
from epd.v1.transfer_pb2 import ShareRequest, ShareResponse
from epd.v1.transfer_pb2_grpc import TransferServiceStub

log = logging.getLogger(__name__)

BUFFER_BYTES = 32 << 20
BUFFERS = 3
"""One peer gets all but one, so that a frozen peer holds up only its own pulls."""
_ASK_AGAIN_S = 600.0


class Mapping:
    """One peer's pools. Its methods block."""

    def __init__(self, ipc: CudaIpc, share: ShareResponse) -> None:
        self.pools = {False: share.blocks} | ({True: share.tails} if share.tails.handle else {})
        """By whether they hold tails."""
        self.turns = asyncio.Semaphore(BUFFERS - 1)
        self._ipc = ipc
        self._bases: dict[bool, int] = {}
        self._lock = threading.Lock()  # to unmap during a copy would break the whole context

    def open(self, scratch: Tensor) -> None:
        """Some machines map another card without an error, and then copy wrong bytes from it."""
        for tails, pool in self.pools.items():
            self._bases[tails] = self._ipc.map(pool.handle)
            move = self._address(tails, pool.blocks), scratch.data_ptr()
            self._ipc.copy([move], SIGNATURE_BYTES)
            if self._ipc.read(scratch.data_ptr(), SIGNATURE_BYTES) != pool.signature:
                raise IpcError("a trial copy from its pool gave wrong bytes")

    def read(self, tails: bool, blocks: Sequence[int], run: Tensor) -> None:
        pool, start = self.pools[tails], run.data_ptr()
        if len(blocks) > len(run) or max(blocks) >= pool.blocks:
            raise IpcError("it named blocks that its pool does not have")
        with self._lock:
            if not self._bases:
                raise IpcError("it is gone")
            moves = [
                (self._address(tails, block), start + row * pool.block_bytes)
                for row, block in enumerate(blocks)
            ]
            self._ipc.copy(moves, pool.block_bytes)

    def close(self) -> None:
        with self._lock:
            while self._bases:
                try:
                    self._ipc.unmap(self._bases.popitem()[1])
                except IpcError as error:
                    log.warning("A peer's pool stays mapped, and keeps its memory: %s", error)

    def _address(self, tails: bool, block: int) -> int:
        pool = self.pools[tails]
        return self._bases[tails] + pool.offset + block * pool.block_bytes


class Mapper:
    """Only the event loop calls it. Make it before the pool is sized: it takes device memory."""

    def __init__(
        self,
        ipc: CudaIpc,
        device: Device,
        largest_block_bytes: int,
        channels: Channels,
        counters: Counters,
    ) -> None:
        self.channels = channels
        self.counters = counters
        self.buffer_bytes = -(-max(BUFFER_BYTES, largest_block_bytes) // 512) * 512
        self._ipc = ipc
        self._buffers: asyncio.Queue[Tensor] = asyncio.Queue()
        memory = torch.empty(BUFFERS, self.buffer_bytes, dtype=torch.uint8, device=device.torch)
        for buffer in memory:
            self._buffers.put_nowait(buffer)
        self._answers: dict[str, asyncio.Future[Mapping | SourceFailed | None]] = {}
        self._following: set[asyncio.Task[None]] = set()

    async def mapping(self, address: str) -> Mapping | None:
        """None for a peer that cannot be mapped. Raises `SourceFailed` if it does not answer."""
        answer = await asyncio.shield(self._answer(address))
        if isinstance(answer, SourceFailed):
            raise SourceFailed(*answer.args)
        return answer

    def has_mapped(self, address: str) -> bool:
        """Does not wait, but sets about mapping a peer that is new."""
        answer = self._answer(address)
        return answer.done() and isinstance(answer.result(), Mapping)

    @contextlib.asynccontextmanager
    async def buffer(self) -> AsyncIterator[Tensor]:
        """On the device, uint8 [buffer_bytes]."""
        buffer = await self._buffers.get()
        try:
            yield buffer
        finally:
            self._buffers.put_nowait(buffer)

    def _answer(self, address: str) -> "asyncio.Future[Mapping | SourceFailed | None]":
        if address not in self._answers:
            self._answers[address] = asyncio.get_running_loop().create_future()
            # A context of its own, since it is no part of the request that came first.
            task = asyncio.create_task(self._follow(address), context=contextvars.Context())
            self._following.add(task)
            task.add_done_callback(self._following.discard)
        return self._answers[address]

    async def _follow(self, address: str) -> None:
        """The answer stands until the call ends. A successor at that address is asked anew."""
        answer, mapping, why = self._answers[address], None, "the call ended"
        stub = TransferServiceStub(self.channels.to(address))
        call = stub.Share(ShareRequest(), metadata=self.channels.metadata)
        try:
            if isinstance(share := await call.read(), ShareResponse):
                mapping = Mapping(self._ipc, share)
                answer.set_result(mapping if await self._open(address, share, mapping) else None)
                await call.read()
        except grpc.aio.AioRpcError as error:
            why = f"{error.code().name}: {error.details()}"
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                _log_fallback(address, "it runs an older release")
                answer.set_result(None)
                await asyncio.sleep(_ASK_AGAIN_S)
        finally:
            call.cancel()
            del self._answers[address]
            if not answer.done():
                answer.set_result(SourceFailed(f"a pull from {address} failed: {why}"))
            if mapping:
                await in_thread(mapping.close)
        if isinstance(answer.result(), Mapping):
            log.info("Unmapped the KV pool of %s", address)

    async def _open(self, address: str, share: ShareResponse, mapping: Mapping) -> bool:
        if share.refusal or share.machine != host.boot_id():
            _log_fallback(address, share.refusal or "it is on another machine")
            return False
        try:
            async with self.buffer() as scratch:
                await in_thread(mapping.open, scratch)
        except IpcError as error:
            await in_thread(mapping.close)
            _log_fallback(address, "; ".join([str(error), *self._obstacles(share)]))
            return False
        log.info("Reading KV from %s by CUDA IPC", address)
        return True

    def _obstacles(self, share: ShareResponse) -> list[str]:
        """Some drivers get past each of these, so they only explain a failure."""
        obstacles = []
        if share.pid_namespace != host.pid_namespace():
            obstacles.append("it is in another PID namespace")
        if share.card not in self._ipc.visible_cards:
            obstacles.append("its card is not visible here")
        elif share.card != self._ipc.card:
            obstacles.append("its card is another, to which this one may have no peer access")
        return obstacles


def _log_fallback(address: str, reason: str) -> None:
    log.warning("No CUDA IPC with %s (%s). Its KV comes through the host", address, reason)
