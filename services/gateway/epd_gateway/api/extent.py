"""How much a request will take to parse, as far as its bytes tell, and the parsing within that."""

import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from epd.errors import InvalidRequest
from epd_gateway import costs
from epd_gateway.budget import Account

T = TypeVar("T")

_NODE = 8
"""A string, an array or an object counts as this many values, since it may become a model."""
_TEXT_BYTES = 8
"""These count as one value. The parser holds the GIL, and only plain strings are quick to read."""
_ESCAPES = 4
"""So do these."""

_MARKS = {b",": 1, b"[": _NODE, b"{": _NODE}
_ESCAPED_MARK = re.compile(rb"\\u00(?:2c|5b|7b)", re.IGNORECASE)
_NOT_PLAIN_ESCAPE = re.compile(rb"\\u(?!00[0-7])|\\u00(?:22|5b|5c|7b)", re.IGNORECASE)
_UNFINISHED_ESCAPE_BYTES = 5
_LEAST_PLAIN_BYTES = 256
_PIECE_BYTES = 32 << 10
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))

_WHAT = "the parsed request"

_INLINE_MESSAGE_BYTES = 4096
_INLINE_BYTES = 256 << 10
_INLINE_VALUES = 4096
"""A request within both is parsed in about a millisecond, on the event loop."""


