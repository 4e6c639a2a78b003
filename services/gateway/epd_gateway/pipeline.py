"""A request's way from its prompt to its text. REST and gRPC both come through here."""

import asyncio
import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from epd import wire
from epd.errors import InvalidRequest, Overloaded
from epd.plan import Sampling, Ticket
from epd.prediction import Prediction
from epd.scoring import Scoring
from epd.tasks import task_group
from epd_gateway import costs
from epd_gateway.budget import Account, MemoryBudget
from epd_gateway.dispatch.calls import WorkerCalls
from epd_gateway.dispatch.cluster import Cluster
from epd_gateway.dispatch.members import Member
from epd_gateway.dispatch.offers import GroupGone, Need, Offers
from epd_gateway.dispatch.recovery import Choice, Dispatcher
from epd_gateway.dispatch.scoring import score
from epd_gateway.dispatch.served_models import ServedModels
from epd_gateway.dispatch.siblings import Siblings
from epd_gateway.output import Origin, Output, PromptScores, Started, Summary, Token
from epd_gateway.planning.group import Group
from epd_gateway.planning.planner import Planned, Planner
from epd_gateway.planning.prediction import predicted_tokens
from epd_gateway.planning.sampling import SamplingRules, least_len
from epd_gateway.planning.scoring import plan_scoring
from epd_gateway.request import Media, Request
from epd_gateway.settings import LimitSettings
from epd_gateway.telemetry import events
from epd_gateway.telemetry.metrics import Metrics
from epd_gateway.telemetry.observer import Observer
from epd_gateway.telemetry.request_log import RequestRecord

Send = Callable[[Output], Awaitable[None]]

_PROGRESS_INTERVAL_S = 0.1
_PREPAID_TOKENS = 1024
"""A choice's tokens are charged this many at a time."""
_CHOICES = "the choices, which take less with a smaller n or max_tokens"


@dataclass
class _Tie:
    """A request's prompts share one group, and may leave it only until one has an output."""

    group: Group | None = None
    is_final: bool = False


@dataclass
class _Prompt:
    """One prompt on its way. Its first choice computes it, and the others follow to that KV."""

    request: Request
    planned: Planned
    sampling: Sampling
    scoring: Scoring | None
    account: Account
    tie: _Tie
    observers: list[Observer]  # one per choice
    holder: dict[str, int] = field(default_factory=dict)  # tokens held, by worker id
    computed: asyncio.Event = field(default_factory=asyncio.Event)
    begun: defaultdict[int, asyncio.Event] = field(  # by choice: its first token is out
        default_factory=lambda: defaultdict(asyncio.Event)
    )
    generated: int = 0
    thought: int = 0  # of those tokens
    speculated: int = 0
    predicted: int = 0  # tokens of the prediction that appeared in a choice

    @property
    def expected_tokens(self) -> int:
        """Of one choice. A default of max_tokens is the whole context, which few answers fill."""
        if not self.request.generates:
            return 0
        options = self.request.options
        usual = max(options.min_tokens, _PREPAID_TOKENS)
        return options.max_tokens or min(self.sampling.max_tokens, usual)

    def settle(self, *, needs_new_calls: bool) -> None:
        """Before its first output. A group that drains would finish this call, and no later one."""
        if needs_new_calls:
            self.planned.on_missing()
        self.tie.is_final = True

    @property
    def units_encoded(self) -> int:
        return len(set[bytes]().union(*(each.timeline.encoded_units for each in self.observers)))


