"""A request's way from its prompt to its text. REST and gRPC both come through here."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from epd.errors import InvalidRequest, Overloaded
from epd.models.family import Model
from epd.plan import Sampling, Ticket
from epd.tasks import task_group
from epd.v1 import decode_pb2
from epd_gateway.cluster import Cluster, Group, Member
from epd_gateway.metrics import Metrics
from epd_gateway.planner import Planned, Planner
from epd_gateway.recovery import Choice
from epd_gateway.request import Event, Media, Progress, Request, Started, Summary
from epd_gateway.routing import Router
from epd_gateway.sampling import SamplingRules
from epd_gateway.settings import LimitSettings
from epd_gateway.text.writer import Writer
from epd_gateway.trace import Trace

Emit = Callable[[Event], Awaitable[None]]

_PROGRESS_INTERVAL_S = 0.1


@dataclass
class _Prompt:
    """One prompt on its way. Its first choice computes it, and the others follow to that KV."""

    request: Request
    planned: Planned
    sampling: Sampling
    traces: list[Trace]  # one per choice
    holder: dict[str, int] = field(default_factory=dict)  # tokens held, by worker id
    computed: asyncio.Event = field(default_factory=asyncio.Event)
    begun: defaultdict[int, asyncio.Event] = field(  # by choice: its first token is out
        default_factory=lambda: defaultdict(asyncio.Event)
    )
    generated: int = 0

    @property
    def units_encoded(self) -> int:
        return len(set[bytes]().union(*(trace.encoded_units for trace in self.traces)))


class Pipeline:
    def __init__(
        self, model: Model, planner: Planner, cluster: Cluster, limits: LimitSettings, name: str
    ) -> None:
        self.planner = planner
        self.cluster = cluster
        self.limits = limits
        self.requests = 0
        self.metrics = Metrics(name, lambda: self.requests)
        self._rules = SamplingRules(model, planner, limits)
        self._router = Router(cluster)
        self._solitude = asyncio.Lock()

    @property
    def max_model_len(self) -> int:
        return (self.cluster.group(media=False) or self.cluster).max_model_len

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Take a place for one request, before its body is read."""
        if self.requests >= self.limits.max_concurrent_requests:
            raise Overloaded(
                f"{self.requests} requests are in progress (--max-concurrent-requests)"
            )
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def tokenize(self, request: Request) -> list[int]:
        """The tokens that `generate` would start from, even if they pass the context."""
        tokens, _ = await self.planner.tokenize(request, *await self._media_and_group(request))
        return tokens

    async def generate(
        self, id: str, requests: Sequence[Request], emit: Emit, *, progress: bool = False
    ) -> Summary:
        """Answers prompts that share their options. A slow `emit` holds up this request alone."""
        options = requests[0].options
        ticket = Ticket(id, options.priority, time.time_ns())
        if len(requests) * options.n > self.limits.max_n:
            raise InvalidRequest(
                f"n times the number of prompts must be at most {self.limits.max_n} (--max-n)",
                "n" if options.n > 1 else "prompt",
            )
        prompts = [await self._prepare(request) for request in requests]
        await emit(Started(tuple(prompt.planned.plan.tokens for prompt in prompts)))
        async with task_group() as tasks:
            if progress and prompts[0].planned.units:
                tasks.create_task(_report_progress(prompts[0], emit))
            for number, prompt in enumerate(prompts):
                for choice in range(options.n):
                    index = number * options.n + choice
                    tasks.create_task(self._choose(prompt, choice, index, ticket, emit))
        summary = _summary(prompts)
        self.metrics.finished(prompts[0].traces[0], summary.recoveries)
        return summary

    async def _media_and_group(self, request: Request) -> tuple[list[Media], Group]:
        media = self.planner.media.parts_of(request)
        return media, await self.cluster.wait_for(lambda: self.cluster.group(media=bool(media)))

    async def _prepare(self, request: Request) -> _Prompt:
        trace = Trace()
        grammar = await self._rules.grammar(request)
        trace.stopwatch.lap("plan")
        media, group = await self._media_and_group(request)
        trace.stopwatch.lap("queue")
        planned = await self.planner.plan(request, media, group)
        sampling = self._rules.sampling(request, planned, grammar)
        trace.stopwatch.lap("plan")
        others = (Trace() for _ in range(request.options.n - 1))
        return _Prompt(request, planned, sampling, [trace, *others])

    async def _choose(
        self, prompt: _Prompt, choice: int, index: int, ticket: Ticket, emit: Emit
    ) -> None:
        writer = Writer(index, prompt.request, self.planner.tokenizer, self.planner.template)
        trace, prompt_tokens = prompt.traces[choice], len(prompt.planned.plan.tokens)
        last_token_at: float | None = None

        async def on_token(token: decode_pb2.DecodeResponse.Token, member: Member) -> bool:
            nonlocal last_token_at
            prompt.generated += 1
            if not prompt.computed.is_set():
                prompt.holder[member.worker.id] = prompt_tokens - 1
                self.metrics.first_token(trace, prompt_tokens)
                prompt.computed.set()
            delta = writer.write(token)
            now = time.monotonic()
            self.metrics.token(last_token_at and now - last_token_at, delta.finish_reason)
            last_token_at = now
            if choice > 0:  # OpenAI's SDK takes it that choices first appear in order
                await prompt.begun[choice - 1].wait()
            await emit(delta)
            prompt.begun[choice].set()
            return delta.finish_reason is not None

        if choice > 0:
            await prompt.computed.wait()
        ticket = replace(ticket, id=f"{ticket.id}.{index}", resumed=choice > 0)
        attempts = Choice(self._router, self._solitude, prompt.planned, ticket, trace, on_token)
        await attempts.run(replace(prompt.sampling, choice=choice), prompt.holder)


async def _report_progress(prompt: _Prompt, emit: Emit) -> None:
    reported = None
    while not prompt.computed.is_set():
        if (encoded := prompt.units_encoded) != reported:
            await emit(Progress(encoded, len(prompt.planned.units)))
            reported = encoded
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(prompt.computed.wait(), _PROGRESS_INTERVAL_S)


def _summary(prompts: Sequence[_Prompt]) -> Summary:
    stopwatch = prompts[0].traces[0].stopwatch
    stopwatch.lap("decode")
    encoded = sum(prompt.units_encoded for prompt in prompts)
    spans = [span for prompt in prompts for span in prompt.planned.plan.spans]
    return Summary(
        prompt_tokens=sum(len(prompt.planned.plan.tokens) for prompt in prompts),
        completion_tokens=sum(prompt.generated for prompt in prompts),
        cached_tokens=sum(prompt.traces[0].cached_tokens or 0 for prompt in prompts),
        units_encoded=encoded,
        units_reused=sum(len(span.units) for span in spans) - encoded,
        recoveries=sum(trace.recoveries for prompt in prompts for trace in prompt.traces),
        media_sizes=tuple(size for prompt in prompts for size in prompt.planned.media_sizes),
        stage_seconds=stopwatch.seconds,
        timeline=tuple(prompts[0].traces[0].timeline),
    )
