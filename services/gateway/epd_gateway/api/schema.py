"""The bodies of OpenAI's and vLLM's requests, and how they become the pipeline's."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from epd.errors import InvalidRequest
from epd.plan import MAX_LOGPROBS
from epd_gateway.request import (
    ChatOptions,
    Image,
    Lenient,
    Media,
    Message,
    Options,
    Request,
    ToolCall,
    Video,
)

Body = TypeVar("Body", bound=BaseModel)

_MAX_DETOKENIZED = 1 << 20

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none",),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "structural_tag": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
}
"""Fields that would change the output and are not honoured, with their harmless values."""
_UNSUPPORTED_IN_CHAT = _UNSUPPORTED | {"echo": (False,), "add_special_tokens": (False,)}
_UNSUPPORTED_IN_COMPLETIONS = _UNSUPPORTED | {
    "include_reasoning": (True,),
    "reasoning_effort": (),
    "thinking_token_budget": (),
    "tools": ([],),
}


def validate(kind: type[Body], data: object, at: str = "") -> Body:
    """`at` is where `data` is in its request."""
    try:
        return kind.model_validate(data)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        steps = [step for step in error["loc"] if step != "[key]"]
        if steps[:1] == ["logit_bias"]:  # its keys are the client's text, and no field's name
            steps = steps[:1]
        path = (at + "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps)).strip(".")
        message = error["msg"].removeprefix("Value error, ")
        if error["type"] == "model_type":  # pydantic's message names our class
            message = "Input should be an object"
        raise InvalidRequest(f"{path or 'the request'}: {message}", path or None) from None


class MediaUrl(Lenient):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


def _as_media_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class Part(Lenient):
    type: Literal["text", "refusal", "image_url", "video_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[MediaUrl | None, BeforeValidator(_as_media_url)] = None
    video_url: Annotated[MediaUrl | None, BeforeValidator(_as_media_url)] = None

    @field_validator("type", mode="before")
    @classmethod
    def _is_not_audio(cls, kind: Any) -> Any:
        if kind in ("input_audio", "audio_url", "audio"):
            raise ValueError("audio is not supported; send a transcript as text")
        return kind

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of this type needs `{self.type}`")
        return self

    def content(self, param: str) -> str | Media:
        value: str | MediaUrl = getattr(self, self.type)
        if isinstance(value, str):
            return value
        if self.type == "video_url":
            return Video(value.url, f"{param}.video_url")
        return Image(value.url, "low" if value.detail == "low" else "high", f"{param}.image_url")


def _as_parts(value: Any) -> Any:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _as_arguments(value: Any) -> Any:
    """Arguments that are no JSON, as those of a call that was cut off, are replayed as a string."""
    if not isinstance(value, str):
        return value
    try:
        return from_json(value or "{}", allow_inf_nan=False)
    except ValueError:
        return value


class CalledFunction(Lenient):
    name: str
    arguments: Annotated[Any, BeforeValidator(_as_arguments)] = Field(default_factory=dict)


class Call(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class MessageHead(Lenient):
    """All of a message but its content."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: str | None = Field(None, max_length=256)
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] = Field([], fail_fast=True)
    tool_call_id: str | None = Field(None, max_length=256)
    function_call: None = None
    audio: None = None

    @model_validator(mode="after")
    def _calls_are_the_assistants(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message has tool_calls")
        return self

    def message(self, parts: tuple[str | Media, ...]) -> Message:
        calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        return Message(
            "system" if self.role == "developer" else self.role,
            parts,
            self.name,
            self.reasoning_content or self.reasoning,
            tuple(calls),
            self.tool_call_id,
        )


class ChatMessage(MessageHead):
    content: Annotated[
        list[Part],
        Field(fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[Part]),
    ] = Field(default_factory=list)

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("a message of this role needs `content`")
        return self


def _messages(messages: list[ChatMessage]) -> tuple[Message, ...]:
    return tuple(
        message.message(
            tuple(p.content(f"messages[{i}].content[{j}]") for j, p in enumerate(message.content))
        )
        for i, message in enumerate(messages)
    )


class ModelBody(Lenient):
    model: str | None = None

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = _UNSUPPORTED

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name, harmless in cls.unsupported.items():
            if isinstance(data, dict) and data.get(name) not in (None, *harmless):
                hint = "; use structured_outputs" if name.startswith("guided_") else ""
                raise InvalidRequest(f"{name} is not supported{hint}", name)
        return data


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


class ChatBody(GenerationBody, ChatOptions):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    unsupported = _UNSUPPORTED_IN_CHAT

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = self.max_completion_tokens or self.max_tokens
        options = self.model_copy(update={"max_tokens": limit})
        logprobs = self.top_logprobs if self.logprobs else None
        return [Request(_messages(self.messages), options, logprobs, self)]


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


class CompletionBody(GenerationBody):
    prompt: Annotated[
        list[str | list[int]], PlainValidator(_as_prompts, json_schema_input_type=_AnyPrompt)
    ]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True

    unsupported = _UNSUPPORTED_IN_COMPLETIONS

    def requests(self) -> list[Request]:
        if self.echo and self.logprobs is not None:
            raise InvalidRequest(
                "echo with logprobs is not supported: a prompt's logprobs are not computed", "echo"
            )
        chat = ChatOptions()
        return [
            Request(
                prompt if isinstance(prompt, str) else "",
                self,
                self.logprobs,
                chat,
                token_ids=None if isinstance(prompt, str) else tuple(prompt),
                add_special_tokens=self.add_special_tokens,
                echo=self.echo,
            )
            for prompt in self.prompt
        ]


class TokenizeBody(ModelBody, ChatOptions):
    """Either a prompt or a chat."""

    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[ChatMessage] | None = Field(None, min_length=1)
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    media_io_kwargs: dict[str, Any] = Field(default_factory=dict)
    return_token_strs: bool = False

    def request(self) -> Request:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("give either prompt or messages", "prompt")
        media = self.model_dump(include={"mm_processor_kwargs", "media_io_kwargs"})
        prompt = _messages(self.messages) if self.messages else self.prompt or ""
        special = self.add_special_tokens
        return Request(prompt, validate(Options, media), chat=self, add_special_tokens=special)


class DetokenizeBody(ModelBody):
    tokens: list[int] = Field(max_length=_MAX_DETOKENIZED, fail_fast=True)
