"""How any object in a request is read: what is respelt, what is refused, and what is ignored."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from epd.errors import InvalidRequest

Model = TypeVar("Model", bound=BaseModel)

Spelling = Callable[[Any], Mapping[str, Any]]
"""From the value of another API's field to ours that mean the same. It may raise ValueError."""

EMPTY: tuple[object, ...] = ("", [], {})


@dataclass(frozen=True)
class Unsupported:
    """A field that would change the output, and is not honoured."""

    harmless: tuple[object, ...] = ()  # the values with which it changes nothing
    instead: str = ""


class FieldError(ValueError):
    """For a validator that sees a whole object to name one field. `complaint` follows its path."""

    def __init__(self, name: str, complaint: str) -> None:
        super().__init__(complaint)
        self.name = name


def renamed(name: str) -> Spelling:
    return lambda value: {name: value}


def within(parent: str, name: str) -> Spelling:
    return lambda value: {parent: {name: value}}


class Lenient(BaseModel):
    """A null is as good as an omitted field, and a field that no table names is ignored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    spellings: ClassVar[Mapping[str, Spelling]] = {}
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}

    @model_validator(mode="before")
    @classmethod
    def _in_our_spelling(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = {name: value for name, value in data.items() if value is not None}
        if cls.spellings:
            cls._respell(fields)
        for name in filter(cls.unsupported.__contains__, fields):
            if fields[name] not in (known := cls.unsupported[name]).harmless:
                hint = f"; use {known.instead}" if known.instead else ""
                raise FieldError(name, f" is not supported{hint}")
        return fields

    @classmethod
    def _respell(cls, fields: dict[str, Any]) -> None:
        pending = deque(filter(cls.spellings.__contains__, fields))
        while pending:
            if (sent := fields.pop(spelling := pending.popleft(), "")) in EMPTY:
                continue
            try:
                meant = cls.spellings[spelling](sent)
            except ValueError as error:
                raise FieldError(spelling, f": {error}") from None
            for name, value in meant.items():
                if value is None:
                    continue
                if not _agree(given := fields.get(name, value), value):
                    raise FieldError(spelling, f" contradicts {name[:64]}; give only one")
                fields[name] = given | value if isinstance(given, dict) else value
                if name in cls.spellings:
                    pending.append(name)


def _agree(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return all(one.get(key, value) == value for key, value in other.items())
    return bool(one == other)


def validate(kind: type[Model], data: object, at: str = "") -> Model:
    """`at` is where `data` is in its request."""
    try:
        return kind.model_validate(data)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
    steps = [step for step in error["loc"] if step != "[key]"]
    if steps[:1] == ["logit_bias"]:  # its keys are the client's text, and no field's name
        steps = steps[:1]
    complaint = f": {error['msg'].removeprefix('Value error, ')}"
    if error["type"] == "model_type":  # pydantic's message names our class
        complaint = ": Input should be an object"
    elif isinstance(cause := error.get("ctx", {}).get("error"), FieldError):
        steps, complaint = [*steps, cause.name], str(cause)
    path = (at + "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps)).strip(".")
    raise InvalidRequest(f"{path or 'the request'}{complaint}", path or None)
