"""A chat's messages and their parts as clients write them, and how they become the pipeline's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from epd_gateway.api.joining import Joiner
from epd_gateway.api.spellings import MEDIA_ELSEWHERE
from epd_gateway.lenient import EMPTY, FieldError, Lenient, Unsupported, renamed
from epd_gateway.request import File, Image, Media, Message, ToolCall, Video

Detail = Literal["auto", "low", "high", "original"]

INLINE_FILES = "the file itself or its URL, since this server stores none"

_SIZING = (
    *("min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"),
    *("fps", "nframes", "num_frames", "min_frames", "max_frames", "video_start", "video_end"),
    *("min_dynamic_patch", "max_dynamic_patch", "max_image_tokens", "max_tokens_per_frame"),
    *("max_slice_nums", "max_soft_tokens", "pages"),
)
"""On a part these are its own `mm_processor_kwargs`, which the model then takes or refuses."""
_HOLDERS = {
    "text": ("text",),
    "input_text": ("text",),
    "output_text": ("text",),
    "refusal": ("refusal",),
    "thinking": ("thinking", "text"),
    "reasoning": ("thinking", "text"),
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "video_url": ("video_url",),
    "file": ("file",),
    "input_file": ("file_data", "file_url"),
}
"""The fields in which each type of part may have its content."""
_FILES = ("file", "file_data", "file_url")
_CONTENTS = ("image_url", "video_url", *_FILES, "thinking", "refusal", "text")
_URL = re.compile(r"\s{0,64}[a-z]{1,8}:", re.IGNORECASE)


class _Sized(Lenient):
    model_config = ConfigDict(extra="allow")

    @property
    def sizing(self) -> dict[str, Any]:
        extra = self.model_extra
        return {name: extra[name] for name in _SIZING if name in extra} if extra else {}


class MediaUrl(_Sized):
    url: str
    detail: Detail = "auto"


def _as_media_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


def _as_url(file: str) -> str:
    return file if _URL.match(file) else f"data:;base64,{file}"


class _FileFields(_Sized):
    """The Responses API has them on the part, and a chat in the part's `file`."""

    file_data: str | None = None
    file_url: str | None = None
    filename: str = Field("", max_length=1024)

    def _lack(self, message: str) -> ValueError:
        """For a part without content. Beside content, an id is only a client's own note."""
        if "file_id" in (self.model_extra or ()):
            return FieldError("file_id", f" is not supported; use {INLINE_FILES}")
        return ValueError(message)


class AttachedFile(_FileFields):
    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.file_data is None) == (self.file_url is None):
            raise self._lack("give either file_data or file_url")
        return self


class Part(_FileFields):
    type: Literal[*_HOLDERS]  # type: ignore[valid-type]
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    image_url: Annotated[MediaUrl | None, BeforeValidator(_as_media_url)] = None
    video_url: Annotated[MediaUrl | None, BeforeValidator(_as_media_url)] = None
    file: Annotated[AttachedFile | None, BeforeValidator(lambda file: file or None)] = None
    detail: Detail = "auto"

    spellings: ClassVar = {"reasoning": renamed("thinking")}
    unsupported: ClassVar = dict.fromkeys(
        ("audio_url", "input_audio", "image", "images", "image_embeds", "video"),
        Unsupported(EMPTY),
    )

    @model_validator(mode="wrap")
    @classmethod
    def _typed(cls, data: Any, validate: Any) -> Any:
        """Before any field is refused, since the type says best what the client meant."""
        kind = data.get("type") if isinstance(data, dict) else "text"
        if kind in ("input_audio", "audio_url", "audio"):
            raise FieldError("type", ": audio is not supported; send a transcript as text")
        if kind is None:
            kind = next((name for name in _CONTENTS if data.get(name) is not None), None)
            return validate(data | {"type": kind})
        return validate(data if isinstance(kind, str) and kind in _HOLDERS else {"type": kind})

    @model_validator(mode="after")
    def _has_only_its_content(self) -> Self:
        if (holder := self._holder) is None:
            raise self._lack(f"a part of this type needs `{_HOLDERS[self.type][0]}`")
        for name in self.model_fields_set.intersection(_CONTENTS) - {holder}:
            other = getattr(self, name)
            if other.url if isinstance(other, MediaUrl) else other:
                raise FieldError(name, f" needs a part of its own, apart from this {self.type}")
        return self

    @property
    def _holder(self) -> str | None:
        return next((name for name in _HOLDERS[self.type] if getattr(self, name) is not None), None)

    @property
    def is_thought(self) -> bool:
        return self.type in ("thinking", "reasoning")

    def content(self, param: str) -> str | Media:
        if self._holder in _FILES:
            return self._file(f"{param}.{self._holder}")
        value: str | MediaUrl = getattr(self, self._holder or "")
        if isinstance(value, str):
            return value
        kwargs = self.sizing | value.sizing
        if self.type == "video_url":
            return Video(value.url, f"{param}.video_url", kwargs)
        detail = self.detail if value.detail == "auto" else value.detail
        return Image(value.url, "low" if detail == "low" else "high", f"{param}.image_url", kwargs)

    def _file(self, param: str) -> File:
        file = self.file or self
        url, kwargs = file.file_url or _as_url(file.file_data or ""), self.sizing | file.sizing
        return File(url, "low" if self.detail == "low" else "high", param, kwargs, file.filename)


