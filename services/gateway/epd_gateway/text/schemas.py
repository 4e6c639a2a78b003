"""Rewrites a client's JSON schema in the keywords that a grammar can enforce.

What is left over is refused by its place in a strict schema, and left out of any other.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from epd.errors import InvalidRequest
from epd_gateway.text import patterns

Json = dict[str, Any]

_LIMITS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "minItems", "maxItems"),
    *("minProperties", "maxProperties", "patternProperties"),
}
_PLAIN = {"type", "enum", "const", "required", *_LIMITS} - {"patternProperties"}
_ONE_SCHEMA = ("items", "additionalProperties")
_LISTS = ("prefixItems", "allOf", "anyOf", "oneOf")
_MAPS = ("properties", "patternProperties")
_NESTING = (*_ONE_SCHEMA, *_LISTS, *_MAPS, "propertyNames")
_UNENFORCEABLE: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("if", "contains", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("not", "uniqueItems"), (False,)),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
}
"""With the values that demand nothing."""
_DECIMAL = "^(?!^[-+.]*$)"
"""How pydantic 2.12 starts the pattern of a Decimal that is written as a string."""


class Unenforceable(Exception):
    """Says why no grammar can hold a schema. `part` is the object in it that is at fault."""

    def __init__(self, reason: str, part: object = None) -> None:
        super().__init__(reason)
        self.part = part


class _NotAPointer(Exception):
    """A reference by `$id` or `$anchor`, which only llguidance can follow."""


@dataclass
class Schemas:
    """Those of one request, which share a limit and what the compiler has found wrong in them."""

    max_bytes: int
    faults: Mapping[str, str] = field(default_factory=dict)
    """Why the compiler refused a probe, by its text."""
    probes: dict[str, None] = field(default_factory=dict)
    """Schemas that tell, if the grammar does not compile, which part is at fault."""
    _bytes: int = 0

    def read(self, schema: Json, strict: bool, param: str, subject: str = "") -> "Enforceable":
        return Enforceable(self, schema, strict, param, subject)

    def fault_of(self, probe: str) -> str | None:
        self.probes[probe] = None
        return self.faults.get(probe)

    def charge(self, size: int, param: str) -> None:
        self._bytes += size
        if self._bytes > self.max_bytes:
            raise too_large(param, self.max_bytes)


def too_large(param: str, max_bytes: int) -> InvalidRequest:
    message = f"{param}: the grammar is more than {max_bytes} bytes (--max-grammar-bytes)"
    return InvalidRequest(message, param)


def check_size(value: Any, param: str, max_bytes: int) -> None:
    """Refuses a value whose JSON is too large, in a time that only the limit decides."""
    pending, size = [value], 0
    while pending:
        item = pending.pop()
        size += len(item) if isinstance(item, str | list | tuple | dict) else 0
        if size > max_bytes:
            raise too_large(param, max_bytes)
        if isinstance(item, list | tuple | dict):
            pending += [*item, *item.values()] if isinstance(item, dict) else item


class Enforceable:
    """`schema` has no annotations, and every reference in it is to its own `$defs`."""

    def __init__(self, all: Schemas, root: Json, strict: bool, param: str, subject: str) -> None:
        self._all = all
        self._root = root
        self._strict = strict
        self._param = param
        self._subject = f"{param}: the schema of {subject}" if subject else param
        self._places: dict[int, str] = {}  # by the identity of a part of `schema`
        self._names: dict[int, str] = {}  # by the identity of a part of the root
        self._pending: list[tuple[Any, str]] = []
        self._tagged: list[tuple[Any, str]] = []  # a union's branch, and its discriminator
        try:
            self.schema = self._whole()
        except _NotAPointer:
            self.schema = root
        if fault := all.fault_of(json.dumps(self.schema)):
            self._give_up(fault, "")
            self.schema = {"type": "object"} if root.get("type") == "object" else {}

    def refusal(self, error: Unenforceable) -> InvalidRequest:
        return self._refusal(str(error), self._places.get(id(error.part), ""))

    def _refusal(self, reason: str, place: str) -> InvalidRequest:
        at = f" (at {place[-300:]})" if place else ""
        return InvalidRequest(f"{self._subject} cannot be enforced: {reason}{at}", self._param)

    def _give_up(self, reason: str, place: str) -> None:
        """Returns if the schema is not strict, and the caller then does without."""
        if self._strict:
            raise self._refusal(reason, place)

    def _whole(self) -> Json:
        whole, definitions = self._node(self._root, "#"), {}
        while self._pending:  # and not by recursion, since references may form a long chain
            target, place = self._pending.pop()
            definitions[self._names[id(target)]] = self._node(target, place)
        tagged = {}
        for branch, tag in self._tagged:
            target = definitions.get(branch.get("$ref", "").removeprefix("#/$defs/"), branch)
            tagged[id(target)] = target, tag
        for target, tag in tagged.values():
            _require(target, tag)
        if whole is False:
            return {"anyOf": [False]}
        return {**whole, "$defs": definitions} if definitions else {**whole}

    def _node(self, given: Any, place: str) -> Any:
        self._all.charge(len(given) if isinstance(given, dict) else 1, self._param)
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            self._give_up("a schema must be an object", place)
            return True
        if given.get("not") in ({}, True):  # Zod's `never`, and a branch of its `optional`
            return False
        node: Json = {}
        for keyword, value in _in_todays_draft(given).items():  # whose order is the properties'
            if keyword in _PLAIN:
                node[keyword] = value
            elif keyword == "$ref":
                node |= self._reference(value, place)
            elif keyword in (*_ONE_SCHEMA, *_LISTS, *_MAPS):
                node |= self._children(keyword, value, f"{place}/{keyword}")
            elif keyword in _UNENFORCEABLE and value not in _UNENFORCEABLE[keyword]:
                self._give_up(f"{keyword} is not supported", place)
        self._all.charge(len(_probe(node)), self._param)
        self._simplify_strings(node, place)
        match given.get("discriminator"):
            case {"propertyName": str(tag)}:
                self._tagged += [(b, tag) for b in node.get("oneOf", ()) if isinstance(b, dict)]
        if "propertyNames" in given:
            self._name_properties(node, given, place)
        self._check(node, place)
        self._places[id(node)] = place
        return node

    def _children(self, keyword: str, value: Any, place: str) -> Json:
        if keyword in _ONE_SCHEMA:
            return {keyword: self._node(value, place)}
        if keyword in _MAPS and isinstance(value, dict):
            return {keyword: {k: self._node(v, f"{place}/{k[:64]}") for k, v in value.items()}}
        if keyword in _LISTS and isinstance(value, list):
            is_number = keyword == "anyOf" and any(_is(branch, "number") for branch in value)
            branches = [
                self._node(branch, f"{place}/{index}")
                for index, branch in enumerate(value)
                if not (is_number and _is_decimal_text(branch))
            ]
            return {keyword: branches}
        self._give_up(f"{keyword} takes {'an object' if keyword in _MAPS else 'a list'}", place)
        return {}

    def _reference(self, reference: Any, place: str) -> Json:
        if (target := self._target(reference)) is None:
            self._give_up(f"the reference {str(reference)[:200]!r} leads nowhere", place)
            return {}
        return self._defined(target, reference[:200])

    def _defined(self, target: Any, place: str) -> Json:
        if id(target) not in self._names:
            self._names[id(target)] = str(len(self._names))
            self._pending.append((target, place))
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str):
            return None
        start, *steps = unquote(reference).split("/")
        if start != "#":
            raise _NotAPointer
        target: Any = self._root
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return target

    def _simplify_strings(self, node: Json, place: str) -> None:
        format = node.pop("format", None)
        format = format if isinstance(format, str) else None
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"], assertions = patterns.without_assertions(pattern)
            if assertions - patterns.IMPLIED_ASSERTIONS.get(format or "", set()):
                self._give_up(f"the pattern {pattern[:200]!r} looks around", place)
        if format in patterns.STANDARD_FORMATS:
            node["format"] = format
        elif "pattern" in node or not _may_be(node, "string"):
            return  # the pattern says what such a format means, and a number's only gives its size
        elif format in patterns.OTHER_FORMATS:
            node["pattern"] = f"^({patterns.OTHER_FORMATS[format]})$"
        elif format and format not in patterns.FREE_FORMATS:
            self._give_up(f"the format {format[:200]!r} is not supported", place)

    def _name_properties(self, node: Json, given: Json, place: str) -> None:
        """A dictionary's keys become its properties if they are few, and otherwise a pattern."""
        names = given["propertyNames"]
        if isinstance(names, dict) and "$ref" in names:
            names = self._target(names["$ref"])
        if isinstance(names, dict) and not names.keys().isdisjoint(_NESTING):
            self._give_up("such propertyNames are not supported", place)
            return
        keys = self._node(names, f"{place}/propertyNames")
        limits = {k: v for k, v in keys.items() if k != "type"} if isinstance(keys, dict) else keys
        if limits in ({}, True):
            return
        if limits is False or "properties" in node or "patternProperties" in node:
            self._give_up("propertyNames is supported only for a dictionary", place)
            return
        values = given.get("additionalProperties", True)
        if listed := _listed_keys(limits):
            where = f"{place}/additionalProperties"
            node["properties"] = {key: self._defined(values, where) for key in listed}
        elif pattern := _key_pattern(limits):
            node["patternProperties"] = {pattern: node.get("additionalProperties", True)}
        else:
            self._give_up("such propertyNames are not supported", place)
            return
        node["additionalProperties"] = False

    def _check(self, node: Json, place: str) -> None:
        """Has the compiler's word on the node's own keywords, once a grammar has failed."""
        for dispensable in (_LIMITS, _PLAIN):
            if not (fault := self._all.fault_of(_probe(node))):
                return
            self._give_up(fault, place)
            if "patternProperties" in node:
                node.pop("additionalProperties", None)
            for keyword in dispensable:
                node.pop(keyword, None)


