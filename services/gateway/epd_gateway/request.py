"""What the pipeline is asked, whichever API carries it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from epd.errors import InvalidRequest
from epd.models.layout import Detail
from epd_gateway.lenient import EMPTY, FieldError, Lenient, Unsupported, renamed, within

MAX_TOOLS = 512
_MAX_BIASES = 4096


@dataclass(frozen=True)
class Image:
    source: str | bytes  # a URL, or the file itself
    detail: Detail
    param: str  # where it is in the request, for errors
    kwargs: Mapping[str, Any] = field(default_factory=dict)  # `mm_processor_kwargs`, for it alone


@dataclass(frozen=True)
class Video:
    source: str | bytes
    param: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class File:
    """An attachment. The pipeline first reads it, and puts what it holds in its place."""

    source: str  # a URL
    detail: Detail
    param: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""


Media = Image | Video | File


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Any


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Media, ...]
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    reasoning_is_content: bool = False  # so it is text to a template that shows no reasoning


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


StopString = Annotated[str, Field(max_length=1024)]


def _clamped(bias: float) -> float:
    return min(max(bias, -100.0), 100.0)


Bias = Annotated[float, AfterValidator(_clamped)]


def _few_biases(biases: Any) -> Any:
    """pydantic would check every entry, and describe each bad one, before it counted them."""
    if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
        raise ValueError(f"at most {_MAX_BIASES} tokens may have a bias")
    return biases


def _unless_any(seed: int | None) -> int | None:
    return None if seed == -1 else seed


Seed = Annotated[int | None, Field(ge=-(2**63), lt=2**64), AfterValidator(_unless_any)]


def _parsed(value: Any) -> Any:
    return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value


class JsonSchema(Lenient):
    schema_: Annotated[dict[str, Any], BeforeValidator(_parsed)] = Field(alias="schema")
    strict: bool = True


class ResponseFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    spellings: ClassVar = dict.fromkeys(
        ("schema", "response_schema", "value"), within("json_schema", "schema")
    )
    unsupported: ClassVar = dict.fromkeys(
        ("grammar", "regex"), Unsupported(EMPTY, "structured_outputs")
    )

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("this type needs `json_schema`")
        if self.type == "text" and self.json_schema is not None:
            raise FieldError("type", " must be json_schema for a schema to hold")
        return self


class StructuredOutputs(Lenient):
    json_: Annotated[dict[str, Any] | None, BeforeValidator(_parsed)] = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: Literal[False] = False

    unsupported: ClassVar = {"structural_tag": Unsupported()}

    @model_validator(mode="after")
    def _names_one_form(self) -> Self:
        forms = (self.json_, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(form is not None for form in forms) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class PredictedText(Lenient):
    type: Literal["text"] = "text"
    text: str


def _as_texts(value: Any) -> Any:
    return [{"text": value}] if isinstance(value, str) else value


def _as_prediction(value: Any) -> Any:
    return {"content": value} if isinstance(value, str) else value


class PredictedOutput(Lenient):
    type: Literal["content"] = "content"
    content: Annotated[
        list[PredictedText],
        Field(fail_fast=True),
        BeforeValidator(_as_texts, json_schema_input_type=str | list[PredictedText]),
    ]


class Options(Lenient):
    """A sampling field that is omitted comes from the model's generation config."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: Seed = None
    system_fingerprint: str = Field("", max_length=128)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    stop: Annotated[list[StopString], BeforeValidator(_as_list)] = Field(
        [], max_length=64, fail_fast=True
    )
    stop_token_ids: list[int] = Field([], max_length=1024, fail_fast=True)
    include_stop_str_in_output: bool = False
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    logit_bias: Annotated[dict[int, Bias], BeforeValidator(_few_biases)] = Field({})
    skip_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    prediction: Annotated[PredictedOutput | None, BeforeValidator(_as_prediction)] = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    cache_salt: str = Field("", max_length=1024)
    mm_processor_kwargs: dict[str, Any] = Field({})
    media_io_kwargs: dict[str, Any] = Field({})