def as_parts(value: Any) -> Any:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list):
        return parts
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


Parts = Annotated[
    list[Part],
    Field(fail_fast=True),
    BeforeValidator(as_parts, json_schema_input_type=str | list[Part]),
]
Images = Annotated[list[str], Field(fail_fast=True)]
"""Ollama's: each is a file in base64. A URL is taken too."""


def contents(parts: Sequence[Part], param: str) -> tuple[str | Media, ...]:
    return tuple(part.content(f"{param}[{index}]") for index, part in enumerate(parts))


def pictures(images: Images, param: str) -> tuple[Image, ...]:
    urls = map(_as_url, images)
    return tuple(Image(url, "high", f"{param}[{index}]") for index, url in enumerate(urls))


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

    spellings: ClassVar = dict.fromkeys(("args", "input", "parameters"), renamed("arguments"))


class Call(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class MessageHead(Lenient):
    """All of a message but its content."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    name: str | None = Field(None, max_length=256)
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: list[Call] = Field([], fail_fast=True)
    tool_call_id: str | None = Field(None, max_length=256)
    function_call: CalledFunction | None = None
    audio: None = None

    spellings: ClassVar = {"tool_name": renamed("name")}
    unsupported: ClassVar = MEDIA_ELSEWHERE | {
        "tools": Unsupported(EMPTY, "the request's tools"),
        **dict.fromkeys(("prefix", "partial"), Unsupported((False,), "continue_final_message")),
    }

    @model_validator(mode="after")
    def _calls_are_the_assistants(self) -> Self:
        if (self.tool_calls or self.function_call) and self.role != "assistant":
            raise ValueError("only an assistant's message has tool_calls or a function_call")
        return self

    def message(self, parts: tuple[str | Media, ...]) -> Message:
        calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        if (call := self.function_call) and not calls:  # some clients repeat a tool call there
            calls = [ToolCall("", call.name, call.arguments)]
        return Message(
            {"developer": "system", "function": "tool"}.get(self.role, self.role),
            parts,
            self.name,
            self.reasoning_content or self.reasoning or self.thinking,
            tuple(calls),
            self.tool_call_id,
        )


class ChatMessage(MessageHead):
    content: Parts = Field(default_factory=list)
    images: Images = Field(default_factory=list)
    refusal: str = ""

    @model_validator(mode="before")
    @classmethod
    def _has_no_other_parts(cls, data: Any) -> Any:
        """A web page's messages may repeat their text in `parts`, which is harmless."""
        if isinstance(data, dict) and (parts := data.get("parts")):
            repeats = data.get("content") and isinstance(parts, list) and all(map(_is_text, parts))
            if not repeats:
                raise FieldError("parts", " is not supported; use content")
        return data

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        may_be_empty = self.role in ("assistant", "function") or self.images
        if not may_be_empty and "content" not in self.model_fields_set:
            raise ValueError("a message of this role needs `content`")
        return self

    def whole(self, param: str, join: Joiner) -> Message:
        said: list[str | Media] = [*pictures(self.images, f"{param}.images")]
        thoughts = []
        for part, content in zip(
            self.content, contents(self.content, f"{param}.content"), strict=True
        ):
            if part.is_thought and self.role == "assistant":
                thoughts.append(str(content))
            else:
                said.append(content)
        message = self.message((*said, self.refusal) if self.refusal else tuple(said))
        thought = join("\n", thoughts)
        if thought in ("", message.reasoning):
            return message
        reasoning = join("\n", [message.reasoning, thought]) if message.reasoning else thought
        return replace(message, reasoning=reasoning, reasoning_is_content=True)


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("text", "step-start")
