"""The items of a request's `input`, and how they become a chat's messages."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from epd_gateway.api.chat_schema import CalledFunction, ChatMessage, Parts, contents
from epd_gateway.api.joining import Joiner
from epd_gateway.api.translation import by_type, joined
from epd_gateway.lenient import EMPTY, FieldError, Lenient, Unsupported
from epd_gateway.request import Message, ToolCall

WHOLE_HISTORY = "the whole conversation as input, since this server stores none"

_NO_NAMESPACE = {"namespace": Unsupported(EMPTY)}


class _Text(Lenient):
    text: str


class ReasoningItem(Lenient):
    content: list[_Text] = Field([], fail_fast=True)
    summary: list[_Text] = Field([], fail_fast=True)
    encrypted_content: str = ""

    unsupported: ClassVar = {"text": Unsupported(EMPTY, "content")}

    @model_validator(mode="after")
    def _is_readable(self) -> Self:
        if self.encrypted_content and not self.content:
            raise FieldError("encrypted_content", " is another server's; send the text as content")
        return self

    def whole(self, _: str, join: Joiner) -> Message:
        thought = join("\n", [part.text for part in self.content or self.summary])
        return Message("assistant", (), reasoning=thought or None)


class FunctionCallItem(CalledFunction):
    call_id: str = Field(max_length=256)

    unsupported: ClassVar = _NO_NAMESPACE

    def whole(self, _: str, __: Joiner) -> Message:
        call = ToolCall(self.call_id, self.name, self.arguments)
        return Message("assistant", (), tool_calls=(call,))


class FunctionOutputItem(Lenient):
    call_id: str | None = Field(None, max_length=256)
    name: str | None = Field(None, max_length=256)
    output: Parts

    unsupported: ClassVar = _NO_NAMESPACE

    def whole(self, param: str, _: Joiner) -> Message:
        parts = contents(self.output, f"{param}.output")
        return Message("tool", parts, self.name, tool_call_id=self.call_id)


Item = ChatMessage | ReasoningItem | FunctionCallItem | FunctionOutputItem

_KINDS: dict[str | None, type[Item]] = {
    None: ChatMessage,
    "message": ChatMessage,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": FunctionOutputItem,
}
_STORED = ("item_reference", "compaction")


def _typed(item: Any) -> Any:
    """A reference may leave its type out."""
    is_reference = isinstance(item, dict) and {k for k in item if item[k] is not None} == {"id"}
    return {"type": "item_reference"} if is_reference else item


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


_Item = Annotated[
    Item, by_type(_KINDS, dict.fromkeys(_STORED, f"use {WHOLE_HISTORY}")), BeforeValidator(_typed)
]
Items = Annotated[
    list[_Item],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
]


def chat(items: Sequence[Item]) -> list[Message]:
    """The items of one reply become one message again."""
    turns: list[list[Message]] = []
    join = Joiner("input")
    for index, item in enumerate(items):
        message = item.whole(f"input[{index}]", join)
        if turns and _continues(turns[-1][-1], message):
            turns[-1].append(message)
        else:
            turns.append([message])
    return joined(turns, join)


def _continues(before: Message, message: Message) -> bool:
    """Thinking opens a reply, and two texts in a row are two replies."""
    if not before.role == message.role == "assistant":
        return False
    if message.reasoning:
        return not (before.parts or before.tool_calls)
    return not (before.parts and message.parts)
