"""Turns a request's options into what decode is told, with the model's defaults."""

import asyncio
import secrets
from functools import partial
from typing import Any

from blake3 import blake3
from pydantic_core import to_json

from epd.errors import InvalidRequest
from epd.plan import Sampling
from epd_gateway.budget import MemoryBudget
from epd_gateway.planning.defaults import GenerationDefaults
from epd_gateway.planning.planner import Planned, Planner
from epd_gateway.request import Request
from epd_gateway.settings import LimitSettings
from epd_gateway.text.calls.grammar import call_source
from epd_gateway.text.calls.rules import Rules
from epd_gateway.text.compiler import Compiler
from epd_gateway.text.grammar import GrammarSource, output_source
from epd_gateway.text.schemas import Schemas, check_size

_COMPLETION_TOKENS = 16
"""OpenAI's default for /v1/completions."""
_DRAWN_SEED_BITS = 53
"""JavaScript keeps such a number whole."""


class SamplingRules:
    def __init__(
        self,
        defaults: GenerationDefaults,
        planner: Planner,
        limits: LimitSettings,
        budget: MemoryBudget,
    ) -> None:
        self._planner = planner
        self._vocabulary = planner.vocabulary
        self._compiler = Compiler(limits.max_grammar_bytes, budget)
        self._defaults = defaults
        ends = (*defaults.end_tokens, planner.tokenizer.transformers.eos_token_id)
        self._end_tokens = sorted({t for t in ends if t is not None and t < self._vocabulary})

    @property
    def defaults(self) -> dict[str, Any]:
        """All that fills in what a request leaves open, but for the seed."""
        lengths = {"max_tokens": self._defaults.chat_tokens, "limit": self._defaults.most_tokens}
        return {**self._defaults.sampling, **lengths, "ends": self._end_tokens}

    def seed(self, request: Request) -> int:
        """The one that the reply reports. A request's -1 asks for a new one in spite of --seed."""
        if request.own_seed is not None:
            return request.own_seed
        options = request.options
        given = options.seed if "seed" in options.model_fields_set else self._defaults.seed
        return secrets.randbits(_DRAWN_SEED_BITS) if given is None else given

    async def grammar(self, request: Request) -> str:
        """Empty if the output is free."""
        options = request.options
        forms = {
            "tools": request.chat.callable,
            "structured_outputs": options.structured_outputs,
            "response_format": options.response_format.type != "text",
        }
        if not (demand := next((name for name, form in forms.items() if form), None)):
            return ""
        if options.ignore_eos:
            raise InvalidRequest(f"ignore_eos cannot be combined with {demand}", "ignore_eos")
        key = await asyncio.to_thread(_form_key, request, demand, self._compiler.max_bytes)
        return await self._compiler.compile(key, partial(self._source, request))

    def _source(self, request: Request, schemas: Schemas) -> GrammarSource:
        if not request.chat.callable:
            return output_source(request.options, schemas)
        format = self._planner.template.dialect.call_format
        rules = Rules(self._planner.tokenizer.added, schemas.max_bytes)
        return call_source(request, format, rules, schemas, self._end_tokens)

    def sampling(self, request: Request, planned: Planned, grammar: str, seed: int) -> Sampling:
        options = request.options
        chosen: dict[str, Any] = dict(self._defaults.sampling)
        chosen |= options.model_dump(include=set(chosen), exclude_unset=True, exclude_none=True)
        chosen["top_k"] = max(chosen["top_k"], 0)
        if chosen["top_p"] == 0:  # which OpenAI takes to mean the likeliest token
            chosen |= {"top_p": 1.0, "temperature": 0.0}
        ends = () if options.ignore_eos else self._end_tokens
        sampling = Sampling(
            max_tokens=self._max_tokens(request, planned),
            min_tokens=options.min_tokens,
            seed=seed % 2**64,
            logit_bias=options.logit_bias,
            stop_token_ids=tuple(sorted({*ends, *options.stop_token_ids})),
            logprobs=request.logprobs,
            grammar=grammar,
            thinking=self._planner.reasoning.thinking(request, planned.plan.tokens),
            **chosen,
        )
        sampling.check_tokens(self._vocabulary)
        return sampling

    def _max_tokens(self, request: Request, planned: Planned) -> int:
        """The default follows from the gateway's context, and not from what its workers hold."""
        if not request.generates:
            return 1  # the least that is valid: no decode worker will hear of it
        options, group, prompt_len = request.options, planned.group, len(planned.plan.tokens)
        servable = group.max_model_len - prompt_len
        if options.max_tokens is not None and options.max_tokens > servable:
            raise group.exceeded(
                f"you requested {prompt_len + options.max_tokens} tokens: {prompt_len} in the "
                f"prompt and {options.max_tokens} for the output",
                "max_tokens",
            )
        room = self._planner.max_model_len - prompt_len
        limit = min(self._defaults.most_tokens or room, room)
        if options.min_tokens > (most := min(options.max_tokens or servable, limit)):
            raise InvalidRequest(f"min_tokens is more than the limit of {most}", "min_tokens")
        default = (self._defaults.chat_tokens or room) if request.is_chat else _COMPLETION_TOKENS
        return min(options.max_tokens or max(default, options.min_tokens), limit)


def _form_key(request: Request, param: str, max_bytes: int) -> bytes:
    """A digest of all that a request's grammar depends on."""
    chat, options = request.chat, request.options
    choice = chat.tool_choice
    tools = [
        (tool.name, tool.strict, tool.parameters if tool.strict or not choice.is_free else None)
        for tool in chat.callable
    ]
    given = (options.response_format.json_schema, options.structured_outputs)
    forms = [form and list(vars(form).values()) for form in given]
    check_size([tools, forms], param, max_bytes)
    how = (choice.type, choice.is_free, chat.parallel_tool_calls, options.response_format.type)
    return blake3(to_json([tools, forms, how])).digest()


def least_len(request: Request, planned: Planned) -> int:
    """The context that a worker needs for what the request itself asks. A default asks nothing."""
    options = request.options
    return len(planned.plan.tokens) + (options.max_tokens or max(options.min_tokens, 1))
