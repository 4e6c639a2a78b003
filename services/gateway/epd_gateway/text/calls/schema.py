"""Reads a JSON schema, for the formats whose arguments are not JSON."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError
from pydantic.alias_generators import to_camel

from epd_gateway.text.calls.rules import ANY_TEXT
from epd_gateway.text.patterns import STANDARD_FORMATS, as_terminal
from epd_gateway.text.schemas import Unenforceable

KINDS: dict[type, str] = {
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}

_UNENFORCEABLE = ("patternProperties", "minProperties", "maxProperties")
"""Of the keywords that `Enforceable` leaves."""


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
        self._part: Any = root  # that was last read

    def give_up(self, reason: str) -> None:
        """Returns if the schema is not strict, and the caller then does without."""
        if self.strict:
            raise Unenforceable(reason, self._part)

    def shapes(self, schema: Any) -> list[Shape]:
        """Of `schema`, which is a part of the root. There are none if it allows nothing."""
        self._part = schema
        return [shape for plain in self._alternatives(schema) for shape in self._typed(plain)]

    def text_conditions(self, shape: Shape) -> list[str]:
        """Lark terminals, all of which a string must match."""
        conditions = [ANY_TEXT]
        if shape.min_length or shape.max_length is not None:
            most = "" if shape.max_length is None else shape.max_length
            conditions = [f"/(?s:.{{{shape.min_length},{most}}})/"]
        if shape.format in STANDARD_FORMATS:
            conditions.append(f"/{STANDARD_FORMATS[shape.format]}/")
        if shape.pattern and (regex := self.pattern(shape.pattern)):
            conditions.append(regex)
        return conditions

    def pattern(self, pattern: str) -> str | None:
        """As a Lark terminal, if there is one for it."""
        if not (regex := as_terminal(pattern)):
            self.give_up(f"the pattern {pattern[:200]!r} is not supported")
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
                self.give_up(f"{keyword} is not supported with this model's calls")
        added = {keyword: schema[keyword] for keyword in sorted(_KEYWORDS) if keyword in schema}
        if schema.get("patternProperties"):
            added["additionalProperties"] = True
        if self._steps > 0 and _are_open_objects(node, added):  # as an intersection's halves are
            node = dict(node)
            added["properties"] = node.pop("properties") | added["properties"]
            added["required"] = [*node.pop("required", []), *added.get("required", [])]
            self._steps -= len(added["properties"]) + len(added["required"])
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


def _are_open_objects(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """With no property in common."""
    return all(
        isinstance(node.get("properties"), dict)
        and isinstance(node.get("required", []), list)
        and "additionalProperties" not in node
        for node in (one, other)
    ) and one["properties"].keys().isdisjoint(other["properties"])
