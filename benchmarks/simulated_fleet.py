"""Workers whose devices only take time, and a gateway for them, on a clock that skips all waits.

Real: the scheduler and its pool, the encoder's queue, the measure of demand, the role policy, the
workers' asking each other, and the gateway's cluster and routing. Modelled: the devices, the links,
Redis, and the calls of an attempt. The host costs no time, and no prompt is seen twice.
"""

import asyncio
import contextlib
import itertools
import math
import selectors
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast

import torch

from epd import wire
from epd.budget import Budget
from epd.device.executor import StepResult
from epd.engine.demand import engine_demand
from epd.engine.pool import BlockPool
from epd.engine.prefix_cache import PrefixCache
from epd.engine.scheduler import Limits, Scheduler
from epd.engine.sequence import Sequence as EngineSequence
from epd.engine.step import Sample
from epd.errors import Preempted, Refused
from epd.fleet.announcer import HeldKeys
from epd.fleet.peers import Peers
from epd.fleet.switcher import Switcher
from epd.fleet.worker import Worker
from epd.memory import GPU_SEQUENCES, GPU_STEP_PATCHES, GPU_STEP_TOKENS, EmbeddingBudget
from epd.pace import PaceMeter
from epd.plan import Plan, Sampling, Span, Ticket, Unit, text_positions
from epd.roles import Roles
from epd.settings import EncoderSettings, EngineSettings, FleetSettings
from epd.tasks import race, task_group
from epd.telemetry.counters import Counters
from epd.tracking import Tracker
from epd.v1 import worker_pb2
from epd_encoder.cache import EmbeddingCache
from epd_encoder.encoder import Encoder, EncoderStep, Job
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.routing import Route, Router
from epd_gateway.dispatch.siblings import Siblings

GRAIN = 8
"""A scheduler's token stands for this many, and a step with streams for this many steps."""

# Qwen2.5-VL-7B in bfloat16 on an H100 with 80 GB, as estimated and not as measured.
WEIGHTS_S = 0.006  # for a step to read 15 GB at 2.5 TB/s
TOKEN_S = 20e-6  # 14 GFLOP at 700 TFLOPS
CONTEXT_TOKEN_S = 23e-9  # for a stream's step to read a token's 57 kB of KV
PICTURE_S = 0.024  # 7.2 TFLOP at 300 TFLOPS, since the tower's matrices are narrow
PICTURE_TOKENS, PICTURE_PATCHES = 1280, 5120  # of a megapixel
POOL_TOKENS, TOWER_TOKENS = 900_000, 60_000  # the vision tower and its steps take from the pool
TOKEN_EMBEDDING_BYTES = 7168
EMBEDDING_PULL_S = 0.009  # a picture's, through the host at 1 GB/s
TOKEN_PULL_S = 0.6e-6  # of KV, between cards at 100 GB/s
CALL_S = 0.001

_MAX_LEN = 32768
_BLOCK_SIZE = 16
_EMBEDDINGS = EmbeddingBudget.of(None, _MAX_LEN * TOKEN_EMBEDDING_BYTES)
_PICTURE_BYTES = PICTURE_TOKENS * TOKEN_EMBEDDING_BYTES
_TENSOR, _SAMPLE = torch.zeros(1), Sample(1)