class Pipeline:
    def __init__(
        self,
        planner: Planner,
        rules: SamplingRules,
        cluster: Cluster,
        offers: Offers,
        limits: LimitSettings,
        models: ServedModels,
        siblings: Siblings,
        budget: MemoryBudget,
    ) -> None:
        self.budget = budget
        self.planner = planner
        self.cluster = cluster
        self.offers = offers
        self.limits = limits
        self.models = models
        self.metrics = Metrics(models.names[0], siblings, siblings.folder)
        self._siblings = siblings
        self._reset_ns = siblings.reset_ns
        self._rules = rules
        self._dispatcher = Dispatcher(cluster, WorkerCalls(cluster.channels), siblings)

    @property
    def requests(self) -> int:
        """In progress, in all of the gateway's processes."""
        return self._siblings.requests

    @property
    def most_values(self) -> int:
        return self.limits.most_values(self.planner.max_model_len)

    @property
    def max_model_len(self) -> int:
        """The longest sequence that can be served now."""
        return (self.cluster.group(media=False) or self.cluster).max_model_len

    def check_place(self, own: int = 0) -> None:
        """Refuses a request if the others have every place. It has `own` places already."""
        if self.requests - own >= (most := self.limits.max_concurrent_requests):
            raise Overloaded(f"{most} requests are in progress (--max-concurrent-requests)")

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """For a request that has arrived whole."""
        with self._siblings.counting_request():  # first, so that no two processes take one place
            self.check_place(own=1)
            yield

    def reset_caches(self) -> None:
        """Those of the gateway. Its other processes follow before they plan again."""
        self._siblings.note_reset()
        self._follow_resets()

    async def tokenize(self, request: Request, account: Account) -> list[int]:
        """The tokens that `generate` would start from, even if they pass the context."""
        request = await self.planner.media.with_files_read(request, account)
        media, need = self._media_and_need(request)
        group = await self.offers.group(need)
        return await self.planner.tokenize(request, media, group, account)

    async def generate(
        self,
        record: RequestRecord,
        requests: Sequence[Request],
        send: Send,
        account: Account,
        *,
        progress: bool = False,
    ) -> Summary:
        """Answers prompts that share their options. A slow `send` holds up this request alone."""
        options = requests[0].options
        await self.models.check(options.model)
        step_s = self.limits.priority_step_s
        id = record.id
        ticket = Ticket(id, options.priority, time.time_ns(), request=id, priority_step_s=step_s)
        if len(requests) * options.n > self.limits.max_n:
            raise InvalidRequest(
                f"n times the number of prompts must be at most {self.limits.max_n} (--max-n)",
                "n" if options.n > 1 else "prompt",
            )
        requests = [await self.planner.media.with_files_read(each, account) for each in requests]
        seeds = tuple(map(self._rules.seed, requests))
        for has_moved in (False, True):  # only once, or one that kills workers would go round
            held, tie = account.held, _Tie(is_final=has_moved)
            prompts = [
                await self._prepare(request, seed, tie, account, record)
                for request, seed in zip(requests, seeds, strict=True)
            ]
            charged = account.held - held
            origin = Origin(self.offers.fingerprint(prompts[0].planned.group), seeds)
            await send(origin)
            if not has_moved:
                expected = options.n * sum(prompt.expected_tokens for prompt in prompts)
                await send(Started(tuple(each.planned.plan.tokens for each in prompts), expected))
                account.check(expected * costs.GENERATED_TOKEN, _CHOICES)
            with contextlib.suppress(GroupGone):
                await self._answer(prompts, ticket, send, progress)
                break
            prompts.clear()
            account.give_back(charged)
            ticket = replace(ticket, id=f"{id}.moved")
        summary = _summary(origin, prompts, requests[0].is_chat and self.planner.reasoning.splits)
        self.metrics.finished(prompts[0].observers[0].timeline, summary.recoveries)
        return summary

    async def _answer(
        self, prompts: Sequence[_Prompt], ticket: Ticket, send: Send, progress: bool
    ) -> None:
        options = prompts[0].request.options

        async def start_choices(prompt: _Prompt, first_index: int) -> None:
            if prompt.scoring:
                await send(await self._score(prompt, first_index // options.n, ticket))
            for number in range(options.n):
                tasks.create_task(self._choose(prompt, number, first_index + number, ticket, send))
                await prompt.computed.wait()
                await asyncio.sleep(0)  # one in a turn of the event loop, between others' tokens

        async with task_group() as tasks:
            if progress and prompts[0].planned.units:
                tasks.create_task(_report_progress(prompts[0], send))
            for number, prompt in enumerate(prompts):
                tasks.create_task(start_choices(prompt, number * options.n))

    def _follow_resets(self) -> None:
        if self._reset_ns != (reset_ns := self._siblings.reset_ns):
            self._reset_ns = reset_ns
            self.planner.media.reset()

    def _media_and_need(self, request: Request) -> tuple[list[Media], Need]:
        self._follow_resets()
        media = self.planner.media.parts_of(request)
        adapter = self.models.adapter_of(request.options.model)
        return media, Need(bool(media), adapter, request.options.system_fingerprint)

    def _observer(self, record: RequestRecord) -> Observer:
        observer = Observer(self.metrics)
        record.timelines.append(observer.timeline)
        return observer

    async def _prepare(
        self, request: Request, seed: int, tie: _Tie, account: Account, record: RequestRecord
    ) -> _Prompt:
        def leave_if_gone() -> None:
            if not tie.is_final:
                self.offers.leave_if_gone(need, group)

        emit = self._observer(record)
        self.planner.reasoning.check(request.chat)
        grammar = await self._rules.grammar(request)
        account.take(sys.getsizeof(grammar), "the grammar")
        emit(events.GrammarCompiled())
        media, need = self._media_and_need(request)
        group = tie.group = tie.group or await self.offers.group(need)
        emit(events.GroupFound())
        planned = await self.planner.plan(request, media, group, account)
        planned = replace(planned, on_missing=leave_if_gone)
        scoring, vocabulary = None, self.planner.vocabulary
        if request.scoring:
            planned, scoring = plan_scoring(planned, request.scoring, vocabulary, account)
        sampling = self._rules.sampling(request, planned, grammar, seed)
        prediction = await predicted_tokens(request, self.planner, account)
        bias = wire.SharedBias(sampling.logit_bias)
        sampling = replace(sampling, logit_bias=bias, prediction=prediction)
        request = await self.planner.with_echo(request, account)
        account.take(request.options.n * _choice_bytes(request, planned, sampling), _CHOICES)
        emit(events.PlanBuilt(len(planned.plan.tokens)))
        others = (self._observer(record) for _ in range(request.options.n - 1))
        return _Prompt(request, planned, sampling, scoring, account, tie, [emit, *others])

    async def _score(self, prompt: _Prompt, number: int, ticket: Ticket) -> PromptScores:
        """Its choices then follow to the KV that this leaves."""
        assert prompt.scoring
        request, planned, emit = prompt.request, prompt.planned, prompt.observers[0]
        echoed = request.prompt if request.echo and isinstance(request.prompt, str) else ""
        scores = PromptScores(number, echoed, planned.plan.tokens, prompt.scoring)
        ticket = replace(ticket, id=f"{ticket.id}.s{number}")
        prompt.holder |= await score(self._dispatcher, planned, ticket, scores, emit)
        prompt.settle(needs_new_calls=request.generates)
        return scores

    async def _choose(
        self, prompt: _Prompt, number: int, index: int, ticket: Ticket, send: Send
    ) -> None:
        """`number` counts the prompt's choices, and `index` those of the whole request."""
        writer = self.planner.writer(index, prompt.request, prompt.sampling.thinking)
        emit = prompt.observers[number]
        if not prompt.request.generates:
            emit.no_token()
            await send(writer.write_nothing())
            prompt.computed.set()
            return
        prediction = Prediction(prompt.sampling.prediction)

        async def on_token(token: Token, member: Member) -> bool:
            prompt.generated += 1
            prompt.speculated += token.speculated
            if prediction:
                prediction.push(token.token)
            is_first = token.position == 0
            if is_first and not prompt.computed.is_set():
                prompt.settle(needs_new_calls=prompt.request.options.n > 1)
                prompt.holder[member.worker.id] = len(prompt.planned.plan.tokens) - 1
                prompt.computed.set()
            elif token.position and not token.position % _PREPAID_TOKENS:
                prompt.account.overdraw(_PREPAID_TOKENS * costs.GENERATED_TOKEN, _CHOICES)
            delta = writer.write(token)
            prompt.thought += delta.reasoning is not None
            emit.token(delta.finish_reason)
            if is_first and number > 0:  # OpenAI's SDK takes it that choices first appear in order
                await prompt.begun[number - 1].wait()
            await send(delta)
            if is_first:
                prompt.begun[number].set()
            return delta.finish_reason is not None

        choice = Choice(
            prompt.planned,
            replace(ticket, id=f"{ticket.id}.{index}", resumed=number > 0),
            replace(prompt.sampling, choice=number),
            least_len(prompt.request, prompt.planned),
            prompt.holder,
        )
        await self._dispatcher.run(choice, on_token, emit)
        prompt.predicted += prediction.accepted


def _choice_bytes(request: Request, planned: Planned, sampling: Sampling) -> int:
    """Until it has more than the prepaid tokens."""
    tokens = min(sampling.max_tokens, _PREPAID_TOKENS)
    numbers = len(planned.message.tokens) + len(planned.message.positions)
    return (
        costs.CHOICE
        + numbers * costs.CHOICE_PLAN_NUMBER
        + len(planned.units) * costs.CHOICE_UNIT
        + len(sampling.grammar) * costs.CHOICE_GRAMMAR_CHARACTER
        + (len(sampling.logit_bias) + len(request.chat.tools)) * costs.CHOICE_BIAS_OR_TOOL
        + request.echo * len(request.prompt) * costs.CHOICE_ECHOED_CHARACTER
        + tokens * costs.GENERATED_TOKEN
        + min(sampling.max_tokens * costs.waiting_token(sampling.logprobs), costs.BACKLOG)
    )


async def _report_progress(prompt: _Prompt, send: Send) -> None:
    timeline, reported = prompt.observers[0].timeline, None
    while not prompt.computed.is_set():
        if (progress := timeline.progress(len(prompt.planned.units))) != reported:
            await send(progress)
            reported = progress
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROGRESS_INTERVAL_S):
                await prompt.computed.wait()


def _summary(origin: Origin, prompts: Sequence[_Prompt], splits_reasoning: bool) -> Summary:
    first = prompts[0].observers[0].timeline
    first.finish()
    encoded = sum(prompt.units_encoded for prompt in prompts)
    spans = [span for prompt in prompts for span in prompt.planned.plan.spans]
    options, accepted = prompts[0].request.options, sum(prompt.predicted for prompt in prompts)
    predicted = options.n * sum(len(prompt.sampling.prediction) for prompt in prompts)
    return Summary(
        origin=origin,
        prompt_tokens=sum(len(prompt.planned.plan.tokens) for prompt in prompts),
        completion_tokens=sum(prompt.generated for prompt in prompts),
        reasoning_tokens=sum(prompt.thought for prompt in prompts) if splits_reasoning else None,
        accepted_prediction_tokens=accepted if options.prediction else None,
        rejected_prediction_tokens=predicted - accepted if options.prediction else None,
        speculated_tokens=sum(prompt.speculated for prompt in prompts),
        cached_tokens=sum(prompt.observers[0].timeline.cached_tokens or 0 for prompt in prompts),
        units_encoded=encoded,
        units_reused=sum(len(span.units) for span in spans) - encoded,
        recoveries=sum(each.timeline.recoveries for prompt in prompts for each in prompt.observers),
        media_sizes=tuple(size for prompt in prompts for size in prompt.planned.media_sizes),
        stage_seconds=first.stage_seconds,
        timeline=tuple(first.entries),
    )
