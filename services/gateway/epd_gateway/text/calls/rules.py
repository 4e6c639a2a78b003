"""Collects the rules of a Lark grammar."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence

from epd_gateway.text.schemas import too_large

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def text_without(delimiter: str, conditions: Sequence[str]) -> str:
    """A terminal's body. `conditions` are others that it must match too."""
    return " & ".join([*conditions, f"~({ANY_TEXT} {literal(delimiter)} {ANY_TEXT})"])


class Rules:
    def __init__(self, added_tokens: Mapping[str, int], max_bytes: int) -> None:
        self.added_tokens = added_tokens
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count = 0
        self._max_bytes = max_bytes
        self._bytes = 0

    def tag(self, tag: str) -> str:
        """To llguidance, an added token is not text."""
        if tag in self.added_tokens:
            return f"<[{self.added_tokens[tag]}]>"
        return literal(tag) if tag else ""

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self.charge(len(body))
        self.lines.append(f"{name}: {body}")

    def charge(self, size: int) -> None:
        """References can make a small schema into a large grammar, so the limit holds early."""
        self._bytes += size
        if self._bytes > self._max_bytes:
            raise too_large("tools", self._max_bytes)

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """After an error the rules made meanwhile go, since they may name some that never came."""
        lines, names = len(self.lines), len(self._names)
        try:
            yield
        except Exception:
            del self.lines[lines:]
            while len(self._names) > names:
                self._names.popitem()
            raise

    def _named(self, prefix: str, body: str) -> str:
        if (key := prefix + body) in self._names:
            self.charge(1)
        else:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key], body)
        return self._names[key]
