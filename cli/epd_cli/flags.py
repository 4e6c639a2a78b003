"""Turns settings classes into flags, and settings back into a child's environment."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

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
    values = {name: value for group in settings for name, value in vars(group).items()}
    return {
        ENV_PREFIX + name.upper(): ",".join(value) if isinstance(value, tuple) else str(value)
        for name, value in values.items()
        if value is not None
    }


def _flag(kind: Any, field: dataclasses.Field[Any]) -> inspect.Parameter:
    flag = typer.Option(
        envvar=ENV_PREFIX + field.name.upper(),
        rich_help_panel=kind.__doc__,
        show_envvar=False,
        **field.metadata,
    )
    repeated = field.type == _STRINGS
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if repeated else field.default,
        annotation=Annotated[list[str] | None if repeated else field.type, flag],
    )


def _value(field: dataclasses.Field[Any], given: Any) -> Any:
    if field.type != _STRINGS:
        return given
    return tuple(item for text in given or () for item in text.replace(",", " ").split())
