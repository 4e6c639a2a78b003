"""Groups a command line's words into flags and their values."""

import enum
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from os.path import isdir

from epd_cli.line.vllm_flags import SHORT

_FLAG = re.compile(r"-[-A-Za-z]")  # -1 is a value
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)([kmgtKMGT])")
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

    @property
    def switch(self) -> str:
        """The name that `--x` and `--no-x` share."""
        return re.sub("^--no-", "--", self.name)

    @property
    def opposite(self) -> "Flag":
        return Flag(f"--no-{self.name[2:]}" if self.name == self.switch else self.switch)

    def words(self) -> list[str]:
        return [f"{self.name}={value}" for value in self.values] or [self.name]


def long_form(name: str) -> str:
    """What follows a dot is a key in JSON, and keeps its underscores."""
    head, dot, keys = name.partition(".")
    head = head.replace("_", "-")
    return SHORT.get(head, head) + dot + keys


def sized(word: str) -> str:
    """32k is 32,000 and 32K is 32,768, as in vLLM. Any other word stays as it is."""
    if not (size := _SIZE.fullmatch(word)):
        return word
    unit = (1024 if size[2].isupper() else 1000) ** ("kmgt".index(size[2].lower()) + 1)
    return str(int(Decimal(size[1]) * unit))


def group(
    words: Sequence[str], takes: Callable[[str], Takes | None]
) -> tuple[list[str], list[Flag]]:
    """The words that stand alone, and the flags. `takes` gives None for a name that is no flag.

    A flag is never another's value: `--api-key $UNSET --port 80` must not make two keys of them.
    """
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
        name, values = _split(word)
        kind = takes(name) or Takes.NOTHING
        if kind is not Takes.NOTHING and not values and rest and not takes(_split(rest[0])[0]):
            values.append(rest.popleft())
        while kind is Takes.SEVERAL and rest and not _FLAG.match(rest[0]):
            values.append(rest.popleft())
        flags.append(Flag(name, tuple(values)))
    return alone, flags


def _split(word: str) -> tuple[str, list[str]]:
    """A flag's name, and the value that is attached to it, as in `--port=80` and `-O3`."""
    name, equals, attached = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
    return long_form(name), [attached] if equals else []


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
