"""Gemma 4's calls: JSON's nesting with bare keys, and strings as they are between two tokens."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from epd_gateway.request import Function
from epd_gateway.text.calls.format import ArgumentReader, CallFormat
from epd_gateway.text.calls.rules import Rules, literal, text_without
from epd_gateway.text.calls.schema import Schema, Shape
from epd_gateway.text.calls.values import ValueRules, either

_QUOTE = '<|"|>'
_BARE_KEY = r"[^\s:,{}\[\]<]([^:,{}\[\]<]*[^\s:,{}\[\]<])?"
_JSON_PUNCTUATION = {":": ": ", ",": ", ", "{": "{", "}": "}", "[": "[", "]": "]"}
_JSON_WORD = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def _spell(value: Any) -> str:
    if isinstance(value, str):
        return f"{_QUOTE}{value}{_QUOTE}"
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(_key(key) + _spell(value[key]) for key in _sorted(value))}}}"
    return json.dumps(value)


def _key(name: str) -> str:
    return f"{name if re.fullmatch(_BARE_KEY, name) else _spell(name)}:"


def _sorted(names: Iterable[str]) -> list[str]:
    """As the template shows a tool's parameters and a past call's arguments."""
    return sorted(names, key=str.lower)


class GemmaCalls(CallFormat):
    opening_tag = "<|tool_call>"
    closing_tag = footer = "<tool_call|>"
    separator = ""
    inner_tags = (_QUOTE,)

    def header(self, name: str) -> str:
        """With the arguments' brace, since one name may be the start of another."""
        return f"{self.opening_tag}call:{name}{{"

    def spell_arguments(self, arguments: Any) -> str:
        return _spell(arguments)[1:]

    def arguments_rule(self, schema: dict[str, Any], strict: bool, rules: Rules) -> str:
        values = _Values(Schema(schema, strict), rules)
        members = either(map(values.members, values.schema.shapes(schema)))
        values.finish()
        return f'({members}) "}}"'

    def reader(self, function: Function) -> ArgumentReader:
        return _Reader()


GEMMA = GemmaCalls()


class _Values(ValueRules):
    comma = ","
    null = '"null" | "None"'  # the template prints it as Python does

    def constant(self, value: Any) -> str:
        return self._spelt(_spell(value))

    def string(self, shape: Shape) -> str:
        text = text_without(_QUOTE, self.schema.text_conditions(shape))
        quote = self.rules.tag(_QUOTE)
        if _QUOTE in self.rules.added_tokens:
            return f"{quote} {self.rules.terminal(text)} {quote}"
        return self.rules.terminal(f"{quote} ({text}) {quote}")

    def key(self, name: str) -> str:
        return self._spelt(_key(name))

    def other_key(self, declared: Collection[str]) -> str:
        if declared:
            taken = either(literal(f"{name}:") for name in declared)
            return self.rules.terminal(f"/{_BARE_KEY}:/ & ~({taken})")
        quoted = self.string(Shape(type="string"))
        return self.rules.rule(f'/{_BARE_KEY}:/ | {quoted} ":"')

    def order(self, names: Iterable[str]) -> list[str]:
        return _sorted(names)

    def _spelt(self, text: str) -> str:
        pieces = (literal(piece) if piece else "" for piece in text.split(_QUOTE))
        return f" {self.rules.tag(_QUOTE)} ".join(pieces)


class _Reader:
    def __init__(self) -> None:
        self.done = False
        self._start = "{"  # which the header has taken
        self._depth = 1
        self._in_string = False
        self._held = ""  # a bare word, or in a string what may be the start of its end

    def push(self, character: str) -> str:
        start, self._start = self._start, ""
        self._held += character
        if self._held.endswith(_QUOTE):
            self._held, self._in_string = "", not self._in_string
            return start + '"'
        if self._in_string:
            cut = next(i for i in range(len(self._held) + 1) if _QUOTE.startswith(self._held[i:]))
            text, self._held = self._held[:cut], self._held[cut:]
            return json.dumps(text, ensure_ascii=False)[1:-1]
        if character not in _JSON_PUNCTUATION:
            return start
        word, self._held = self._held[:-1].strip(), ""
        self._depth += (character == "{") - (character == "}")
        self.done = self._depth == 0
        return start + _word(word, is_key=character == ":") + _JSON_PUNCTUATION[character]


def _word(word: str, is_key: bool) -> str:
    if not is_key and word == "None":
        return "null"
    if not word or (not is_key and _JSON_WORD.fullmatch(word)):
        return word
    return json.dumps(word, ensure_ascii=False)
