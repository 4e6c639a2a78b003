"""`--schema`: reads the file, and finds the fields that its answers will have."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from epd_cli.terminal.gateway import CommandError, Json

Field = tuple[str, ...]
"""The keys that lead to a value in an answer."""

_BRANCHES = ("allOf", "anyOf", "oneOf")
_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", *_BRANCHES}
_MAX_FIELDS = 16_000  # Excel has 16,384 columns


def read_schema(path: Path) -> Json:
    try:
        schema = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CommandError(f"--schema {path} is not valid JSON: {error}") from None
    for wrapper in ("json_schema", "schema"):  # as it was copied from a request
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict) or _KEYWORDS.isdisjoint(schema):
        raise CommandError(
            f"--schema {path} is no JSON schema. One looks like "
            '{"type": "object", "properties": {"total": {"type": "number"}}}'
        )
    return schema


def response_format(schema: Json | None) -> Json:
    """What a request's body gains."""
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"response_format": wanted} if schema else {}


def fields_of(schema: Json) -> list[Field]:
    """The properties in the schema's order. Those of a nested object stand in its place."""
    return [field for field in _fields(schema, schema, (), ("#",)) if field]


def _fields(node: Any, root: Json, path: Field, followed: tuple[str, ...]) -> list[Field]:
    """A reference is not followed inside itself, so a recursive object ends as one field."""
    if not isinstance(node, dict):
        return [path]
    found: list[Field] = []
    if isinstance(reference := node.get("$ref"), str) and reference not in followed:
        found += _fields(_resolve(reference, root), root, path, (*followed, reference))
    for keyword in _BRANCHES:
        for branch in node[keyword] if isinstance(node.get(keyword), list) else ():
            if not (isinstance(branch, dict) and branch.get("type") == "null"):
                found += _fields(branch, root, path, followed)
    if isinstance(properties := node.get("properties"), dict):
        for name, child in properties.items():
            found += _fields(child, root, (*path, name), followed)
    if len(found) > _MAX_FIELDS:
        raise CommandError(f"--schema has over {_MAX_FIELDS} fields: give a JSONL --output")
    return list(dict.fromkeys(found)) or [path]


def _resolve(reference: str, root: Json) -> Any:
    """None if it leads nowhere, which the gateway then reports."""
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        node = node.get(name) if isinstance(node, dict) else None
    return node
