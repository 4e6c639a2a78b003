"""Lark rules for the values that a schema allows, in a notation that nests as JSON does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Any

from epd_gateway.text.calls.rules import Rules, literal
from epd_gateway.text.calls.schema import Schema, Shape
from epd_gateway.text.grammar import json_rule
from epd_gateway.text.schemas import Unenforceable

_BOUNDS = {"type", "minimum", "maximum", "exclusive_minimum", "exclusive_maximum", "multiple_of"}


def either(alternatives: Iterable[str]) -> str:
    if not (listed := list(alternatives)):
        raise Unenforceable("a part of it allows no value")
    return " | ".join(listed)


class ValueRules(ABC):
    comma: str
    null = '"null"'

    def __init__(self, schema: Schema, rules: Rules) -> None:
        rules.charge(schema.size)
        self.schema = schema
        self.rules = rules
        self._names: dict[int, str] = {}  # by the identity of a part of the schema
        self._pending: list[Any] = []

    @abstractmethod
    def constant(self, value: Any) -> str: ...

    @abstractmethod
    def string(self, shape: Shape) -> str: ...

    @abstractmethod
    def key(self, name: str) -> str:
        """With its colon."""

    @abstractmethod
    def other_key(self, declared: Collection[str]) -> str: ...

    def order(self, names: Iterable[str]) -> list[str]:
        return list(names)

    def value(self, schema: Any) -> str:
        """A rule's name. `finish` defines it, so that a schema may refer to itself."""
        if id(schema) not in self._names:
            self._names[id(schema)] = self.rules.new_name()
            self._pending.append(schema)
        return self._names[id(schema)]

    def finish(self) -> None:
        while self._pending:
            schema = self._pending.pop()
            shapes = self.schema.shapes(schema)
            try:
                self.rules.define(self._names[id(schema)], either(map(self.shaped, shapes)))
            except Unenforceable as error:
                raise Unenforceable(str(error), schema) from None

    def shaped(self, shape: Shape) -> str:
        if shape.enum:
            return either(map(self.constant, shape.enum))
        match shape.type:
            case "string":
                return self.string(shape)
            case "boolean":
                return '"true" | "false"'
            case "null":
                return self.null
            case "array":
                return f'"[" {self._items(shape)} "]"'
            case "object":
                return f'"{{" {self.members(shape)} "}}"'
        bounds = shape.model_dump(include=_BOUNDS, by_alias=True, exclude_none=True)
        return self.rules.rule(json_rule(bounds))

    def members(self, shape: Shape) -> str:
        return members_rule(
            shape,
            self.rules,
            lambda name, schema: f"{self.key(name)} {self.value(schema)}",
            lambda declared: f"{self.other_key(declared)} {self.value(shape.others)}",
            literal(self.comma),
            self.order,
        )

    def _items(self, shape: Shape) -> str:
        comma, fixed = literal(self.comma), shape.prefix_items[: shape.max_items]
        most = len(fixed) if shape.items is False else shape.max_items
        if most is not None and shape.min_items > most:
            raise Unenforceable("an array needs more items than it may have")
        if most == 0:
            return ""
        first = [self.value(schema) for schema in fixed or [shape.items]]
        items = f" {comma} ".join(first)
        if most is None or most > len(first):
            fewest = max(shape.min_items - len(first), 0)
            count = f"{fewest},{'' if most is None else most - len(first)}"
            items += f" ({comma} {self.value(shape.items)}){{{count}}}"
        return items if fixed or shape.min_items else f"({items})?"


def members_rule(
    shape: Shape,
    rules: Rules,
    member: Callable[[str, Any], str],
    other_member: Callable[[Collection[str]], str],
    comma: str,
    order: Callable[[Iterable[str]], list[str]] = list,
) -> str:
    """An object's properties in order, without those that it may leave out, and then any others."""
    required = set(shape.required)
    schemas = dict(shape.properties or {})
    schemas |= {name: shape.others or True for name in shape.required if name not in schemas}
    members = [
        (member(name, schemas[name]), name not in required)
        for name in order(schemas)
        if schemas[name] is not False or name in required
    ]
    if shape.others is not False:
        other = rules.rule(other_member(schemas))
        members.append((f"{other} ({comma} {other})*", True))
    if not members:
        return '""'
    some, is_optional = _some_of(members, comma, rules)
    return f"{some}?" if is_optional else some


def _some_of(members: list[tuple[str, bool]], comma: str, rules: Rules) -> tuple[str, bool]:
    """A rule for one or more of the members, and whether all are optional, as each pair says.

    It goes by halves, since a chain of a few hundred rules overflows the compiler's stack.
    """
    if len(members) == 1:
        return rules.rule(members[0][0]), members[0][1]
    half = len(members) // 2
    first, first_is_optional = _some_of(members[:half], comma, rules)
    rest, rest_is_optional = _some_of(members[half:], comma, rules)
    body = f"{first} ({comma} {rest}){'?' * rest_is_optional}" + f" | {rest}" * first_is_optional
    return rules.rule(body), first_is_optional and rest_is_optional