class SkippingLoop(asyncio.SelectorEventLoop):
    """Where it would sleep, it moves its clock."""

    def __init__(self) -> None:
        self._now_s = 0.0
        selector = selectors.DefaultSelector()
        selector.select = self._skip  # type: ignore[method-assign]
        super().__init__(selector)

    def time(self) -> float:
        return self._now_s

    def _skip(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None, "every task waits for another"
        self._now_s += timeout
        return []


def now() -> float:
    return asyncio.get_running_loop().time()


class _Calls:
    """What a worker's gRPC server does when the worker leaves a role."""

    def __init__(self) -> None:
        self.deadlines: dict[asyncio.Timeout, Callable[[], bool]] = {}

    def add(self, *service: object) -> None: ...

    def dismiss(self, timeout_s: float) -> None:
        for deadline, accepting in self.deadlines.items():
            if not deadline.expired():
                deadline.reschedule(None if accepting() else deadline.when() or now() + timeout_s)


class _Tower:
    def __init__(self, device: asyncio.Lock) -> None:
        self._device = device

    def launch(self, step: EncoderStep) -> None:
        self._units = len(step.units)

    async def collect(self) -> StepResult[torch.Tensor]:
        async with self._device:
            await asyncio.sleep(elapsed_s := self._units * PICTURE_S)
        return StepResult((_TENSOR,) * self._units, elapsed_s)


class _Unnamed(PrefixCache):
    """No block is looked up, and their keys would take a third of the simulation's time."""

    def publish(self, sequence: EngineSequence, length: int, *, indexed: bool = False) -> None: ...


class _Engine:
    def __init__(self, roles: Roles, device: asyncio.Lock) -> None:
        self.pace, self.tracker = PaceMeter("language"), Tracker()
        self._device = device
        self._wake = asyncio.Event()
        self._step_tokens = GPU_STEP_TOKENS // (4 if Roles.DECODE in roles else 1)
        pool = BlockPool(
            (POOL_TOKENS - TOWER_TOKENS * (Roles.ENCODER in roles)) // GRAIN // _BLOCK_SIZE
        )
        cache = _Unnamed(pool, _BLOCK_SIZE, False, lambda a, b: None, lambda key: None)
        queued = EngineSettings.max_queued_requests
        self.scheduler = Scheduler(cache, Limits(_MAX_LEN // GRAIN, 0, GPU_SEQUENCES, queued))

    @contextlib.asynccontextmanager
    async def reserve(self, sequence: EngineSequence) -> AsyncIterator[EngineSequence]:
        self.scheduler.add(sequence)
        try:
            await _until(sequence, lambda: sequence.admitted)
            yield sequence
        finally:
            self.scheduler.end(sequence)
            self._wake.set()

    def allow(self, sequence: EngineSequence, length: int) -> None:
        sequence.allowed = length
        self._wake.set()

    async def run(self) -> None:
        scheduler = self.scheduler
        while True:
            self._wake.clear()
            steps = GRAIN if any(s.allowed > s.prefill_len for s in scheduler.admitted) else 1
            budget = steps * self._step_tokens // GRAIN
            scheduler.limits = replace(scheduler.limits, max_num_batched_tokens=budget)
            if not (scheduled := scheduler.schedule()):
                await self._wake.wait()
                continue
            outputs = [_SAMPLE if s.planned == len(s.tokens) else None for s in scheduled]
            context = GRAIN * sum(s.computed for s in scheduled if s.samples)
            computing_s = GRAIN * sum(scheduled.values()) * TOKEN_S
            async with self._device:
                await asyncio.sleep(steps * (WEIGHTS_S + context * CONTEXT_TOKEN_S) + computing_s)
            scheduler.commit(scheduled, outputs)

    def report(self, load: worker_pb2.Load) -> None:
        sequences = (*self.scheduler.admitted, *self.scheduler.waiting)
        load.waiting = self.scheduler.queue_len
        load.running = len(sequences) - load.waiting
        load.queued_tokens = sum(s.target - s.computed for s in sequences)

    async def reset(self) -> None: ...


async def _until(sequence: EngineSequence, condition: Callable[[], object]) -> None:
    """Unlike a `Reservation`, it wakes no task for a token that nobody looks at."""
    if not (condition() or sequence.ended):
        event = asyncio.Event()
        sequence.on_change = lambda: event.set() if sequence.ended or condition() else None
        await event.wait()
    if sequence.error:
        raise sequence.error


class _Worker:
    def __init__(self, name: str, roles: Roles) -> None:
        fingerprint = worker_pb2.Fingerprint(fields={"weights": "w", "block_size": "1024"})
        identity = worker_pb2.Worker(
            id=name,
            address=name,
            roles=wire.roles_to_proto(roles),
            language=fingerprint,
            vision=fingerprint,
            max_model_len=_MAX_LEN // GRAIN,
        )
        device, self._calls = asyncio.Lock(), _Calls()  # its roles take turns on the device
        self.worker = Worker(identity, cast(Any, self._calls), Counters())
        self.engine = _Engine(roles, device)
        self.embedding_space = Budget(_EMBEDDINGS.capacity_bytes)
        self.encoder = Encoder(
            cast(Any, _Tower(device)),
            EmbeddingCache(_EMBEDDINGS.capacity_bytes, HeldKeys(announced=False)),
            _EMBEDDINGS,
            None,
            GPU_STEP_PATCHES,
            math.inf,
            EncoderSettings.max_queued_units,
            Counters(),
        )
        self.worker.components += [self.encoder, self.engine]
        self.worker.demand.gauges += [
            self.encoder.demand,
            lambda: engine_demand(self.engine.scheduler, GRAIN * TOKEN_S),
        ]

    @contextlib.asynccontextmanager
    async def call(self, role: Roles) -> AsyncIterator[None]:
        await asyncio.sleep(CALL_S)
        refused = Refused("the worker has left the role")
        refused.worker = self.worker.identity.address
        if role not in self.worker.accepting:
            raise refused
        deadline = asyncio.timeout(None)
        self._calls.deadlines[deadline] = lambda: role in self.worker.accepting
        try:
            async with deadline:
                yield
        except TimeoutError:
            raise refused from None
        finally:
            del self._calls.deadlines[deadline]


@dataclass(frozen=True)
class Request:
    pictures: int
    text_tokens: int
    answer_tokens: int


class Fleet:
    """It is also its members' Redis, where each entry is up to a second old."""

    up, problem = True, None

    def __init__(self, layout: Sequence[Roles], *, switching: bool) -> None:
        self._workers = {f"w{n}": _Worker(f"w{n}", roles) for n, roles in enumerate(layout)}
        self._switching = switching
        self._listed: dict[str, worker_pb2.Worker] = {}
        self._numbers = itertools.count()
        checkpoint = SimpleNamespace(config_digest=None)
        model: Any = SimpleNamespace(vision=object(), checkpoint=checkpoint)
        channels: Any = SimpleNamespace(metadata=())
        self._cluster = Cluster(model, "", _MAX_LEN // GRAIN, (), cast(Any, self), channels, 30)
        vars(self._cluster)["stub"] = self._stub
        self._router = Router(self._cluster, Siblings())

    @property
    def accepting(self) -> list[Roles]:
        return [each.worker.accepting for each in self._workers.values()]

    async def run(self) -> None:
        loops = [self._cluster.run()]
        for name, each in self._workers.items():
            loops += [self._beat(name), each.engine.run(), each.encoder.run()]
            if self._switching:
                peers = Peers((), cast(Any, self), self._describe)
                switcher = Switcher(each.worker, peers, FleetSettings.drain_timeout_s)
                loops += [switcher.run(), each.worker.demand.run()]
        await race(*loops)

    async def members(self) -> list[worker_pb2.Worker]:
        await asyncio.sleep(CALL_S)
        return list(self._listed.values())

    async def holders(self, keys: Sequence[bytes]) -> dict[bytes, list[str]]:
        return {}

    async def answer(self, request: Request, on_first_token: Callable[[], None]) -> None:
        """Returns after the last token. A stream that resumes has all its KV computed again."""
        group, name = self._cluster.group(media=True), str(next(self._numbers))
        assert group is not None
        size = PICTURE_TOKENS // GRAIN
        units = [Unit(f"{name}.{n}".encode(), size) for n in range(request.pictures)]
        spans = tuple(Span(n * size, size, (unit,)) for n, unit in enumerate(units))
        length = size * len(units) + request.text_tokens // GRAIN
        plan = Plan(group.language, name, (1,) * length, text_positions(length), spans)
        ticket = Ticket(name, arrival_ns=round(now() * 1e9))
        sampling, generated = Sampling(request.answer_tokens // GRAIN), 0
        avoid: set[str] = set()
        while generated < sampling.max_tokens:
            extended = plan.extended([1] * generated)
            sequence = EngineSequence(ticket, extended, _BLOCK_SIZE, sampling, generated)
            route = await self._router.route(extended, group, 0, avoid, {})
            try:
                await self._attempt(route, sequence, on_first_token)
            except (Refused, Preempted) as error:
                ticket = replace(ticket, resumed=True)
                if error.worker:
                    avoid = {error.worker}
                    await self._cluster.check(error.worker)
            generated = sequence.output_len

    async def _attempt(
        self, route: Route, sequence: EngineSequence, on_first_token: Callable[[], None]
    ) -> None:
        decoder = await route.decode()
        worker = self._workers[decoder.address]
        with route.decoding(decoder):
            async with worker.call(Roles.DECODE), worker.engine.reserve(sequence):
                member = await route.prefill(decoder, 0)
                with route.prefilling(member, 0):
                    await self._prefill(route, self._workers[member.address], worker, sequence)
                worker.engine.allow(sequence, _MAX_LEN)
                if not sequence.is_stream:
                    await _until(sequence, lambda: sequence.samples)
                    on_first_token()
                await _until(sequence, lambda: sequence.ended)

    async def _prefill(
        self, route: Route, worker: _Worker, decoder: _Worker, decoding: EngineSequence
    ) -> None:
        ticket, plan, end = decoding.ticket, decoding.plan, decoding.prefill_len
        reserving: contextlib.AbstractAsyncContextManager[EngineSequence]
        reserving = contextlib.nullcontext(decoding)
        if worker is not decoder:
            reserving = worker.engine.reserve(EngineSequence(ticket, plan, _BLOCK_SIZE))
        async with (
            worker.call(Roles.PREFILL),
            reserving as sequence,
            worker.embedding_space.hold(len(plan.spans) * _PICTURE_BYTES, sequence.rank),
            task_group() as group,
        ):
            encodes = [group.create_task(self._encode(route, sequence, s)) for s in plan.spans]
            for span, encode in zip(plan.spans, encodes, strict=True):
                await encode
                worker.engine.allow(sequence, span.end)
            worker.engine.allow(sequence, end)
            await _until(sequence, lambda: sequence.computed >= end)
            if worker is not decoder:
                await asyncio.sleep(CALL_S + GRAIN * end * TOKEN_PULL_S)
                if decoding.error:
                    raise decoding.error
                decoder.engine.scheduler.cache.receive(decoding, end)

    async def _encode(self, route: Route, sequence: EngineSequence, span: Span) -> None:
        async def pixels() -> torch.Tensor:
            await asyncio.sleep(CALL_S)
            return _TENSOR

        key, units = span.units[0].key, len(sequence.plan.spans)
        worker = self._workers[(await route.encoder(key)).address]
        job = Job(sequence.ticket, key, PICTURE_PATCHES, _PICTURE_BYTES, units)
        async with worker.call(Roles.ENCODER), worker.encoder.pinned(job, pixels):
            await asyncio.sleep(EMBEDDING_PULL_S)

    async def _beat(self, name: str) -> None:
        while True:
            self._listed[name] = self._workers[name].worker.describe()
            await asyncio.sleep(1)

    async def _describe(self, address: str) -> worker_pb2.Worker:
        await asyncio.sleep(CALL_S)
        return self._workers[address].worker.describe()

    def _stub(self, address: str) -> SimpleNamespace:
        async def describe(request: object, **options: object) -> worker_pb2.DescribeResponse:
            return worker_pb2.DescribeResponse(worker=await self._describe(address))

        return SimpleNamespace(Describe=describe)
