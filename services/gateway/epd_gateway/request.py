"""What the pipeline is asked, whichever API carries it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from epd.errors import InvalidRequest
from epd.models.layout import Detail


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


Media = Image | Video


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


class Lenient(BaseModel):
    """Unknown fields are ignored, and a null is as good as an omitted field."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


StopString = Annotated[str, Field(max_length=1024)]


def _clamped(bias: float) -> float:
    return min(max(bias, -100.0), 100.0)


def _unless_any(seed: int | None) -> int | None:
    return None if seed == -1 else seed


def _parsed(value: Any) -> Any:
    return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value


class JsonSchema(Lenient):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("this type needs `json_schema`")
        return self


class StructuredOutputs(Lenient):
    json_: Annotated[dict[str, Any] | None, BeforeValidator(_parsed)] = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)
    grammar: str | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    disable_additional_properties: Literal[False] = False

    @model_validator(mode="after")
    def _names_one_form(self) -> Self:
        forms = (self.json_, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(form is not None for form in forms) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class Options(Lenient):
    """A sampling field that is omitted comes from the model's generation config."""

    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: Annotated[int | None, Field(ge=-(2**63), lt=2**64), AfterValidator(_unless_any)] = None
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    stop: Annotated[list[StopString], BeforeValidator(as_list)] = Field([], max_length=64)
    stop_token_ids: list[int] = Field([], max_length=1024)
    include_stop_str_in_output: bool = False
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    logit_bias: dict[int, Annotated[float, AfterValidator(_clamped)]] = Field({}, max_length=4096)
    skip_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    cache_salt: str = Field("", max_length=1024)
    mm_processor_kwargs: dict[str, Any] = {}
    media_io_kwargs: dict[str, Any] = {}


class Function(Lenient):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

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


def _as_tool_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class ToolChoice(Lenient):
    type: Literal["none", "auto", "required", "function"] = "function"
    function: Function | None = None


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatOptions(Lenient):
    tools: list[Tool] = Field(default=[], max_length=512)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(default=None, ge=-1, lt=2**31)
    include_reasoning: bool = True

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise InvalidRequest("tools: two tools have one name", "tools")
        if self.tool_choice.type in ("required", "function") and not self.callable:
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
        choice, functions = self.tool_choice, [tool.function for tool in self.tools]
        if choice.type == "function":
            return [f for f in functions if choice.function and f.name == choice.function.name]
        return [] if choice.type == "none" else functions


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

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)
