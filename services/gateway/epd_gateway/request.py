"""What the pipeline is asked and what it answers, whichever API carries them."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from epd.models.family import Detail


@dataclass(frozen=True)
class Image:
    source: str | bytes  # a URL, or the file itself
    detail: Detail
    param: str  # where it is in the request, for errors


@dataclass(frozen=True)
class Video:
    source: str | bytes
    param: str


Media = Image | Video


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Media, ...]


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


class Options(Lenient):
    """A sampling field that is omitted comes from the model's generation config."""

    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    stop: Annotated[list[StopString], BeforeValidator(as_list)] = Field([], max_length=64)
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=1024)
    mm_processor_kwargs: dict[str, Any] = {}
    media_io_kwargs: dict[str, Any] = {}


@dataclass(frozen=True)
class Request:
    id: str
    prompt: str | tuple[Message, ...]
    options: Options
    logprobs: int | None  # how many alternatives come with each token's logprob


FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Delta:
    """One token of one choice."""

    choice: int
    token: int
    text: str
    logprob: float | None
    top_logprobs: tuple[tuple[int, float], ...]
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class Summary:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    units_encoded: int
    units_reused: int
    recoveries: int
    media_sizes: tuple[tuple[int, int], ...]  # width and height, as the model sees each item
    stage_seconds: dict[str, float]
