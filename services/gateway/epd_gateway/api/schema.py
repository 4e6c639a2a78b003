"""The bodies of OpenAI's and vLLM's requests, and how they become the pipeline's."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter

from epd.errors import InvalidRequest
from epd.plan import MAX_LOGPROBS
from epd_gateway.api import spellings as foreign
from epd_gateway.api.chat_schema import ChatMessage, Images, Parts, contents, pictures
from epd_gateway.api.joining import Joiner
from epd_gateway.api.score_schema import ScoreFields
from epd_gateway.lenient import Lenient, validate
from epd_gateway.request import (
    MAX_TOOLS,
    ChatOptions,
    Function,
    Message,
    Options,
    Request,
    Seed,
    ToolChoice,
)

_MAX_DETOKENIZED = 1 << 20


class ModelBody(Lenient):
    model: str | None = None


def _as_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else {"function": value}


class Conversation(ChatOptions):
    """What a chat may have beside its messages, in OpenAI's older spelling or in Ollama's."""

    functions: list[Function] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    function_call: Annotated[ToolChoice | None, BeforeValidator(_as_choice)] = None
    system: Parts = Field(default_factory=list)
    images: Images = Field(default_factory=list)

    def chat(self, sent: list[ChatMessage]) -> tuple[Message, ...]:
        join = Joiner("messages")
        messages = [each.whole(f"messages[{index}]", join) for index, each in enumerate(sent)]
        if self.images:
            users = [index for index, message in enumerate(messages) if message.role == "user"]
            if not users:
                raise InvalidRequest("images need a user's message to belong to", "images")
            last = messages[users[-1]]
            parts = (*pictures(self.images, "images"), *last.parts)
            messages[users[-1]] = replace(last, parts=parts)
        if any(system := contents(self.system, "system")):
            messages.insert(0, Message("system", system))
        return tuple(messages)

    def chat_options(self) -> ChatOptions:
        """`functions` are tools of which a reply calls at most one."""
        choice = self.function_call or self.tool_choice
        if self.function_call and choice.function and not choice.among(self.functions):
            message = "function_call asks for a function that is not in functions"
            raise InvalidRequest(message, "function_call")
        if not self.functions:
            return self
        if self.tools:
            raise InvalidRequest("give either tools or functions", "functions")
        fields = {name: getattr(self, name) for name in ChatOptions.model_fields}
        tools = [{"function": function} for function in self.functions]
        changes = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        return validate(ChatOptions, fields | changes)


class StreamOptions(Lenient):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(ModelBody, Options):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_stats: bool = False
    return_progress: bool = False

    own_names: ClassVar[Mapping[str, str]] = {}
    """What this API calls a chat's fields, for errors."""

    @abstractmethod
    def requests(self) -> list[Request]: ...


class ChatBody(GenerationBody, Conversation, ScoreFields):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    answer_token_ids: list[int] = Field([], min_length=1, fail_fast=True)

    spellings: ClassVar = foreign.CHAT_SPELLINGS
    unsupported: ClassVar = foreign.UNSUPPORTED_IN_CHAT

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        options = self.model_copy(update={"max_tokens": limit})
        logprobs = self.top_logprobs if self.logprobs else None
        messages, scoring = self.chat(self.messages), self.scoring(answer=self.answer_token_ids)
        if limit == self.max_completion_tokens == 0 and not scoring:
            message = "max_completion_tokens must be at least 1, unless the prompt is scored"
            raise InvalidRequest(message, "max_completion_tokens")
        return [Request(messages, options, logprobs, self.chat_options(), scoring=scoring)]


def _as_prompts(value: Any) -> list[str | list[int]]:
    def is_prompt(item: Any) -> bool:
        is_tokens = isinstance(item, list) and all(type(token) is int for token in item)
        return is_tokens or isinstance(item, str)

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise ValueError("Input should be a string, a list of token ids, or a list of either")


_AnyPrompt = str | list[int] | list[str] | list[list[int]]
_SEED: TypeAdapter[int | None] = TypeAdapter(Seed)


def _as_seeds(value: Any) -> int | list[int | None] | None:
    check = _SEED.validate_python
    return list(map(check, value)) if isinstance(value, list) else check(value)


class CompletionBody(GenerationBody, ScoreFields):
    prompt: Annotated[
        list[str | list[int]], PlainValidator(_as_prompts, json_schema_input_type=_AnyPrompt)
    ]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    seed: Annotated[Any, PlainValidator(_as_seeds, json_schema_input_type=int | list[int])] = None
    echo: bool = False
    add_special_tokens: bool = True

    spellings: ClassVar = foreign.COMPLETION_SPELLINGS
    unsupported: ClassVar = foreign.UNSUPPORTED_IN_COMPLETIONS

    def requests(self) -> list[Request]:
        chat, scoring = ChatOptions(), self.scoring(self.logprobs if self.echo else None)
        options, seeds = self, [None] * len(self.prompt)
        if isinstance(self.seed, list):
            options, seeds = self.model_copy(update={"seed": None}), self.seed
        if len(seeds) != len(self.prompt):
            raise InvalidRequest("a list of seeds must have one for each prompt", "seed")
        return [
            Request(
                prompt if isinstance(prompt, str) else "",
                options,
                self.logprobs,
                chat,
                token_ids=None if isinstance(prompt, str) else tuple(prompt),
                add_special_tokens=self.add_special_tokens,
                echo=self.echo,
                scoring=scoring,
                own_seed=seed,
            )
            for prompt, seed in zip(self.prompt, seeds, strict=True)
        ]


class TokenizeBody(ModelBody, Conversation):
    """Either a prompt or a chat."""

    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[ChatMessage] | None = Field(None, min_length=1, fail_fast=True)
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    media_io_kwargs: dict[str, Any] = Field(default_factory=dict)
    return_token_strs: bool = False

    spellings: ClassVar = foreign.CHAT_SPELLINGS
    unsupported: ClassVar = foreign.UNSUPPORTED

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("give either prompt or messages", "prompt")
        media = self.model_dump(include={"mm_processor_kwargs", "media_io_kwargs"})
        for name in ("images", "system"):
            if getattr(self, name) and not self.messages:
                raise InvalidRequest(f"{name} needs messages, and not a prompt", name)
        return Request(
            self.chat(self.messages) if self.messages else self.prompt or "",
            validate(Options, media),
            chat=self.chat_options(),
            add_special_tokens=self.add_special_tokens,
        )


class DetokenizeBody(ModelBody):
    tokens: list[int] = Field(max_length=_MAX_DETOKENIZED, fail_fast=True)
