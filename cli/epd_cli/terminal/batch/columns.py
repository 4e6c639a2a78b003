"""The columns of a batch's CSV file, and the cells that a result puts in them."""

import json
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

from epd_cli.terminal.batch.asker import answer_of, is_cut_off
from epd_cli.terminal.batch.items import Batch, Item
from epd_cli.terminal.batch.schema import Field, fields_of
from epd_cli.terminal.gateway import Json

Row = dict[str, str]
"""Cells by their heading."""

STATUS, ERROR = "status", "error"
KEY = "epd_key_v1"
"""The last column, which says what a row answers. Its name holds the format's version."""

OK, CUT_OFF, FAILED = "ok", "cut off", "failed"

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]*([.,][0-9]+)*(?<=[0-9])([eE][+-]?[0-9]+)?")
# A spreadsheet takes a file with such characters for binary. Unicode has a picture of each.
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n\r"}


class _Number(str):
    """With the model's own digits, which a float would round."""


class Columns:
    def __init__(self, batch: Batch) -> None:
        fields = fields_of(batch.schema) if batch.schema else []
        self._has_schema = batch.schema is not None
        self._name = "file" if batch.items[0].file else "custom_id"
        self._rest = "other" if fields else "answer"
        first = [self._name, "page"] if batch.per_page else [self._name]
        last = [self._rest, STATUS, ERROR, KEY]
        self._fields = _headings(fields, taken=[*first, *last])
        self._objects = {field[:depth] for field in fields for depth in range(len(field))}
        self.headings = [*first, *self._fields.values(), *last]
        self.own = {*first, *last}
        """Those that a failure fills too."""

    def row(self, item: Item, result: Json) -> Row:
        """Without its key."""
        row = {self._name: item.file or item.custom_id}
        if item.page:
            row["page"] = str(item.page)
        if error := result["error"]:
            row |= {STATUS: FAILED, ERROR: error["message"]}
            return row | {self._rest: answer_of(result)} if is_cut_off(result) else row
        row[STATUS] = CUT_OFF if is_cut_off(result) else OK
        if not self._has_schema:
            return row | {self._rest: answer_of(result)}
        answer = json.loads(answer_of(result), parse_int=_Number, parse_float=_Number)
        rest: Json = {}
        for field, value in self._leaves((), answer):
            if field in self._fields:
                row[self._fields[field]] = _cell(value)
            elif not field:
                row[self._rest] = _cell(value)
            else:
                *parents, name = field
                reduce(lambda at, key: at.setdefault(key, {}), parents, rest)[name] = value
        return row | {self._rest: _json(rest)} if rest else row

    def _leaves(self, path: Field, value: Any) -> Iterator[tuple[Field, Any]]:
        """Opens the objects whose properties have columns."""
        if path not in self._objects or not isinstance(value, dict | None):
            yield path, value
            return
        for name, inner in (value or {}).items():
            yield from self._leaves((*path, name), inner)


def as_text(cell: str) -> str:
    """So that a spreadsheet shows the cell and does not run it. A second call changes nothing."""
    cell = cell.translate(_CONTROL_PICTURES).encode(errors="backslashreplace").decode()
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell) else cell


def _headings(fields: list[Field], taken: list[str]) -> dict[Field, str]:
    """No two differ only in case or in blanks at their ends, which spreadsheets overlook."""
    seen = {"", *taken}
    headings = {}
    for field in fields:
        name = ".".join(field).strip()
        while as_text(name).casefold() in seen:
            name = f"answer.{name}"
        headings[field] = as_text(name)
        seen.add(as_text(name).casefold())
    return headings


def _cell(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(k)}: {_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
