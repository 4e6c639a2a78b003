"""The engine: schedules and commits on the event loop, and runs each step on the executor.

Only the event loop touches the scheduler and the pool, so they need no lock, and servicers can
reserve, pull and release while a step runs.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from epd.device.executor import Executor
from epd.engine.kv_store import Stores
from epd.engine.masks import Masks
from epd.engine.prefault import Prefaulter
from epd.engine.reservation import Reservation
from epd.engine.scheduler import Scheduled, Scheduler
from epd.engine.sequence import Constraint, Sequence
from epd.engine.speculation.speculator import NoSpeculator
from epd.engine.step import Output, Step
from epd.engine.step_builder import StepBuilder
from epd.errors import InvalidRequest, Refused
from epd.keys import adapted_fingerprint, fingerprint_digest
from epd.models.family import Model
from epd.pace import PaceMeter, work_of
from epd.plan import Plan, Sampling, Ticket
from epd.scoring import Scoring
from epd.telemetry import tracing
from epd.telemetry.counters import Counters, microseconds_since
from epd.tracking import Tracker
from epd.v1 import worker_pb2

_TIMED_STEP_TOKENS = 32
"""A smaller step is bound by reading the weights, and says nothing of the cost of a token."""


async def _no_rest() -> None:
    """The next step follows at once."""


class Engine:
    def __init__(
        self,
        model: Model,
        fingerprint: Mapping[str, str],
        scheduler: Scheduler,
        stores: Stores,
        executor: Executor[Step, Output],
        counters: Counters,
        prefault_blocks: int,
        steps_in_flight: int,
        mask_timeout_s: float,
        adapters: Mapping[str, str] | None = None,
        rest: Callable[[], Awaitable[None]] = _no_rest,
        speculator: NoSpeculator | None = None,
    ) -> None:
        self.model = model
        self.fingerprint = fingerprint
        self.adapters = adapters or {}  # digests by name, in the order of their numbers
        self.scheduler = scheduler
        self.store = stores.kv
        self.tail_store = stores.tail
        self.executor = executor
        self.counters = counters
        self.decoding: dict[str, Reservation] = {}  # by ticket id
        self.seconds_per_token: float | None = None
        self.pace = PaceMeter("language")
        self.tracker = Tracker()
        base, digests = fingerprint_digest(fingerprint), ("", *self.adapters.values())
        self._served = {adapted_fingerprint(base, each): n for n, each in enumerate(digests)}
        self._steps = StepBuilder(
            scheduler.limits.max_num_seqs, self.store.block_size, self._served
        )
        self._steps_in_flight = steps_in_flight
        self._rest = rest
        self._speculator = speculator or NoSpeculator()
        self._prefaulter = Prefaulter(scheduler, stores.kv.touch, prefault_blocks)
        self._wake = asyncio.Event()
        self._masks = Masks(mask_timeout_s, self._wake.set, scheduler.end)

    async def run(self) -> None:
        """Never returns. If it raises, the worker must exit."""
        launched: deque[Scheduled] = deque()
        while True:
            self._wake.clear()
            if len(launched) < self._steps_in_flight and (scheduled := self.scheduler.schedule()):
                scheduled = self._speculator.extend(scheduled)
                step = self._steps.build(scheduled)
                await self.tracker.begin(s.ticket for s in scheduled)
                self.executor.launch(step)
                launched.append(scheduled)
            elif launched:
                result, oldest = await self.executor.collect(), launched.popleft()
                self.tracker.end(s.ticket for s in oldest)
                kept, outputs = self._speculator.settle(oldest, result)
                self._account(oldest, kept, result.elapsed_s)
                self.scheduler.commit(kept, outputs)
                await self._speculator.follow(oldest)
                await self._masks.follow(oldest, result.elapsed_s)
                await self._rest()
            else:
                await self._prefaulter.run_until(self._wake)

    @contextlib.asynccontextmanager
    async def reserve(
        self,
        ticket: Ticket,
        plan: Plan,
        sampling: Sampling | None = None,
        generated: int = 0,
        scoring: Scoring | None = None,
    ) -> AsyncIterator[Reservation]:
        """Wait for admission, and hold the blocks until exit. Nothing runs before `allow`."""
        self._check(plan, sampling, generated, room=0 if scoring else 1)
        two_way = self.model.language.longest_two_way_span > 0
        block_size = self.store.block_size
        sequence = Sequence(ticket, plan, block_size, sampling, generated, two_way, scoring)
        reservation, arrived_s = Reservation(sequence), time.perf_counter()
        self.scheduler.add(sequence)
        try:
            await reservation.until(lambda: sequence.admitted)
            if sampling and ticket.id:
                self.decoding[ticket.id] = reservation
            self.counters.admitted_sequences += 1
            self.counters.sequence_queue_us += microseconds_since(arrived_s)
            self.counters.queried_tokens += len(plan.tokens)
            self.counters.cached_tokens += sequence.computed
            tracing.annotate(ticket=ticket.id, tokens=len(plan.tokens), cached=sequence.computed)
            yield reservation
        finally:
            if self.decoding.get(ticket.id) is reservation:
                del self.decoding[ticket.id]
            self.scheduler.end(sequence)
            self._speculator.release(sequence)
            self._wake.set()  # another sequence may be waiting for its place

    def allow(self, sequence: Sequence, length: int) -> None:
        """The inputs of the first `length` tokens are at hand."""
        if sequence.imports:
            raise InvalidRequest("a sequence that is pulling blocks cannot be computed")
        sequence.allowed = max(sequence.allowed, length)
        self._wake.set()

    def generate(self, sequence: Sequence, constraint: Constraint | None) -> None:
        """Run it to its end. Under a constraint, each token waits for its mask."""
        sequence.constraint = constraint
        self.allow(sequence, 0 if constraint else self.scheduler.limits.max_model_len)
        if constraint:
            self._masks.request([sequence])

    def report(self, load: worker_pb2.Load) -> None:
        scheduler, pool = self.scheduler, self.scheduler.cache.pool
        sequences = (*scheduler.admitted, *scheduler.waiting)
        load.running, load.waiting = len(sequences) - scheduler.queue_len, scheduler.queue_len
        load.queued_tokens = sum(s.target - s.computed for s in sequences)
        load.pinned_blocks, load.total_blocks = pool.size - pool.free, pool.size
        self.counters.preemptions = scheduler.preemptions

    async def reset(self) -> None:
        self.scheduler.cache.forget_all()

    def _account(self, scheduled: Scheduled, kept: Scheduled, elapsed_s: float) -> None:
        tokens = sum(scheduled.values())
        counters = self.counters
        counters.steps += 1
        counters.step_us += int(elapsed_s * 1e6)
        counters.computed_tokens += sum(kept.values())
        counters.largest_step_sequences = max(counters.largest_step_sequences, len(scheduled))
        attended = sum([n * (s.computed + n) for s, n in scheduled.items()])
        self.pace.add(elapsed_s, work_of(tokens, attended))
        if tokens >= _TIMED_STEP_TOKENS:
            cost = elapsed_s / tokens
            self.seconds_per_token = 0.8 * (self.seconds_per_token or cost) + 0.2 * cost

    def _check(self, plan: Plan, sampling: Sampling | None, generated: int, room: int) -> None:
        if plan.fingerprint not in self._served:
            raise Refused("the plan is for another language fingerprint or adapter")
        max_len, vocabulary = self.scheduler.limits.max_model_len, self.model.language.vocab_size
        if len(plan.tokens) + room > max_len:
            raise InvalidRequest(f"{len(plan.tokens)} tokens leave no room in {max_len}")
        if min(plan.tokens) < 0 or max(plan.tokens) >= vocabulary:
            raise InvalidRequest(f"token ids must be from 0 to {vocabulary - 1}")
        most = len(plan.tokens) + self.model.language.spare_positions
        if plan.positions.min() < 0 or plan.next_position > most:
            raise InvalidRequest(f"positions must be from 0 to {most - 1}")
        if plan.spans and self.model.vision is None:
            raise InvalidRequest("this model takes no media")
        if longest := self.model.language.longest_two_way_span:
            plan.check_two_way_spans(longest)
        if sampling and generated >= min(sampling.max_tokens, len(plan.tokens)):
            raise InvalidRequest("generated_tokens must be below max_tokens and the plan's length")
