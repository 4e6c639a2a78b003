"""Calls that are JSON objects."""

import json
from typing import Any

from epd_gateway.request import Function
from epd_gateway.text.calls.format import ArgumentReader, CallFormat
from epd_gateway.text.calls.rules import Rules
from epd_gateway.text.grammar import json_rule


class JsonCalls(CallFormat):
    needs_mapping = False

    def __init__(self, opening_tag: str, closing_tag: str, arguments_key: str) -> None:
        self.opening_tag = opening_tag
        self.closing_tag = closing_tag
        self.footer = f"}}\n{closing_tag}" if closing_tag else "}"
        self._arguments_key = arguments_key

    def header(self, name: str) -> str:
        start = f"{self.opening_tag}\n" if self.opening_tag else ""
        return f'{start}{{"name": {self.spell_arguments(name)}, "{self._arguments_key}": '

    def spell_arguments(self, arguments: Any) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def arguments_rule(self, schema: dict[str, Any], strict: bool, rules: Rules) -> str:
        return json_rule(schema, lenient=not strict)

    def reader(self, function: Function) -> ArgumentReader:
        return _Reader()


TAGGED = JsonCalls("<tool_call>", "</tool_call>", "arguments")
"""Qwen's up to Qwen3, Hermes', and ours for a template that has no format."""
BARE = JsonCalls("", "", "parameters")
"""Llama 3's."""


class _Reader:
    """Has only to find where the object ends."""

    def __init__(self) -> None:
        self.done = False
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def push(self, character: str) -> str:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = character == "\\", character != '"'
        elif character == '"':
            self._in_string = True
        elif character in "{}":
            self._depth += 1 if character == "{" else -1
            self.done = self._depth == 0
        return character
