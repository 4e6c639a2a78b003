"""The engine: schedules and commits on the event loop, and runs each step on the device thread.

Only the event loop touches the scheduler and the pool, so they need no lock, and servicers can
reserve, pull and release while a step runs.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable

from epd.engine.device_thread import DeviceThread
from epd.engine.kv_store import KvStore
from epd.engine.scheduler import Scheduler
from epd.engine.sequence import Chunk, Sample, Sequence
from epd.errors import InvalidRequest, Preempted, Refused
from epd.models.family import Model
from epd.plan import Plan, Sampling, Ticket
from epd.telemetry import tracing
from epd.telemetry.timing import timed
from epd.v1 import worker_pb2

_TIMED_STEP_TOKENS = 32
"""A smaller step is bound by reading the weights, and says nothing of the cost of a token."""

_IDLE_AFTER_S = 0.1


class Reservation:
    """A servicer's hold on a sequence and its blocks."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self._changed = asyncio.Event()
        sequence.on_change = self._changed.set

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`, or raise the error that ended the sequence before it held."""
        while not condition():
            self.check()
            self._changed.clear()
            await self._changed.wait()

    def check(self) -> None:
        if self.sequence.ended:
            raise self.sequence.error or Preempted("the sequence has ended")


class Engine:
    def __init__(
        self,
        model: Model,
        fingerprint: bytes,
        scheduler: Scheduler,
        store: KvStore,
        thread: DeviceThread[Chunk, Sample | None],
        counters: Counter[str],
        touch_ahead_blocks: int,
    ) -> None:
        self.model = model
        self.scheduler = scheduler
        self.store = store
        self.counters = counters
        self.decoding: dict[str, Reservation] = {}  # by ticket id
        self.seconds_per_token: float | None = None
        self._fingerprint = fingerprint
        self.thread = thread
        self._wake = asyncio.Event()
        self._touch_ahead_blocks = touch_ahead_blocks
        self._first_untouched = 0

    @contextlib.asynccontextmanager
    async def reserve(
        self, ticket: Ticket, plan: Plan, sampling: Sampling | None = None, generated: int = 0
    ) -> AsyncIterator[Reservation]:
        """Wait for blocks, and hold them within the block. Nothing runs before `allow`."""
        self._check(plan, sampling, generated)
        sequence = Sequence(ticket, plan, self.store.block_size, sampling, generated)
        reservation = Reservation(sequence)
        self.scheduler.add(sequence)
        try:
            with timed(self.counters, "sequence_queue_us"):
                await reservation.until(lambda: sequence.admitted)
            if sampling and ticket.id:
                self.decoding[ticket.id] = reservation
            self.counters.update(
                admitted_sequences=1,
                queried_tokens=len(plan.tokens),
                cached_tokens=sequence.computed,
            )
            tracing.annotate(ticket=ticket.id, tokens=len(plan.tokens), cached=sequence.computed)
            yield reservation
        finally:
            if self.decoding.get(ticket.id) is reservation:
                del self.decoding[ticket.id]
            self.scheduler.end(sequence)

    def allow(self, sequence: Sequence, length: int) -> None:
        self.scheduler.allow(sequence, length)
        self._wake.set()

    def read_block(self, key: bytes) -> bytes | None:
        block = self.scheduler.cache.pool.find(key)
        return None if block is None else self.store.read(block)

    def import_block(self, reservation: Reservation, length: int, data: bytes) -> None:
        """Store the block that brings the sequence's KV up to `length` tokens."""
        reservation.check()
        sequence = reservation.sequence
        if sequence.allowed > sequence.computed:
            raise InvalidRequest("a sequence that is being computed cannot pull blocks")
        self.store.write(sequence.blocks[(length - 1) // self.store.block_size], data)
        self.scheduler.cache.advance(sequence, length)
        self.scheduler.cache.publish(sequence, length)
        sequence.on_change()

    def report(self, load: worker_pb2.Load) -> None:
        scheduler, pool = self.scheduler, self.scheduler.cache.pool
        load.running, load.waiting = len(scheduler.admitted), len(scheduler.waiting)
        sequences = (*scheduler.admitted, *scheduler.waiting)
        load.queued_tokens = sum(s.target - s.computed for s in sequences)
        load.pinned_blocks, load.total_blocks = pool.size - pool.free, pool.size
        self.counters["preemptions"] = scheduler.preemptions

    async def reset(self) -> None:
        self.scheduler.cache.pool.forget_all()

    async def run(self) -> None:
        """Never returns. If it raises, the worker must exit."""
        while True:
            self._wake.clear()
            if not (chunks := self.scheduler.schedule()):
                await self._rest()
                continue
            started = time.perf_counter()
            results = await self.thread.run(chunks)
            self._account(chunks, time.perf_counter() - started)
            self.scheduler.commit(chunks, results)

    async def _rest(self) -> None:
        """Until there is work, touch the next unused blocks, so that no stream waits for a page."""
        pool = self.scheduler.cache.pool
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_IDLE_AFTER_S):
                await self._wake.wait()
        while not self._wake.is_set() and not self.scheduler.admitted:
            block = max(self._first_untouched, pool.first_unused)
            if block >= min(pool.size, pool.first_unused + self._touch_ahead_blocks):
                break
            self.store.touch(block)
            self._first_untouched = block + 1
            await asyncio.sleep(0)
        await self._wake.wait()

    def _account(self, chunks: list[Chunk], elapsed_s: float) -> None:
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        counters = self.counters
        counters["steps"] += 1
        counters["step_us"] += int(elapsed_s * 1e6)
        counters["computed_tokens"] += tokens
        counters["largest_step_sequences"] = max(counters["largest_step_sequences"], len(chunks))
        if tokens >= _TIMED_STEP_TOKENS:
            cost = elapsed_s / tokens
            self.seconds_per_token = 0.8 * (self.seconds_per_token or cost) + 0.2 * cost

    def _check(self, plan: Plan, sampling: Sampling | None, generated: int) -> None:
        if plan.fingerprint != self._fingerprint:
            raise Refused("the plan is for another language fingerprint")
        max_len, vocabulary = self.scheduler.limits.max_len, self.model.language.vocab_size
        if len(plan.tokens) >= max_len:
            raise InvalidRequest(f"{len(plan.tokens)} tokens leave no room in {max_len}")
        if min(plan.tokens) < 0 or max(plan.tokens) >= vocabulary:
            raise InvalidRequest(f"token ids must be from 0 to {vocabulary - 1}")
        most = len(plan.tokens) + self.model.language.spare_positions
        if plan.positions.min() < 0 or plan.next_position > most:
            raise InvalidRequest(f"positions must be from 0 to {most - 1}")
        if plan.spans and self.model.vision is None:
            raise InvalidRequest("this model takes no media")
        if sampling and generated >= min(sampling.max_tokens, len(plan.tokens)):
            raise InvalidRequest("generated_tokens must be below max_tokens and the plan's length")