def _probe(node: Json) -> str:
    own = {keyword: value for keyword, value in node.items() if keyword in _PLAIN}
    own |= {keyword: dict.fromkeys(node[keyword], True) for keyword in _MAPS if keyword in node}
    return json.dumps(own, separators=(",", ":"))


def _in_todays_draft(schema: Json) -> Json:
    """Draft 7, which Zod writes, has a tuple in `items`."""
    if not isinstance(schema.get("items"), list):
        return schema
    return schema | {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}


def _require(node: Any, tag: str) -> None:
    """pydantic does not require a tag that has a default, but cannot read a union without it."""
    if isinstance(node, dict) and tag in node.get("properties", ()):
        required = node.get("required", [])
        if isinstance(required, list) and tag not in required:
            node["required"] = [*required, tag]


def _is(schema: Any, kind: str) -> bool:
    return isinstance(schema, dict) and schema.get("type") == kind


def _may_be(node: Json, kind: str) -> bool:
    named = node.get("type", kind)
    return kind in named if isinstance(named, list) else bool(named == kind)


def _is_decimal_text(schema: Any) -> bool:
    """Beside a number it allows no other value, so it can go."""
    return _is(schema, "string") and str(schema.get("pattern")).startswith(_DECIMAL)


def _listed_keys(limits: Json) -> list[str]:
    match limits:
        case {"enum": list(keys), **others} if not others:
            return [key if isinstance(key, str) else json.dumps(key) for key in keys]
        case {"const": str(key), **others} if not others:
            return [key]
    return []


def _key_pattern(limits: Json) -> str | None:
    match limits:
        case {"pattern": str(pattern), **others} if set(others) <= {"format"}:
            return pattern
        case {"format": format, **others} if not others:
            return f"^({patterns.STANDARD_FORMATS[format]})$"
    if set(limits) <= {"minLength", "maxLength"}:
        return f"^(?s:.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}})$"
    return None
