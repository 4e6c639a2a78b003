"""Reads `--config FILE`: YAML whose keys are flags."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from epd.errors import StartupError
from epd_cli.line.words import Flag, Takes, long_form


def read_config(path: str, takes: Callable[[str], Takes | None]) -> Iterator[Flag]:
    typed, written, keys = _load(path)
    names = Counter(long_form(f"--{key}") for key in keys)
    for key, value in typed.items():
        name = long_form(f"--{key}")
        # As it was written, or the key 0123 would become 83, and the name 1.10 would be 1.1.
        text = written.get(key, value)
        if names[name] > 1 and takes(name) is Takes.SEVERAL:  # YAML keeps only the last
            raise StartupError(f"{name} is in {path} twice. Give its values as a list: [a, b]")
        if name == "--api-key" and value is None and not text:  # which would open the server
            raise StartupError(f"{name} in {path} has no value. Quote one that starts with # or &")
        if value is None and not text and takes(name) is None:  # as in {api-key:KEY}
            yield Flag(name)  # to be refused
        if value is None or (value == [] and takes(name) is Takes.SEVERAL):
            continue
        if isinstance(value, bool) and takes(name) is Takes.NOTHING:
            flag = Flag(name)
            yield flag if value else flag.opposite
        elif isinstance(value, list) and takes(name) is Takes.SEVERAL:
            yield Flag(name, tuple(map(_word, value, text)))
        else:
            yield Flag(name, (_word(value, text),))


def _word(value: Any, written: Any) -> str:
    try:
        return json.dumps(value, default=str) if isinstance(value, dict | list) else str(written)
    except TypeError:
        raise StartupError("a key in the --config file is not text: put it in quotes") from None


def _load(path: str) -> tuple[dict[Any, Any], dict[Any, Any], list[str]]:
    """With YAML's types, with every scalar as a string, and the keys with their repeats."""
    try:
        content = Path(path).expanduser().read_bytes()
        typed, written = yaml.safe_load(content), yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise StartupError(f"cannot read --config {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # Its own message quotes the file, keys and all.
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise StartupError(f"--config {path} is not valid YAML{place}") from None
    if typed is None:
        return {}, {}, []
    if not isinstance(typed, dict):
        raise StartupError(f"--config {path} must map flags to values, as in `port: 8000`")
    root: Any = yaml.compose(content, yaml.BaseLoader)
    return typed, written, [key.value for key, _ in root.value]
