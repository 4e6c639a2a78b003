"""Declares a field of a settings class as a command-line flag with an `EPD_*` variable."""

import dataclasses
from typing import Annotated, TypeVar

T = TypeVar("T")

Values = Annotated[tuple[str, ...], "kept whole"]
"""The values of a flag that takes several, each of which may hold any character.

Its variable holds one value, or a JSON list. A plain `tuple[str, ...]` is cut at commas and blanks.
"""


def option(default: T, help: str, *, min: float | None = None, max: float | None = None) -> T:
    return dataclasses.field(default=default, metadata={"help": help, "min": min, "max": max})
