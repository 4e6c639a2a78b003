"""The body of /v1/messages, and the chat that it asks for."""

from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from epd.errors import InvalidRequest
from epd_gateway.api.anthropic.content import System, Turn, parts_of
from epd_gateway.api.joining import Joiner
from epd_gateway.api.translation import TranslatedBody, client_tool, joined
from epd_gateway.lenient import EMPTY, Lenient, Unsupported
from epd_gateway.request import (
    MAX_TOOLS,
    Effort,
    JsonSchema,
    Message,
    Request,
    ResponseFormat,
    StopString,
    Tool,
    ToolChoice,
)

_KEEPS_ALL = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
"""The context management that changes nothing."""


class AnthropicToolChoice(Lenient):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Choice(ToolChoice):
    is_single: bool = False


def _as_choice(value: Any) -> _Choice:
    sent = AnthropicToolChoice.model_validate(value)
    kind = {"any": "required", "tool": "function"}.get(sent.type, sent.type)
    fields = {"type": kind, "name": sent.name, "is_single": sent.disable_parallel_tool_use}
    return _Choice.model_validate(fields)


class Thinking(Lenient):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**31)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(JsonSchema):
    type: Literal["json_schema"]


class OutputConfig(Lenient):
    effort: Effort | None = None
    format: OutputFormat | None = None

    unsupported: ClassVar = {"task_budget": Unsupported(EMPTY, "max_tokens")}


class MessagesBody(TranslatedBody):
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: System = Field(default_factory=list)
    stop_sequences: list[StopString] = Field([], max_length=64, fail_fast=True)
    tools: list[Annotated[Tool, client_tool("custom")]] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Annotated[
        _Choice, BeforeValidator(_as_choice, json_schema_input_type=AnthropicToolChoice)
    ] = Field(default_factory=lambda: _Choice(type="auto"))
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where `output_config.format` used to be

    unsupported: ClassVar = {
        **dict.fromkeys(("compaction", "container", "fallbacks"), Unsupported(EMPTY)),
        **dict.fromkeys(
            ("resumption", "thread"),
            Unsupported(EMPTY, "the whole conversation as messages, since this server stores none"),
        ),
        "context_management": Unsupported(({}, {"edits": []}, _KEEPS_ALL)),
        "mcp_servers": Unsupported(EMPTY, "tools that the client runs"),
    }
    own_names: ClassVar = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "thinking_token_budget": "thinking.budget_tokens",
        "include_reasoning": "thinking.display",
        "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
    }

    def requests(self) -> list[Request]:
        form = self.output_config.format or self.output_format
        if self.output_format not in (None, form):
            message = "output_format differs from output_config.format: give only one"
            raise InvalidRequest(message, "output_format")
        options = self.meaning(
            stop=self.stop_sequences or None,
            response_format=form and ResponseFormat(type="json_schema", json_schema=form),
            parallel_tool_calls=False if self.tool_choice.is_single else None,
            **self._thinking_options(),
        )
        changes: dict[str, Any] = {}
        if self.thinking and self.thinking.type != "disabled":
            changes["chat_template_kwargs"] = {"enable_thinking": True} | self.chat_template_kwargs
        chat = self._chat()
        if self._is_prefilled(chat[-1]):
            changes["continue_final_message"] = True
        return [Request(tuple(chat), options, chat=options.model_copy(update=changes))]

    def _thinking_options(self) -> dict[str, Any]:
        if self.thinking is None:
            return {"reasoning_effort": self.output_config.effort}
        if self.thinking.type == "disabled":
            return {"reasoning_effort": "none"}
        return {
            "reasoning_effort": self.output_config.effort,
            "thinking_token_budget": self.thinking.budget_tokens,
            "include_reasoning": False if self.thinking.display == "omitted" else None,
        }

    def _chat(self) -> list[Message]:
        turns = (turn.messages(f"messages[{i}]") for i, turn in enumerate(self.messages))
        chat = joined(chain.from_iterable(turns), Joiner("messages"))
        last = chat[-1]
        is_empty = not (any(last.parts) or last.reasoning or last.tool_calls)
        if last.role == "assistant" and is_empty and len(chat) > 1:
            chat.pop()  # a reply that has yet to begin
        system = parts_of(self.system, "system")
        return [Message("system", system), *chat] if any(system) else chat

    def _is_prefilled(self, last: Message) -> bool:
        """A last message of the assistant's is the start of the reply, unless the request says."""
        says = self.model_fields_set & {"add_generation_prompt", "continue_final_message"}
        return last.role == "assistant" and any(last.parts) and not (last.tool_calls or says)
