"""Computes each unit once, however many calls wait for it, in batches of a fixed size."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace

from torch import Tensor

from epd.budget import Budget
from epd.demand import Work
from epd.device.executor import Executor
from epd.errors import InvalidRequest, Overloaded
from epd.memory import EmbeddingBudget
from epd.pace import PaceMeter, work_of
from epd.plan import Ticket
from epd.roles import Roles
from epd.single_flight import SingleFlight
from epd.telemetry.counters import Counters, microseconds_since
from epd.tracking import Tracker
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
class EncoderStep:
    units: tuple[Tensor, ...]  # the pixels of each

    def halves(self) -> list["EncoderStep"]:
        middle = len(self.units) // 2
        parts = (self.units[:middle], self.units[middle:]) if middle else ()
        return [EncoderStep(part) for part in parts]


@dataclass(frozen=True)
class _Queued:
    """A unit whose pixels have come. It has a pin of its own on its entry."""

    job: Job
    entry: Entry
    pixels: Tensor


ReceivePixels = Callable[[], Awaitable[Tensor]]


class Encoder:
    def __init__(
        self,
        executor: Executor[EncoderStep, Tensor],
        cache: EmbeddingCache,
        budget: EmbeddingBudget,
        folder: EmbeddingFolder | None,
        step_patches: int,
        largest_patches: float,
        max_queued_units: int,
        counters: Counters,
    ) -> None:
        """A unit past `step_patches` runs alone. Memory is kept for one of `largest_patches`."""
        self.executor = executor
        self.cache = cache
        self.pace = PaceMeter("vision")
        self.tracker = Tracker()
        self._budget = budget
        self._folder = folder
        self._step_patches = step_patches
        self._largest_patches = largest_patches
        self._max_queued_units = max_queued_units
        self._counters = counters
        # Pixels are asked for only when they belong to this step or the next, so that a burst of
        # requests waits in its callers' memory and not in ours.
        self._pixel_space = Budget(2 * step_patches, queues=2)
        self._queue: deque[_Queued] = deque()
        self._wake = asyncio.Event()
        self._starts = SingleFlight[bytes, bool]()
        self._calls = 0
        self._pending_patches = 0  # of the units that are still to be computed
        self._seconds_per_patch = 0.0
        self._computing = False

    @contextlib.asynccontextmanager
    async def pinned(self, job: Job, receive_pixels: ReceivePixels) -> AsyncIterator[bool]:
        """Hold the job's embedding in the cache. Yields whether this call had it computed."""
        if job.patches > self._largest_patches:
            raise InvalidRequest(
                f"a picture or frame has {job.patches} patches, and the encoder keeps memory for "
                f"{self._largest_patches}: lower max_pixels, or raise --max-batched-patches"
            )
        job = replace(job, embedding_bytes=self._budget.charge(job.embedding_bytes, "one image"))
        if self._calls >= self._max_queued_units and not job.ticket.resumed:
            raise Overloaded(f"{self._calls} units are waiting (--max-queued-units)")
        entry: Entry | None = None

        async def start() -> bool:
            nonlocal entry
            if entry := await self._load(job):
                return False
            entry = await self._enqueue(job, receive_pixels)
            return True

        self._calls += 1
        try:
            # A start needs its own caller's pixels. If that one leaves, the next starts again.
            await self._starts.wait(job.key)
            entry = self.cache.pin(job.key)
            self._counters.memory_units += entry is not None
            encoded = entry is None and await self._starts.run(job.key, start)
            assert entry is not None
            await entry.wait()
            yield encoded
        finally:
            self._calls -= 1
            if entry is not None:
                self.cache.unpin(entry)

    def report(self, load: worker_pb2.Load) -> None:
        load.queued_units = self._calls
        load.pinned_embedding_bytes += self.cache.pinned_bytes

    def demand(self) -> dict[Roles, Work]:
        """While it only waits for pixels, more encoders would not help."""
        backlog_s = self._pending_patches * self._seconds_per_patch
        return {Roles.ENCODER: Work(1, backlog_s) if self._computing else Work(0)}

    async def reset(self) -> None:
        self.cache.clear()
        if self._folder:
            await self._folder.clear()

    async def flush(self) -> None:
        if self._folder:
            await self._folder.flush()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            batch = self._next_batch()
            self._computing = bool(batch)
            if not batch:
                self._wake.clear()
                continue
            async with self.tracker.working(*(queued.job.ticket for queued in batch)):
                self.executor.launch(EncoderStep(tuple(queued.pixels for queued in batch)))
                result = await self.executor.collect()
            self._account(batch, result.elapsed_s)
            for queued, output in zip(batch, result.outputs, strict=True):
                if isinstance(output, Tensor):
                    self._counters.encoded_units += 1
                    if self._folder:
                        self._folder.store(queued.job.key, output)
                self.cache.settle(queued.entry, output)
                self._release(queued)

    async def _load(self, job: Job) -> Entry | None:
        if not self._folder or (embedding := await self._folder.load(job.key)) is None:
            return None
        entry = await self.cache.create(job.key, job.embedding_bytes)
        self.cache.settle(entry, embedding)
        self._counters.loaded_units += 1
        return entry

    async def _enqueue(self, job: Job, receive_pixels: ReceivePixels) -> Entry:
        arrived_s = time.perf_counter()
        with contextlib.ExitStack() as on_failure:
            self._add_pending(job.patches)
            on_failure.callback(self._add_pending, -job.patches)
            await self._pixel_space.acquire(self._space(job), *job.ranks)
            on_failure.callback(self._pixel_space.release, self._space(job))
            self._counters.admitted_units += 1
            self._counters.unit_queue_us += microseconds_since(arrived_s)
            pixels = await receive_pixels()
            entry = await self.cache.create(job.key, job.embedding_bytes)
            on_failure.pop_all()
        self.cache.pin(job.key)
        self._queue.append(_Queued(job, entry, pixels))
        self._wake.set()
        return entry

    def _next_batch(self) -> list[_Queued]:
        batch: list[_Queued] = []
        room = self._step_patches
        while self._queue and self._space(self._queue[0].job) <= room:
            queued = self._queue.popleft()
            if queued.entry.pins == 1:  # its last caller has left
                self._release(queued)
            else:
                batch.append(queued)
                room -= self._space(queued.job)
        return batch

    def _release(self, queued: _Queued) -> None:
        self.cache.unpin(queued.entry)
        self._pixel_space.release(self._space(queued.job))
        self._add_pending(-queued.job.patches)

    def _add_pending(self, patches: int) -> None:
        self._pending_patches += patches

    def _space(self, job: Job) -> int:
        """How much of a step the job takes."""
        return self._step_patches if job.ticket.alone else min(job.patches, self._step_patches)

    def _account(self, batch: list[_Queued], elapsed_s: float) -> None:
        counters, patches = self._counters, sum(queued.job.patches for queued in batch)
        counters.encoder_steps += 1
        counters.encoder_step_us += int(elapsed_s * 1e6)
        counters.largest_step_patches = max(counters.largest_step_patches, patches)
        self._seconds_per_patch = elapsed_s / patches
        self.pace.add(elapsed_s, work_of(patches, sum(q.job.patches**2 for q in batch)))
