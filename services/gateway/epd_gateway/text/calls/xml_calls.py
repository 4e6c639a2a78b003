"""Qwen3.5's calls. A string is written as it is and all else as JSON, so only the schema tells."""

import json
from collections.abc import Collection
from typing import Any

from pydantic_core import from_json

from epd_gateway.request import Function
from epd_gateway.text.calls.format import ArgumentReader, CallFormat
from epd_gateway.text.calls.rules import ANY_TEXT, Rules, literal, text_without
from epd_gateway.text.calls.schema import KINDS, Schema, Shape
from epd_gateway.text.calls.values import ValueRules, either, members_rule
from epd_gateway.text.grammar import json_rule

_PARAMETER, _END_OF_VALUE, _END = "<parameter=", "\n</parameter>", "</function>"
_PYTHONS = {"True": "true", "False": "false", "None": "null"}
"""The template prints these as Python does, and so the model may too."""
_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


class XmlCalls(CallFormat):
    opening_tag = "<tool_call>"
    closing_tag = "</tool_call>"
    footer = "\n</tool_call>"

    def header(self, name: str) -> str:
        return f"{self.opening_tag}\n<function={name}>\n"

    def spell_arguments(self, arguments: Any) -> str:
        parameters = (
            f"{_PARAMETER}{k}>\n{_text(v)}{_END_OF_VALUE}\n" for k, v in arguments.items()
        )
        return "".join(parameters) + _END

    def arguments_rule(self, schema: dict[str, Any], strict: bool, rules: Rules) -> str:
        values = _Values(Schema(schema, strict), rules)
        parameters = either(map(values.parameters, values.schema.shapes(schema)))
        values.finish()
        return f"({parameters}) {literal(_END)}"

    def reader(self, function: Function) -> ArgumentReader:
        return _Reader(Schema(function.parameters or {}, strict=False))


XML = XmlCalls()


class _Values(ValueRules):
    """Within a parameter's array or object, the notation is JSON."""

    comma = ", "

    def constant(self, value: Any) -> str:
        return literal(_json(value))

    def string(self, shape: Shape) -> str:
        limits = {"type", "min_length", "max_length", "format"}
        if shape.pattern and self.schema.pattern(shape.pattern):
            limits.add("pattern")
        schema = shape.model_dump(include=limits, by_alias=True, exclude_none=True)
        return self.rules.rule(json_rule(schema, lenient=not self.schema.strict))

    def key(self, name: str) -> str:
        return literal(f"{_json(name)}: ")

    def other_key(self, declared: Collection[str]) -> str:
        return self._other(r'/"[^"\\\x00-\x1f]*": /', [self.key(name) for name in declared])

    def parameters(self, shape: Shape) -> str:
        def opening(name: str) -> str:
            return literal(f"{_PARAMETER}{name}>")

        def other(declared: Collection[str]) -> str:
            key = self._other(f"/{_PARAMETER}[^>\\n]+>/", list(map(opening, declared)))
            return f"{key} {self._parameter(shape.others)}"

        return members_rule(
            shape, self.rules, lambda k, v: f"{opening(k)} {self._parameter(v)}", other, ""
        )

    def _other(self, regex: str, declared: list[str]) -> str:
        return self.rules.terminal(f"{regex} & ~({either(declared)})" if declared else regex)

    def _parameter(self, schema: Any) -> str:
        """Text is one terminal with the tag that ends it, or the lexer would read on past that."""
        end, alternatives = literal(f"{_END_OF_VALUE}\n"), []
        for shape in self.schema.shapes(schema):
            if words := shape.enum or _WORDS.get(shape.type):
                alternatives += [literal(f"\n{_text(word)}{_END_OF_VALUE}\n") for word in words]
            elif shape.type != "string":
                alternatives.append(f'"\\n" ({self.shaped(shape)}) {end}')
            elif (conditions := self.schema.text_conditions(shape)) != [ANY_TEXT]:
                text = text_without(_END_OF_VALUE, [f'("\\n" ({" & ".join(conditions)}))'])
                alternatives.append(self.rules.terminal(f"({text}) {end}"))
            else:  # which takes in every other alternative
                text = text_without(_END_OF_VALUE, [r"/(\n(?s:.*))?/"])
                return self.rules.terminal(f"({text}) {end}")
        return self.rules.rule(either(alternatives))


class _Reader:
    def __init__(self, schema: Schema) -> None:
        self.done = False
        self._schema = schema
        self._objects = [shape for shape in schema.shapes(schema.root) if shape.type == "object"]
        self._line = ""
        self._parameters = 0
        self._value: _Value | None = None

    def push(self, character: str) -> str:
        if self._value:
            piece = self._value.push(character)
            self._value = None if self._value.done else self._value
            return piece
        line, self._line = self._line, "" if character == "\n" else self._line + character
        if self._line.endswith(_END):
            self.done = True
            return "}" if self._parameters else "{}"
        if character != "\n" or not line.startswith(_PARAMETER):
            return ""
        name = line.removeprefix(_PARAMETER).removesuffix(">")
        self._value = _Value(self._kinds(name))
        self._parameters += 1
        return f"{'{' if self._parameters == 1 else ', '}{_json(name)}: "

    def _kinds(self, name: str) -> set[str]:
        schemas = [(shape.properties or {}).get(name, shape.others) for shape in self._objects]
        kinds = {shape.type for schema in schemas for shape in self._schema.shapes(schema)}
        return kinds or set(KINDS.values())


class _Value:
    """A string streams as soon as it can be nothing else. Other values come whole."""

    def __init__(self, kinds: set[str]) -> None:
        self.done = False
        self._kinds = kinds | {"integer"} if "number" in kinds else kinds
        self._held = "\n"  # before the value, and also the start of the end of an empty one
        self._streams = False

    def push(self, character: str) -> str:
        self._held += character
        if self._held.endswith(_END_OF_VALUE):
            self.done, text = True, self._held.removesuffix(_END_OF_VALUE)
            return _json(text)[1:] if self._streams else self._typed(text[1:])
        if self._kinds - {"null"} != {"string"}:
            return ""
        cut = self._held.rfind("\n")
        if cut < 0 or not _END_OF_VALUE.startswith(self._held[cut:]):
            cut = len(self._held)
        text = self._held[:cut]
        if self._streams:
            self._held = self._held[cut:]
            return _json(text)[1:-1]
        if any(word.startswith(text.strip()) for word in _WORDS["null"]):
            return ""
        self._held, self._streams = self._held[cut:], True
        return _json(text[1:])[:-1]

    def _typed(self, text: str) -> str:
        spelt = _PYTHONS.get(text.strip(), text.strip())
        try:
            kind = KINDS[type(from_json(spelt, allow_inf_nan=False))]
        except ValueError:
            return _json(text)
        is_text = "string" in self._kinds and (kind == "string" or kind not in self._kinds)
        return _json(text) if is_text else spelt
