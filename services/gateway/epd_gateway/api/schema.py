"""The bodies of OpenAI's requests, and how they become the pipeline's."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from epd.errors import InvalidRequest
from epd.plan import MAX_LOGPROBS
from epd_gateway.request import Image, Lenient, Media, Message, Options, Request, Video

Body = TypeVar("Body", bound=BaseModel)

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "skip_special_tokens": (True,),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "prompt_logprobs": (),
    "use_beam_search": (False,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "audio": (),
}
"""Fields that would change the output and are not honoured, with their harmless values."""


def validate(kind: type[Body], data: object) -> Body:
    try:
        return kind.model_validate(data)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])[1:]
        message = error["msg"].removeprefix("Value error, ")
        raise InvalidRequest(f"{path or 'the request'}: {message}", path or None) from None


class MediaUrl(Lenient):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


def _as_media_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class Part(Lenient):
    type: Literal["text", "image_url", "video_url"]
    text: str | None = None
    image_url: Annotated[MediaUrl | None, BeforeValidator(_as_media_url)] = None
    video_url: Annotated[MediaUrl | None, BeforeValidator(_as_media_url)] = None

    @model_validator(mode="after")
    def _has_its_content(self) -> Self:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of this type needs `{self.type}`")
        return self

    def content(self, param: str) -> str | Media:
        if self.type == "video_url" and self.video_url:
            return Video(self.video_url.url, f"{param}.video_url")
        if self.type == "text" or self.image_url is None:
            return self.text or ""
        detail = self.image_url.detail
        return Image(self.image_url.url, "low" if detail == "low" else "high", f"{param}.image_url")


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Role(Lenient):
    role: Literal["system", "developer", "user", "assistant"]

    @property
    def template_role(self) -> str:
        return "system" if self.role == "developer" else self.role


class ChatMessage(Role):
    content: Annotated[list[Part], BeforeValidator(_as_parts)]


class StreamOptions(Lenient):
    include_usage: bool = False


class GenerationBody(Options):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_stats: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name, harmless in _UNSUPPORTED.items():
            if isinstance(data, dict) and data.get(name) not in (None, *harmless):
                raise InvalidRequest(f"{name} is not supported", name)
        return data


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def request(self, id: str) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        messages = tuple(
            Message(
                message.template_role,
                tuple(
                    p.content(f"messages[{i}].content[{j}]") for j, p in enumerate(message.content)
                ),
            )
            for i, message in enumerate(self.messages)
        )
        options = self.model_copy(
            update={"max_tokens": self.max_completion_tokens or self.max_tokens}
        )
        return Request(id, messages, options, self.top_logprobs if self.logprobs else None)


def _only_item(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


class CompletionBody(GenerationBody):
    prompt: Annotated[str, BeforeValidator(_only_item)]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    def request(self, id: str) -> Request:
        return Request(id, self.prompt, self, self.logprobs)
