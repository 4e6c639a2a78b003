"""Flags whose value is a JSON object, which `--flag.key VALUE` builds a key at a time."""

import json
from collections.abc import Iterable
from typing import Any

from epd_cli.line.words import Flag, sized
from epd_gateway.settings import json_object


def assemble(flags: Iterable[Flag]) -> list[Flag]:
    """Each dotted flag is folded into the object that its flag has been given so far."""
    whole: list[Flag] = []
    for flag in flags:
        name, *keys = flag.name.split(".")
        if keys:
            earlier = [each for each in whole if each.name == name]
            whole = [each for each in whole if each.name != name]
            value = json_object(earlier[-1].values[-1], name) if earlier else {}
            _put(value, keys, flag.values[0])
            flag = Flag(name, (json.dumps(value),))
        whole.append(flag)
    return whole


def _put(target: dict[str, Any], keys: list[str], text: str) -> None:
    """A last key that ends in + adds to a list."""
    *parents, key = keys
    for parent in parents:
        if not isinstance(target.get(parent), dict):
            target[parent] = {}
        target = target[parent]
    if key.endswith("+"):
        items = target.get(key[:-1])
        target[key[:-1]] = [*(items if isinstance(items, list) else ()), *text.split(",")]
        return
    try:
        target[key] = json.loads(sized(text))
    except (ValueError, RecursionError):
        # To a template, the string "False" would be true.
        target[key] = {"True": True, "False": False}.get(text, text)
