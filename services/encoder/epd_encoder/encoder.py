"""Computes each unit once, however many calls wait for it, in batches of a fixed size."""

import asyncio
import contextlib
import weakref
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from torch import Tensor

from epd.budget import Budget
from epd.engine.device_thread import DeviceThread
from epd.errors import InvalidRequest, Overloaded
from epd.plan import Ticket
from epd.telemetry.timing import timed
from epd.v1 import worker_pb2
from epd_encoder.cache import EmbeddingCache, Entry
from epd_encoder.folder import EmbeddingFolder


@dataclass(frozen=True)
class Job:
    ticket: Ticket
    key: bytes
    patches: int
    embedding_bytes: int
    request_units: int

    @property
    def ranks(self) -> tuple[object, object]:
        """Turns alternate between the oldest request and the smallest, so neither waits long."""
        return self.ticket.rank, (self.ticket.priority, self.request_units, self.ticket.rank)


@dataclass(frozen=True)
class _Flight:
    job: Job
    entry: Entry
    pixels: Tensor


class Encoder:
    def __init__(
        self,
        thread: DeviceThread[Tensor, Tensor],
        cache: EmbeddingCache,
        folder: EmbeddingFolder | None,
        step_patches: int,
        max_queued_units: int,
        counters: Counter[str],
    ) -> None:
        self.thread = thread
        self.cache = cache
        self._folder = folder
        self._step_patches = step_patches
        self._max_queued_units = max_queued_units
        self._counters = counters
        # Pixels are asked for only when they belong to this step or the next, so that a burst of
        # requests waits in its callers' memory and not in ours.
        self._pixel_space = Budget(2 * step_patches, queues=2)
        self._flights: deque[_Flight] = deque()
        self._boarded = asyncio.Event()
        self._key_locks = weakref.WeakValueDictionary[bytes, asyncio.Lock]()
        self._calls = 0

    @contextlib.asynccontextmanager
    async def pinned(
        self, job: Job, receive_pixels: Callable[[], Awaitable[Tensor]]
    ) -> AsyncIterator[bool]:
        """Hold the job's embedding in the cache. Yields whether this call had it computed."""
        if job.embedding_bytes > self.cache.capacity_bytes:
            raise InvalidRequest(
                f"one image's embedding needs {job.embedding_bytes} bytes, more than the "
                f"{self.cache.capacity_bytes} of --embedding-cache-bytes"
            )
        if self._calls >= self._max_queued_units and not job.ticket.resumed:
            raise Overloaded(f"{self._calls} units are waiting (--max-queued-units)")
        self._calls += 1
        entry = None
        try:
            # One call at a time may start a key's flight. If it leaves first, the next one does.
            async with self._key_locks.setdefault(job.key, asyncio.Lock()):
                entry = self.cache.pin(job.key)
                self._counters["memory_units"] += entry is not None
                entry = entry or await self._load(job)
                encoded = entry is None
                entry = entry or await self._board(job, receive_pixels)
            await entry.wait()
            yield encoded
        finally:
            self._calls -= 1
            if entry is not None:
                self.cache.unpin(entry)

    def report(self, load: worker_pb2.Load) -> None:
        load.queued_units = self._calls
        load.pinned_embedding_bytes += self.cache.pinned_bytes

    async def reset(self) -> None:
        self.cache.clear()
        if self._folder:
            await self._folder.clear()

    async def run(self) -> None:
        while True:
            await self._boarded.wait()
            if not (batch := self._next_batch()):
                self._boarded.clear()
                continue
            with timed(self._counters, "encoder_step_us"):
                results = await self.thread.run([flight.pixels for flight in batch])
            patches = sum(flight.job.patches for flight in batch)
            counters = self._counters
            counters["encoder_steps"] += 1
            counters["largest_step_patches"] = max(counters["largest_step_patches"], patches)
            for flight, result in zip(batch, results, strict=True):
                if isinstance(result, Tensor):
                    counters["encoded_units"] += 1
                    if self._folder:
                        self._folder.store(flight.job.key, result)
                self.cache.settle(flight.entry, result)
                self._land(flight)

    async def _load(self, job: Job) -> Entry | None:
        if not self._folder or (embedding := await self._folder.load(job.key)) is None:
            return None
        entry = await self.cache.create(job.key, job.embedding_bytes)
        self.cache.settle(entry, embedding)
        self._counters["loaded_units"] += 1
        return entry

    async def _board(self, job: Job, receive_pixels: Callable[[], Awaitable[Tensor]]) -> Entry:
        with timed(self._counters, "unit_queue_us"):
            await self._pixel_space.acquire(self._space(job), *job.ranks)
        self._counters["admitted_units"] += 1
        try:
            pixels = await receive_pixels()
            entry = await self.cache.create(job.key, job.embedding_bytes)
        except BaseException:
            self._pixel_space.release(self._space(job))
            raise
        self.cache.pin(job.key)  # the flight's own pin, beside the caller's
        self._flights.append(_Flight(job, entry, pixels))
        self._boarded.set()
        return entry

    def _next_batch(self) -> list[_Flight]:
        batch: list[_Flight] = []
        room = self._step_patches
        while self._flights and self._space(self._flights[0].job) <= room:
            flight = self._flights.popleft()
            if flight.entry.pins == 1:  # its last waiter has left
                self._land(flight)
            else:
                batch.append(flight)
                room -= self._space(flight.job)
        return batch

    def _land(self, flight: _Flight) -> None:
        self.cache.unpin(flight.entry)
        self._pixel_space.release(self._space(flight.job))

    def _space(self, job: Job) -> int:
        """How much of a step the job takes."""
        return self._step_patches if job.ticket.alone else min(job.patches, self._step_patches)