class Extent:
    """A plain string, such as a data URL, is ASCII and holds no JSON. All other bytes are text."""

    def __init__(self, max_values: int) -> None:
        self.bytes = 0
        self._max_values = max_values
        self._values = 0
        self._escapes = 0
        self._text_bytes = 0
        self._in_string = False
        self._plain_bytes: int | None = 0  # of the open string, or None once it is not plain
        self._unfinished = b""

    @classmethod
    async def of_message(
        cls, data: bytes, kind: Any, max_values: int, account: Account
    ) -> "Extent":
        extent = cls(max_values)
        count = partial(extent._add_message, memoryview(data), kind)
        if len(data) <= _INLINE_MESSAGE_BYTES:
            count()
        else:  # it needs a turn rather than memory
            await account.budget.run(len(data), _WHAT, count)
        return extent

    @property
    def parsing_bytes(self) -> int:
        return (
            self.bytes * costs.PARSED_BYTE
            + self._text_bytes * costs.PARSED_TEXT_BYTE
            + self._values * costs.PARSED_VALUE
        )

    def add_json(self, piece: bytes) -> None:
        """The next piece, wherever it was cut."""
        self.bytes += len(piece)
        for start in range(0, len(piece), _PIECE_BYTES):
            self._add_json(piece[start : start + _PIECE_BYTES])

    def _add_json(self, piece: bytes) -> None:
        piece, self._unfinished = self._unfinished + piece, b""
        # Each `in` spares base64 a pass that is ten times as slow.
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"\x80\x80").replace(b'\\"', b"\x80\x80")
            if (cut := piece.rfind(b"\\", -_UNFINISHED_ESCAPE_BYTES)) >= 0:
                piece, self._unfinished = piece[:cut], piece[cut:]
        self._add_marks(piece)
        first, *others = piece.split(b'"') if b'"' in piece else [piece]
        self._add_run(first)
        if others:
            self._count(len(others) * _NODE // 2)
            *whole, last = others
            strings = whole[self._in_string :: 2]
            long = (each for each in strings if len(each) >= _LEAST_PLAIN_BYTES)
            self._text_bytes += sum(map(len, whole)) - sum(map(len, filter(_is_plain, long)))
            self._in_string ^= len(others) % 2 == 1
            self._plain_bytes = 0
            self._add_run(last)
        self._count(0)

    def _add_message(self, data: memoryview, kind: Any) -> None:
        """Reads protobuf's wire format as far as the fields' lengths."""
        at = 0
        while at < len(data):
            tag, at = _varint(data, at)
            self._count(_NODE)
            match tag & 7:
                case 0:
                    _, at = _varint(data, at)
                case 1:
                    at += 8
                case 5:
                    at += 4
                case 2:
                    length, start = _varint(data, at)
                    at = start + length
                    self._add_field(data[start:at], kind.fields_by_number.get(tag >> 3))
                case _:
                    raise _malformed()

    async def parse(self, account: Account, work: Callable[[], T], raw_bytes: int) -> T:
        """Calls `work`. Its result is charged in place of `raw_bytes`, which must then go."""
        if self.bytes <= _INLINE_BYTES and self._values <= _INLINE_VALUES:
            account.take(self.parsing_bytes, _WHAT)
            parsed = work()
            account.give_back(raw_bytes)
            return parsed

        def parse_and_measure() -> tuple[T, int]:
            return (parsed := work()), _size_of(parsed)

        parsed, size = await account.budget.run(self.parsing_bytes, _WHAT, parse_and_measure)
        account.give_back(raw_bytes)
        account.take(size, _WHAT)
        return parsed

    def _add_field(self, data: memoryview, field: Any) -> None:
        if field is None or field.type == field.TYPE_BYTES:
            self.bytes += len(data)
        elif field.message_type:
            self._add_message(data, field.message_type)
        else:
            self.bytes += len(data)
            self._in_string, self._plain_bytes = True, 0
            for start in range(0, len(data), _PIECE_BYTES):
                piece = bytes(data[start : start + _PIECE_BYTES])
                if field.type == field.TYPE_STRING:
                    self._add_run(piece)
                    self._add_marks(piece)
                else:  # packed integers
                    self._count(len(piece.translate(None, _CONTINUATION_BYTES)))

    def _add_marks(self, piece: bytes) -> None:
        """Those inside strings count too, since some strings hold JSON that is parsed in turn."""
        values = sum(piece.count(mark) * each for mark, each in _MARKS.items() if mark in piece)
        if b"\\" in piece:
            self._escapes += piece.count(b"\\")
            values += _NODE * len(_ESCAPED_MARK.findall(piece))
        self._count(values)

    def _add_run(self, run: bytes) -> None:
        """More of the open string, or of what lies between two."""
        if self._in_string and self._plain_bytes is not None and _is_plain(run):
            self._plain_bytes += len(run)
        else:
            self._text_bytes += (self._plain_bytes or 0) + len(run)
            self._plain_bytes = None

    def _count(self, values: int) -> None:
        self._values += values
        total = self._values + self._text_bytes // _TEXT_BYTES + self._escapes // _ESCAPES
        if total > self._max_values:
            raise InvalidRequest(
                f"the request has more than {self._max_values} values (--max-json-values). A "
                f"string, an array or an object counts as {_NODE}, and {_TEXT_BYTES} bytes of "
                "text as 1"
            )


def _is_plain(run: bytes) -> bool:
    if not run.isascii() or b"[" in run or b"{" in run or b'"' in run:
        return False
    return b"\\" not in run or not _NOT_PLAIN_ESCAPE.search(run)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Its value and its end."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise _malformed()


def _malformed() -> InvalidRequest:
    return InvalidRequest("the message is not valid protobuf")


def _size_of(root: object) -> int:
    """With all that it refers to."""
    size, seen, waiting = 0, set[int](), [root]
    while waiting:
        if (value := waiting.pop()) is None or id(value) in seen:
            continue
        size += sys.getsizeof(value) + 8  # what the allocator rounds up, on average
        if isinstance(value, int | float):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            waiting += value
            waiting += value.values()
        elif isinstance(value, list | tuple):
            if len(value) > _INLINE_VALUES and set(map(type, value)) == {int}:  # a prompt
                size += len(value) * costs.LISTED_TOKEN
            else:
                waiting += value
        elif hasattr(value, "__dict__"):
            waiting += vars(value), getattr(value, "__pydantic_fields_set__", None)
    return size
