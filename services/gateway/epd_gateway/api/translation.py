"""What the bodies of the APIs that are translated into a chat have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field, PlainValidator

from epd.errors import InvalidRequest
from epd_gateway.api.joining import Joiner
from epd_gateway.api.schema import ChatBody, GenerationBody
from epd_gateway.lenient import EMPTY, FieldError, Unsupported
from epd_gateway.request import ChatOptions, Function, Message, Tool

_CHAT = "/v1/chat/completions"


class TranslatedBody(GenerationBody, ChatOptions):
    """It has a chat's options beside its API's own fields, and asks for one reply.

    What else a chat takes or refuses is refused, so no field that is added there is lost here.
    """

    max_tokens: int | None = Field(None, ge=1)

    unsupported: ClassVar[Mapping[str, Unsupported]] = {}

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        only_in_chat = {
            name: Unsupported(EMPTY if field.default is None else (*EMPTY, field.default), _CHAT)
            for name, field in ChatBody.model_fields.items()
        }
        refused = only_in_chat | dict(ChatBody.unsupported)
        cls.spellings = {k: v for k, v in ChatBody.spellings.items() if k not in cls.model_fields}
        cls.unsupported = {
            **{name: why for name, why in refused.items() if name not in cls.model_fields},
            "n": Unsupported((1,), _CHAT),
            "return_progress": Unsupported((False,), _CHAT),
            **cls.unsupported,
        }

    def meaning(self, **options: Any) -> Self:
        """With the chat's `options` that its own fields stand for. None sets nothing."""
        meant = {name: value for name, value in options.items() if value is not None}
        for name in sorted(self.model_fields_set.intersection(meant)):
            if getattr(self, name) != meant[name]:
                own = self.own_names[name]
                raise InvalidRequest(f"{own} contradicts {name}; give only one", own)
        return self.model_copy(update=meant)


def by_type(
    kinds: Mapping[str | None, type[BaseModel]],
    hints: Mapping[str, str],
    then: Callable[[Any], Any] = lambda parsed: parsed,
) -> PlainValidator:
    """Reads an object as the model that its `type` names, and refuses any other type by name.

    The key None is for an object without a type. `hints` say why some types are refused.
    """
    known = ", ".join(filter(None, kinds))

    def validate(data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("Input should be an object")
        if not isinstance(kind := data.get("type"), str | None) or kind not in {None, *kinds}:
            hint = hints.get(name := str(kind)[:64], f"use {known}")
            raise FieldError("type", f": {name!r} is not supported; {hint}")
        if kind not in kinds:
            raise FieldError("type", ": Field required")
        return then(kinds[kind].model_validate(data))

    return PlainValidator(validate, json_schema_input_type=reduce(or_, kinds.values()))


class FlatFunction(Function):
    """A tool that the client runs, with the function's fields on the tool itself."""

    unsupported: ClassVar = {
        "allowed_callers": Unsupported((["direct"],)),
        "defer_loading": Unsupported((False,)),
        **dict.fromkeys(("input_examples", "output_schema"), Unsupported(EMPTY, "description")),
    }


def client_tool(kind: str) -> PlainValidator:
    """`kind` is the API's name for a tool that it does not run itself."""
    return by_type({kind: FlatFunction, None: FlatFunction}, {}, lambda f: Tool(function=f))


def joined(turns: Iterable[Sequence[Message]], join: Joiner) -> list[Message]:
    """Makes one message of each turn's pieces: its thoughts, texts and calls."""
    return [
        replace(
            next((piece for piece in pieces if piece.parts), pieces[0]),
            parts=tuple(join("", run) if len(run) > 1 else run[0] for run in _runs(pieces)),
            reasoning=join("\n", [each.reasoning for each in pieces if each.reasoning]) or None,
            tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
        )
        for pieces in turns
    ]


def _runs(pieces: Sequence[Message]) -> list[list[Any]]:
    """Each part alone, but for texts that a call cut apart, which a chat has as one."""
    runs: list[list[Any]] = []
    follows_call = False
    for piece in pieces:
        for part in piece.parts:
            if follows_call and runs and type(runs[-1][0]) is type(part) is str:
                runs[-1].append(part)
            else:
                runs.append([part])
            follows_call = False
        follows_call |= bool(piece.tool_calls)
    return runs