class Function(Lenient):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    spellings: ClassVar = dict.fromkeys(("input_schema", "inputSchema"), renamed("parameters"))

    @field_validator("parameters")
    @classmethod
    def _is_an_object(cls, schema: dict[str, Any]) -> dict[str, Any]:
        if schema.get("type", "object") != "object":
            raise ValueError("the type of the parameters must be 'object'")
        return schema

    def description_json(self) -> dict[str, Any]:
        """What the model is told."""
        return self.model_dump(exclude={"strict"}, exclude_none=True)


class Tool(Lenient):
    type: Literal["function"] = "function"
    function: Function

    # Anthropic's API and OpenAI's Responses have these on the tool itself.
    spellings: ClassVar = {
        name: within("function", name)
        for name in ("name", "description", "parameters", "input_schema", "strict")
    }


def as_tool_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class AllowedTools(Lenient):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ToolChoice(Lenient):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    spellings: ClassVar = {"name": within("function", "name")}
    unsupported: ClassVar = {
        "disable_parallel_tool_use": Unsupported((False,), "parallel_tool_calls")
    }

    @property
    def is_free(self) -> bool:
        """Whether the reply may do without a call."""
        return (self.allowed_tools.mode if self.allowed_tools else self.type) in ("none", "auto")

    def among(self, functions: Sequence[Function]) -> list[Function]:
        """Those that the reply may call."""
        if self.type == "function":
            names = {self.function.name} if self.function else set()
        elif self.allowed_tools:
            names = {tool.function.name for tool in self.allowed_tools.tools}
        else:
            return list(functions) if self.type in ("auto", "required") else []
        return [function for function in functions if function.name in names]


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatOptions(Lenient):
    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_tool_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(default=None, ge=-1, lt=2**31)
    include_reasoning: bool = True

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise InvalidRequest("tools: two tools have one name", "tools")
        if not self.tool_choice.is_free and not self.callable:
            raise InvalidRequest("tool_choice asks for a tool that is not in tools", "tool_choice")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest(
                "continue_final_message and add_generation_prompt cannot both be true",
                "continue_final_message",
            )
        return self

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """What `reasoning_effort` means to a template, unless the request says otherwise."""
        implied: dict[str, Any] = {}
        if self.reasoning_effort == "none":
            implied = {"enable_thinking": False}
        elif self.reasoning_effort:
            implied = {"enable_thinking": True, "reasoning_effort": self.reasoning_effort}
        return implied | self.chat_template_kwargs

    @property
    def callable(self) -> list[Function]:
        """The tools that the reply may call."""
        return self.tool_choice.among([tool.function for tool in self.tools])


@dataclass(frozen=True)
class ScoreRequest:
    """Asks for the logprobs of a prompt's own tokens."""

    top: int  # how many alternatives come with each
    start: int  # the first token to score, counted from the end if negative
    answer: tuple[int, ...] = ()  # tokens that follow the prompt, in place of any output


@dataclass(frozen=True)
class Request:
    """One prompt, and how to go on from it."""

    prompt: str | tuple[Message, ...]
    options: Options
    logprobs: int | None = None  # how many alternatives come with each token's logprob
    chat: ChatOptions = field(default_factory=ChatOptions)
    token_ids: tuple[int, ...] | None = None  # the prompt, where it came tokenised
    add_special_tokens: bool = True
    echo: bool = False
    scoring: ScoreRequest | None = None
    own_seed: int | None = None  # where each prompt of a list was given one

    def __post_init__(self) -> None:
        if self.options.max_tokens != 0:
            return
        if not (self.scoring or self.echo):
            message = "max_tokens must be at least 1, unless the prompt is scored or echoed"
            raise InvalidRequest(message, "max_tokens")
        if self.options.min_tokens:
            raise InvalidRequest("min_tokens is more than the limit of 0", "min_tokens")

    @property
    def generates(self) -> bool:
        return self.options.max_tokens != 0 and not (self.scoring and self.scoring.answer)

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)
