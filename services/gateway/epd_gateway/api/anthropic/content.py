"""The messages of Anthropic's API and their blocks, and how they become a chat's."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from epd_gateway.api.chat_schema import INLINE_FILES, ChatMessage, as_parts
from epd_gateway.api.translation import by_type
from epd_gateway.lenient import EMPTY, FieldError, Lenient, Unsupported
from epd_gateway.media.documents import enclosed
from epd_gateway.request import File, Image, Media, Message, ToolCall

SIGNATURE = "unsigned"
"""Of our thinking blocks. Clients do not send back one that has none."""

_HINTS = {
    "file": f"use {INLINE_FILES}",
    "redacted_thinking": "only the server that wrote it can read it",
}
_NO_TOOLSET = {"toolset_name": Unsupported(EMPTY)}
_NO_MEDIA = dict.fromkeys(("source", "image_url"), Unsupported(EMPTY, "a block of its own"))
_NO_TEXT = {"text": Unsupported(EMPTY, "a block of its own")}

_Parts = tuple[str | Media, ...]


def _blocks(kinds: dict[str | None, type[Lenient]]) -> Any:
    """The type of a list of these blocks, for which a string may stand."""
    block = Annotated[Any, by_type(kinds, _HINTS)]
    blocks = Annotated[list[block], Field(fail_fast=True)]
    return Annotated[blocks, BeforeValidator(as_parts, json_schema_input_type=str | blocks)]


def parts_of(blocks: Sequence[Any], param: str) -> _Parts:
    return tuple(p for i, block in enumerate(blocks) for p in block.parts(f"{param}[{i}]"))


class TextBlock(Lenient):
    text: str

    unsupported: ClassVar = _NO_MEDIA

    def parts(self, _: str) -> _Parts:
        return (self.text,)


class Base64Source(Lenient):
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class UrlSource(Lenient):
    url: str


class Transformations(Lenient):
    unsupported: ClassVar = {"oversized_image": Unsupported(("downsize",))}


_SOURCES: dict[str | None, type[Lenient]] = {"base64": Base64Source, "url": UrlSource}


class ImageBlock(Lenient):
    source: Annotated[Base64Source | UrlSource, by_type(_SOURCES, _HINTS)]
    transformations: Transformations | None = None

    unsupported: ClassVar = _NO_TEXT

    def parts(self, param: str) -> _Parts:
        return (Image(self.source.url, "high", f"{param}.source"),)


class TextSource(Lenient):
    data: str


class ContentSource(Lenient):
    content: _blocks({"text": TextBlock, "image": ImageBlock})  # type: ignore[valid-type]


class Citations(Lenient):
    unsupported: ClassVar = {"enabled": Unsupported((False,))}


class DocumentBlock(Lenient):
    source: Annotated[
        Base64Source | UrlSource | TextSource | ContentSource,
        by_type(_SOURCES | {"text": TextSource, "content": ContentSource}, _HINTS),
    ]
    title: str = Field("", max_length=1024)
    context: str = ""
    citations: Citations | None = None

    unsupported: ClassVar = _NO_TEXT

    def parts(self, param: str) -> _Parts:
        source, param = self.source, f"{param}.source"
        context = (f"{self.context}\n",) if self.context else ()
        if isinstance(source, TextSource):
            return *context, *enclosed(self.title, source.data)
        if isinstance(source, ContentSource):
            return *context, *enclosed(self.title, *parts_of(source.content, f"{param}.content"))
        return *context, File(source.url, "high", param, name=self.title)


_SAID: dict[str | None, type[Lenient]] = {
    "text": TextBlock,
    "image": ImageBlock,
    "document": DocumentBlock,
}
System = _blocks({"text": TextBlock})


class ThinkingBlock(Lenient):
    thinking: str
    signature: str = ""

    @model_validator(mode="after")
    def _is_readable(self) -> Self:
        if not self.thinking and self.signature not in ("", SIGNATURE):
            raise FieldError("signature", " is another server's; send the text as thinking")
        return self


class ToolUseBlock(Lenient):
    id: str = Field(max_length=256)
    name: str
    input: dict[str, Any]

    unsupported: ClassVar = _NO_TOOLSET


class ToolResultBlock(Lenient):
    tool_use_id: str = Field(max_length=256)
    content: _blocks(_SAID) = Field(default_factory=list)  # type: ignore[valid-type]
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    unsupported: ClassVar = _NO_TOOLSET | dict.fromkeys(
        ("output", "result", "text"), Unsupported(EMPTY, "content")
    )

    def message(self, param: str) -> Message:
        parts = parts_of(self.content, f"{param}.content")
        if self.is_error or self.status == "failed":  # no template has a place for the flag
            has_text = parts and isinstance(parts[0], str)
            parts = (f"Error: {parts[0]}", *parts[1:]) if has_text else ("Error", *parts)
        return Message("tool", parts, tool_call_id=self.tool_use_id)


_KINDS = _SAID | {
    "thinking": ThinkingBlock,
    "tool_use": ToolUseBlock,
    "tool_result": ToolResultBlock,
}
_ROLES: dict[type, str] = {
    ThinkingBlock: "assistant",
    ToolUseBlock: "assistant",
    ToolResultBlock: "user",
}


class Turn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: _blocks(_KINDS)  # type: ignore[valid-type]

    unsupported: ClassVar = {
        **ChatMessage.unsupported,
        **{
            name: Unsupported(EMPTY, "a block in content")
            for name in ChatMessage.model_fields.keys() - {"role", "content"}
        },
    }

    @model_validator(mode="after")
    def _has_only_its_own_blocks(self) -> Self:
        for index, block in enumerate(self.content):
            if (role := _ROLES.get(type(block), self.role)) != self.role:
                raise FieldError(f"content[{index}]", f" belongs in a message of the role {role}")
        return self

    def messages(self, param: str) -> Iterator[list[Message]]:
        """A chat's, each in pieces. A result is a message of its own there."""
        placed = [(f"{param}.content[{i}]", block) for i, block in enumerate(self.content)]
        if not placed:
            yield [Message(self.role, ())]
        for are_results, run in itertools.groupby(placed, lambda p: type(p[1]) is ToolResultBlock):
            if are_results:
                yield from ([block.message(at)] for at, block in run)
            else:
                yield [self._piece(block, at) for at, block in run]

    def _piece(self, block: Any, param: str) -> Message:
        if isinstance(block, ThinkingBlock):
            return Message(self.role, (), reasoning=block.thinking or None)
        if isinstance(block, ToolUseBlock):
            return Message(self.role, (), tool_calls=(ToolCall(block.id, block.name, block.input),))
        return Message(self.role, block.parts(param))
