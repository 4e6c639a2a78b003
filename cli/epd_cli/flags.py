"""Turns settings classes into flags, and settings back into a child's environment."""

import contextlib
import dataclasses
import functools
import inspect
import json
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from epd.options import Values

ENV_PREFIX = "EPD_"

_STRINGS = tuple[str, ...]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` a flag for each field of each parameter that is a settings class."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        for name, kind in groups.items():
            flags[name] = kind(
                **{f.name: _value(f, flags.pop(f.name)) for f in dataclasses.fields(kind)}
            )
        command(**flags)

    flat = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.name not in groups]
    flat += [_flag(kind, field) for kind in groups.values() for field in dataclasses.fields(kind)]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def environment(*settings: Any) -> dict[str, str]:
    """Children get their settings this way because, unlike flags, `ps` does not show it."""
    return {
        ENV_PREFIX + field.name.upper(): _text(field, value)
        for group in settings
        for field in dataclasses.fields(group)
        if (value := getattr(group, field.name)) is not None
    }


def _text(field: dataclasses.Field[Any], value: Any) -> str:
    if field.type == Values:
        return json.dumps(value)
    return ",".join(value) if field.type == _STRINGS else str(value)


def _flag(kind: Any, field: dataclasses.Field[Any]) -> inspect.Parameter:
    flag = typer.Option(
        envvar=ENV_PREFIX + field.name.upper(),
        rich_help_panel=kind.__doc__,
        show_envvar=False,
        callback=_keep_whole if field.type == Values else None,
        **field.metadata,
    )
    repeated = field.type in (_STRINGS, Values)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if repeated else field.default,
        annotation=Annotated[list[str] | None if repeated else field.type, flag],
    )


def _keep_whole(
    context: typer.Context, flag: typer.CallbackParam, given: list[str] | None
) -> list[str] | None:
    """Typer has cut the variable at its blanks, so it is read again."""
    source = context.get_parameter_source(str(flag.name))
    if source is None or source.name != "ENVIRONMENT":
        return given
    text = os.environ[str(flag.envvar)]
    with contextlib.suppress(ValueError):
        values = json.loads(text)
        if isinstance(values, list) and all(isinstance(value, str) for value in values):
            return values
    return [text]


def _value(field: dataclasses.Field[Any], given: Any) -> Any:
    if field.type == Values:
        return tuple(filter(None, given or ()))
    if field.type == _STRINGS:
        return tuple(item for text in given or () for item in text.replace(",", " ").split())
    return given
