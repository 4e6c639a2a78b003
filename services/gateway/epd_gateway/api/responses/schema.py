"""The body of /v1/responses, and the chat that it asks for."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from epd.plan import MAX_LOGPROBS
from epd_gateway.api.responses import items
from epd_gateway.api.translation import TranslatedBody, by_type, client_tool
from epd_gateway.lenient import EMPTY, Lenient, Unsupported, within
from epd_gateway.request import (
    MAX_TOOLS,
    Effort,
    JsonSchema,
    Message,
    Request,
    ResponseFormat,
    Tool,
    ToolChoice,
    as_tool_choice,
)

_LOGPROBS = "message.output_text.logprobs"


class ResponsesToolChoice(ToolChoice):
    spellings: ClassVar = {
        "name": within("function", "name"),
        **{name: within("allowed_tools", name) for name in ("mode", "tools")},
    }

    def flat(self) -> str | dict[str, Any]:
        if self.type == "function" and self.function:
            return {"type": "function", "name": self.function.name}
        if allowed := self.allowed_tools:
            tools = [{"type": "function", "name": tool.function.name} for tool in allowed.tools]
            return {"type": "allowed_tools", "mode": allowed.mode, "tools": tools}
        return self.type


class PlainFormat(Lenient):
    type: Literal["text", "json_object"]

    unsupported: ClassVar = dict.fromkeys(
        ("schema", "json_schema"), Unsupported(EMPTY, "the type json_schema")
    )

    def response_format(self) -> ResponseFormat:
        return ResponseFormat(type=self.type)


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]
    name: str = "response"

    def response_format(self) -> ResponseFormat:
        return ResponseFormat(type=self.type, json_schema=self)


_FORMATS: dict[str | None, type[Lenient]] = {
    "text": PlainFormat,
    "json_object": PlainFormat,
    "json_schema": SchemaFormat,
}


class TextOptions(Lenient):
    format: Annotated[PlainFormat | SchemaFormat | None, by_type(_FORMATS, {})] = None

    unsupported: ClassVar = {"verbosity": Unsupported(("medium",))}


class ReasoningOptions(Lenient):
    """A reply has all of its reasoning, so there is no use for `summary`."""

    effort: Effort | None = None

    unsupported: ClassVar = {
        "context": Unsupported(("auto",), "chat_template_kwargs, if the template has a switch"),
        "mode": Unsupported(("standard",)),
        "experimental": Unsupported(EMPTY),
        **dict.fromkeys(("enabled", "exclude", "max_tokens"), Unsupported(instead="effort")),
    }


class PromptCacheOptions(Lenient):
    unsupported: ClassVar = {"prewarm": Unsupported((False,))}


def _is_small(metadata: dict[str, Any]) -> dict[str, Any]:
    """Within OpenAI's limits, since a reply repeats it."""
    pairs = (len(k) <= 64 and isinstance(v, str) and len(v) <= 512 for k, v in metadata.items())
    if len(metadata) > 16 or not all(pairs):
        raise ValueError("at most 16 keys of 64 characters may each have a string of 512")
    return metadata


class ResponsesBody(TranslatedBody):
    input: items.Items
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Annotated[Tool, client_tool("function")]] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[ResponsesToolChoice, BeforeValidator(as_tool_choice)] = Field(
        default_factory=lambda: ResponsesToolChoice(type="auto")
    )
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: Annotated[dict[str, Any], AfterValidator(_is_small)] = Field({})
    prompt_cache_options: PromptCacheOptions | None = None

    unsupported: ClassVar = {
        **dict.fromkeys(
            ("previous_response_id", "conversation", "prompt", "context_management"),
            Unsupported(EMPTY, items.WHOLE_HISTORY),
        ),
        "background": Unsupported((False,), "stream, since this server stores no response"),
        "truncation": Unsupported(("disabled",), "an input that fits the context"),
        "image": Unsupported(({}, *({"context_compression": v} for v in ("auto", "disabled")))),
        "logprobs": Unsupported((False,), f"include with {_LOGPROBS}"),
        "messages": Unsupported(EMPTY, "input"),
        "personality": Unsupported(EMPTY, "instructions"),
        "system": Unsupported(EMPTY, "instructions"),
    }
    own_names: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or _LOGPROBS in self.include

    def requests(self) -> list[Request]:
        options = self.meaning(
            max_tokens=self.max_output_tokens,
            response_format=self.text.format and self.text.format.response_format(),
            reasoning_effort=self.reasoning.effort,
        )
        system = [Message("system", (self.instructions,))] if self.instructions else []
        logprobs = self.top_logprobs if self.wants_logprobs else None
        return [Request((*system, *items.chat(self.input)), options, logprobs, options)]
