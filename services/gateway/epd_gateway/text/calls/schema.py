"""Reads a JSON schema, for the formats whose arguments are not JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError
from pydantic.alias_generators import to_camel

from epd_gateway.text.calls.rules import ANY_TEXT

KINDS: dict[type, str] = {
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_HOUR = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[!#-;=?-\[\]_a-z~]*",
}
_REGEX_ATOMS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_BEYOND_AUTOMATA = re.compile(r"\(\?<?[=!]|\\[1-9bBk]|[$^]")
_UNENFORCEABLE = {
    *("not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties"),
}


class Unenforceable(Exception):
    """Says which part of a strict schema no grammar can hold."""


class Shape(BaseModel):
    """One of the forms that a schema allows. It has one type."""

    model_config = ConfigDict(alias_generator=to_camel, frozen=True, strict=True)

    type: str
    enum: list[Any] | None = None
    properties: dict[str, Any] | None = None
    required: list[str] = []
    additional_properties: Any = None
    items: Any = True
    prefix_items: list[Any] = []
    min_items: NonNegativeInt = 0
    max_items: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0
    max_length: NonNegativeInt | None = None
    pattern: str | None = None
    format: str | None = None
    minimum: int | float | None = None
    maximum: int | float | None = None
    exclusive_minimum: int | float | None = None
    exclusive_maximum: int | float | None = None
    multiple_of: int | float | None = None

    @property
    def others(self) -> Any:
        """The schema of undeclared properties. An object that declares some invents no others."""
        if self.additional_properties is None:
            return self.properties is None
        return self.additional_properties


_KEYWORDS = {*map(to_camel, Shape.model_fields), "const", "$ref", "allOf", "anyOf", "oneOf"}


class Schema:
    def __init__(self, root: dict[str, Any], strict: bool) -> None:
        self.root = root
        self.size = len(json.dumps(root))
        self.strict = strict
        self._steps = 1000 + self.size  # references may go round in a circle

    def give_up(self, reason: str) -> None:
        """Returns if the schema is not strict, and the caller then does without."""
        if self.strict:
            raise Unenforceable(reason)

    def shapes(self, schema: Any) -> list[Shape]:
        """Of `schema`, which is a part of the root. There are none if it allows nothing."""
        return [shape for plain in self._alternatives(schema) for shape in self._typed(plain)]

    def text_conditions(self, shape: Shape) -> list[str]:
        """Lark terminals, all of which a string must match."""
        conditions = [ANY_TEXT]
        if shape.min_length or shape.max_length is not None:
            most = "" if shape.max_length is None else shape.max_length
            conditions = [f"/(?s:.{{{shape.min_length},{most}}})/"]
        if shape.format in _FORMATS:
            conditions.append(f"/{_FORMATS[shape.format]}/")
        elif shape.format:
            self.give_up(f"the format {shape.format!r} is not supported")
        if shape.pattern and (regex := self.pattern(shape.pattern)):
            conditions.append(regex)
        return conditions

    def pattern(self, pattern: str) -> str | None:
        """As a Lark terminal, if there is one for it."""
        if not (regex := _whole_match(pattern)):
            self.give_up(f"the pattern {pattern!r} is not supported")
        return regex

    def _alternatives(self, schema: Any) -> Iterator[dict[str, Any]]:
        """Without references and combiners."""
        pending = [self._merged({}, schema)]
        while pending:
            self._steps -= 1
            if self._steps < 0:
                self.give_up("its references go round in a circle, or too deep")
                yield {}
                return
            if (node := pending.pop()) is None:
                continue
            if "$ref" in node:
                pending.append(self._merged(node, self._target(node.pop("$ref"))))
            elif "allOf" in node:
                for part in self._listed(node.pop("allOf")):
                    node = None if node is None else self._merged(node, part)
                pending.append(node)
            elif "anyOf" in node or "oneOf" in node:
                branches = self._listed(node.pop("anyOf" if "anyOf" in node else "oneOf"))
                self._steps -= len(branches)
                pending += [self._merged(node, branch) for branch in reversed(branches)]
            else:
                yield node

    def _merged(self, node: dict[str, Any], schema: Any) -> dict[str, Any] | None:
        if not isinstance(schema, dict):
            return None if schema is False else dict(node)
        for keyword in _UNENFORCEABLE:
            if schema.get(keyword):
                self.give_up(f"{keyword} is not supported")
        added = {keyword: schema[keyword] for keyword in sorted(_KEYWORDS) if keyword in schema}
        for keyword, value in added.items():
            if node.get(keyword, value) != value:
                self.give_up(f"two values of {keyword} cannot be combined")
        return node | added

    def _listed(self, value: Any) -> list[Any]:
        if isinstance(value, list):
            return value
        self.give_up("allOf, anyOf and oneOf take a list")
        return [True]

    def _target(self, reference: Any) -> Any:
        target: Any = self.root
        try:
            start, *steps = unquote(reference).split("/")
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError, AttributeError):
            start = ""
        if start == "#":
            return target
        self.give_up(f"the reference {reference!r} leads nowhere")
        return True

    def _typed(self, node: dict[str, Any]) -> Iterator[Shape]:
        values = [node["const"]] if "const" in node else node.get("enum")
        named = node.get("type") or list(KINDS.values())
        named = named if isinstance(named, list) else [named]
        if not (kinds := [kind for kind in KINDS.values() if kind in named]):
            self.give_up(f"the type {node['type']!r} is unknown")
            kinds = list(KINDS.values())
        if "number" in kinds and "integer" not in kinds and isinstance(values, list):
            kinds.append("integer")
        for kind in kinds:
            if not isinstance(values, list):
                if kind != "integer" or "number" not in kinds:
                    yield self._shape(node | {"type": kind})
            elif of_kind := [value for value in values if KINDS[type(value)] == kind]:
                yield Shape(type=kind, enum=of_kind)

    def _shape(self, node: dict[str, Any]) -> Shape:
        try:
            return Shape.model_validate(node)
        except ValidationError as invalid:
            wrong = {error["loc"][0] for error in invalid.errors()}
        self.give_up(f"{min(map(str, wrong))} has a value of the wrong type")
        return Shape.model_validate({k: v for k, v in node.items() if k not in wrong})


def _whole_match(pattern: str) -> str | None:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    branches, depth = [list[str]()], 0
    for atom in _REGEX_ATOMS.findall(pattern):
        depth += atom.startswith("(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    regexes = []
    for atoms in branches:
        starts, ends = atoms[:1] == ["^"], atoms[-1:] == ["$"]
        atoms = atoms[starts : len(atoms) - ends]
        if any(map(_BEYOND_AUTOMATA.fullmatch, atoms)):
            return None
        regexes.append("(?s:.*)" * (not starts) + "".join(atoms) + "(?s:.*)" * (not ends))
    escapes = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    body = re.sub(r"\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), "|".join(regexes))
    return f"/{body}/"
