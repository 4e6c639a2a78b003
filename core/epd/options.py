"""Declares a field of a settings class as a command-line flag with an `EPD_*` variable."""

import dataclasses
from typing import TypeVar

T = TypeVar("T")


def option(default: T, help: str, *, min: float | None = None, max: float | None = None) -> T:
    return dataclasses.field(default=default, metadata={"help": help, "min": min, "max": max})
