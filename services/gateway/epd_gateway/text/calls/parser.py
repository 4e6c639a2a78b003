"""Separates a reply's text from its tool calls as it streams."""

import secrets
from collections.abc import Iterable

from epd_gateway.output import CallDelta
from epd_gateway.request import Function
from epd_gateway.text.calls.format import ArgumentReader, CallFormat


class CallParser:
    """The pieces add up to the same, wherever the text was cut. What is no call stays text."""

    def __init__(self, format: CallFormat, functions: Iterable[Function]) -> None:
        self._format = format
        self._headers = {format.header(function.name): function for function in functions}
        self._held = ""  # may be the start of a header
        self._blank = ""  # comes before that, and goes if a call follows
        self._may_call = True
        self._calls = 0
        self._footer_left = 0
        self._arguments: ArgumentReader | None = None

    @property
    def ended_with_calls(self) -> bool:
        return self._calls > 0 and self._arguments is None

    def push(self, text: str) -> tuple[str, tuple[CallDelta, ...]]:
        content: list[str] = []
        calls: dict[int, CallDelta] = {}
        for character in text:
            index = self._calls - 1
            if self._arguments:
                if piece := self._arguments.push(character):
                    old = calls.get(index, CallDelta(index))
                    calls[index] = CallDelta(index, old.id, old.name, old.arguments + piece)
                if self._arguments.done:
                    self._arguments, self._footer_left = None, len(self._format.footer)
            elif self._footer_left:
                self._footer_left -= 1
            elif function := self._headers.get(self._held + character):
                id_ = f"call_{secrets.token_hex(12)}"
                calls[self._calls] = CallDelta(self._calls, id_, function.name)
                self._calls += 1
                self._held, self._blank, self._arguments = "", "", self._format.reader(function)
            else:
                content.append(self._hold(character))
        return "".join(content), tuple(calls.values())

    def finish(self) -> str:
        return self._blank + self._held if self._held or not self._calls else ""

    def _hold(self, character: str) -> str:
        """Returns the text that can no longer belong to a call."""
        released, self._held = "", self._held + character
        while self._held and not self._starts_header(self._held):
            first, self._held = self._held[0], self._held[1:]
            if first.isspace():
                self._blank += first
            else:
                released, self._blank = released + self._blank + first, ""
                self._may_call = bool(self._format.opening_tag)
        return released

    def _starts_header(self, text: str) -> bool:
        return self._may_call and any(header.startswith(text) for header in self._headers)
