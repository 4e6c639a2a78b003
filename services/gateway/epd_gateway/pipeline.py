"""A request's way from its prompt to its text. REST and gRPC both come through here."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

from epd.errors import InvalidRequest, Overloaded
from epd.models.family import Model
from epd.plan import Sampling, Ticket
from epd.tasks import task_group
from epd.v1 import decode_pb2
from epd_gateway.cluster import Cluster, Member
from epd_gateway.planner import Planned, Planner
from epd_gateway.recovery import Choice
from epd_gateway.request import Delta, FinishReason, Request, Summary
from epd_gateway.routing import Router
from epd_gateway.settings import LimitSettings
from epd_gateway.text.detokenizer import Detokenizer
from epd_gateway.trace import Trace

log = logging.getLogger(__name__)

Emit = Callable[[Delta], Awaitable[None]]

_SAMPLING_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
_FINISH_REASONS: dict[int, FinishReason] = {
    decode_pb2.FINISH_REASON_STOP: "stop",
    decode_pb2.FINISH_REASON_LENGTH: "length",
}
_LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot carry."""


class Pipeline:
    def __init__(
        self, model: Model, planner: Planner, cluster: Cluster, limits: LimitSettings
    ) -> None:
        self.planner = planner
        self.cluster = cluster
        self.requests = 0
        self._limits = limits
        self._router = Router(cluster)
        self._solitude = asyncio.Lock()
        config = model.checkpoint.read_json("generation_config.json")
        self._defaults = {
            name: default if config.get(name) is None else config[name]
            for name, default in _SAMPLING_DEFAULTS.items()
        }
        ends = config.get("eos_token_id", model.checkpoint.config.get("eos_token_id"))
        ends = [*(ends if isinstance(ends, list) else [ends])]
        ends.append(planner.tokenizer.transformers.eos_token_id)
        self._end_tokens = tuple(sorted({token for token in ends if token is not None}))

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Take a place for one request, before its body is read."""
        if self.requests >= self._limits.max_concurrent_requests:
            raise Overloaded(
                f"{self.requests} requests are in progress (--max-concurrent-requests)"
            )
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def generate(self, request: Request, emit: Emit) -> Summary:
        """Calls `emit` for each token. A slow `emit` holds up this request alone."""
        trace, arrival_ns = Trace(), time.time_ns()
        if request.options.n > self._limits.max_n:
            raise InvalidRequest(f"n must be at most {self._limits.max_n} (--max-n)", "n")
        media = self.planner.media.parts_of(request)
        group = await self.cluster.wait_for(lambda: self.cluster.group(media=bool(media)))
        trace.stopwatch.lap("queue")
        planned = await self.planner.plan(request, media, group)
        sampling = self._sampling(request, planned)
        trace.stopwatch.lap("plan")

        prompt_tokens = len(planned.plan.tokens)
        traces = [trace, *(Trace() for _ in range(request.options.n - 1))]
        prompt_holder: dict[str, int] = {}
        prompt_ready = asyncio.Event()
        completion_tokens = 0

        async def choose(index: int) -> None:
            detokenizer = self._detokenizer(request)

            async def on_token(token: decode_pb2.DecodeResponse.Token, member: Member) -> bool:
                nonlocal completion_tokens
                completion_tokens += 1
                if not prompt_ready.is_set():
                    prompt_holder[member.worker.id] = prompt_tokens - 1
                    prompt_ready.set()
                delta = _delta(index, token, detokenizer)
                await emit(delta)
                return delta.finish_reason is not None

            if index > 0:  # the first choice computes the prompt for all
                await prompt_ready.wait()
            ticket = Ticket(f"{request.id}.{index}", arrival_ns=arrival_ns, resumed=index > 0)
            choice = Choice(self._router, self._solitude, planned, ticket, traces[index], on_token)
            await choice.run(replace(sampling, choice=index), prompt_holder)

        async with task_group() as choices:
            for index in range(request.options.n):
                choices.create_task(choose(index))
        trace.stopwatch.lap("decode")

        encoded = len(set[bytes]().union(*(t.encoded_units for t in traces)))
        summary = Summary(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            cached_tokens=trace.cached_tokens or 0,
            units_encoded=encoded,
            units_reused=sum(len(span.units) for span in planned.plan.spans) - encoded,
            recoveries=sum(t.recoveries for t in traces),
            media_sizes=tuple(planned.media_sizes),
            stage_seconds=trace.stopwatch.seconds,
        )
        log.info(
            "Request %s: %d prompt tokens (%d cached), %d units encoded, %d generated, %.2f s",
            *(request.id, prompt_tokens, summary.cached_tokens, encoded, completion_tokens),
            sum(summary.stage_seconds.values()),
        )
        return summary

    def _sampling(self, request: Request, planned: Planned) -> Sampling:
        options, context = request.options, planned.group.max_model_len
        room = context - len(planned.plan.tokens)
        if options.max_tokens is not None and options.max_tokens > room:
            raise InvalidRequest(
                f"the prompt's {len(planned.plan.tokens)} tokens and {options.max_tokens} more "
                f"pass the maximum context length of {context} tokens (--max-model-len)",
                "max_tokens",
            )
        chosen: dict[str, Any] = self._defaults | options.model_dump(
            include=set(_SAMPLING_DEFAULTS), exclude_none=True
        )
        chosen["top_k"] = max(chosen["top_k"], 0)
        if chosen["top_p"] == 0:  # which OpenAI takes to mean the likeliest token
            chosen |= {"top_p": 1.0, "temperature": 0.0}
        default_length = min(16, room) if isinstance(request.prompt, str) else room
        return Sampling(
            max_tokens=options.max_tokens or default_length,
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            stop_token_ids=() if options.ignore_eos else self._end_tokens,
            logprobs=request.logprobs,
            **chosen,
        )

    def _detokenizer(self, request: Request) -> Detokenizer:
        # Replayed in the next turn, a reply must give the tokens that were generated, or their KV
        # is lost. So it does not start with a space that the template or tokenizer adds anyway.
        tokenizer, template = self.planner.tokenizer, self.planner.template
        is_chat = not isinstance(request.prompt, str)
        drop_space = is_chat and (template.supplies_space or tokenizer.adds_leading_space)
        return Detokenizer(tokenizer, [stop for stop in request.options.stop if stop], drop_space)


def _delta(choice: int, token: decode_pb2.DecodeResponse.Token, detokenizer: Detokenizer) -> Delta:
    finish_reason = _FINISH_REASONS.get(token.finish_reason)
    text = "" if finish_reason == "stop" else detokenizer.push(token.token)
    if detokenizer.stopped:
        finish_reason = "stop"
    if finish_reason:
        text += detokenizer.finish()
    logprob = max(_LEAST_LOGPROB, token.logprob) if token.HasField("logprob") else None
    top = tuple((entry.token, max(_LEAST_LOGPROB, entry.logprob)) for entry in token.top_logprobs)
    return Delta(choice, token.token, text, logprob, top, finish_reason)
