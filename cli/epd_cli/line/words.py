"""Groups a command line's words into flags and their values."""

import enum
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os.path import isdir

_FLAG = re.compile(r"-[-A-Za-z]")  # -1 is a value
_HUB_NAME_OR_PATH = re.compile(r"[\w.-]+/[\w.-]+|(\.{0,2}|~)/[^=+]*")


class Takes(enum.Enum):
    NOTHING = enum.auto()
    ONE = enum.auto()
    SEVERAL = enum.auto()


@dataclass(frozen=True)
class Flag:
    name: str
    """With dashes, as in `--max-model-len`."""
    values: tuple[str, ...] = ()

    def words(self) -> list[str]:
        return [f"{self.name}={value}" for value in self.values] or [self.name]


def dashed(name: str) -> str:
    """What follows a dot is a key in JSON, and keeps its underscores."""
    head, dot, keys = name.partition(".")
    return head.replace("_", "-") + dot + keys


def group(words: Sequence[str], takes: Callable[[str], Takes]) -> tuple[list[str], list[Flag]]:
    """The words that stand alone, and the flags."""
    alone: list[str] = []
    flags: list[Flag] = []
    rest = deque(words)
    while rest:
        word = rest.popleft()
        if word == "--":
            return [*alone, *rest], flags
        if not _FLAG.match(word):
            alone.append(word)
            continue
        name, equals, attached = word.partition("=")
        name, values = dashed(name), [attached] if equals else []
        kind = takes(name)
        if kind is not Takes.NOTHING and not values and rest:
            values.append(rest.popleft())
        while kind is Takes.SEVERAL and rest and not _FLAG.match(rest[0]):
            values.append(rest.popleft())
        flags.append(Flag(name, tuple(values)))
    return alone, flags


def trailing_model(flags: Sequence[Flag]) -> tuple[list[str], list[Flag]]:
    """Takes MODEL back from `--api-key KEY MODEL`, on a line that names no other.

    Only a word with a model's shape will do: a second key must not be printed and fetched as one.
    """
    for index, flag in reversed(list(enumerate(flags))):
        if len(flag.values) > 1:
            *kept, last = flag.values
            if _HUB_NAME_OR_PATH.fullmatch(last) or isdir(last):  # noqa: PTH112 (any word is safe)
                shortened = replace(flag, values=tuple(kept))
                return [last], [*flags[:index], shortened, *flags[index + 1 :]]
    return [], list(flags)
