"""Writes a batch's CSV file, and reads it again after a kill or a spreadsheet has had it."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from epd_cli.terminal.batch.columns import KEY, STATUS, as_text
from epd_cli.terminal.gateway import CommandError

KEY_PATTERN = re.compile(r"k[0-9a-f]{8}-[0-9a-f]{16}-[0-9a-f]{16}")
"""No spreadsheet takes this for a number or a date."""

_DELIMITERS = ",;\t"


@dataclass(frozen=True)
class Sheet:
    headings: list[str]
    rows: dict[int, list[str]]  # by their number in a spreadsheet; as wide as the headings
    delimiter: str = ","
    is_torn: bool = False  # whether a half-written row followed


def encode(rows: Iterable[Sequence[str]], delimiter: str) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(map(as_text, row) for row in rows)
    return text.getvalue().encode()


def read_sheet(path: Path, ours: Sequence[str]) -> Sheet | None:
    """None if the file is missing or empty. The headings in `ours` are known in any case."""
    if not (data := path.read_bytes() if path.exists() else b""):
        return None
    try:
        # Not final, since a kill may have cut a character in two.
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(data)
    except UnicodeDecodeError:
        raise CommandError(
            f'{path} is not in UTF-8: save it as "CSV UTF-8", or give another --output'
        ) from None
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    spellings = {heading.casefold(): heading for heading in ours}
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        found = (as_text(cell.strip()) for cell in next(reader, []))
        if KEY in (headings := [spellings.get(name.casefold(), name) for name in found]):
            return _sheet(path, text, headings, list(reader), delimiter)
    raise CommandError(
        f"{path} does not hold this release's results, since its first row has no cell {KEY}: "
        "give another --output"
    )


def _sheet(
    path: Path, text: str, headings: list[str], records: list[list[str]], delimiter: str
) -> Sheet:
    is_torn = bool(records) and _is_torn(text, headings, records[-1])
    width, key_at = len(headings), headings.index(KEY)
    rows = {}
    for number, cells in enumerate(records[: len(records) - is_torn], start=2):
        strays = (KEY_PATTERN.search(cell) for at, cell in enumerate(cells) if at != key_at)
        if any(strays) or any(cell.strip() for cell in cells[width:]):
            raise CommandError(
                f"the cells in row {number} of {path} do not match its headings: mend the row "
                "or delete it"
            )
        if any(cell.strip() for cell in cells):
            rows[number] = (cells + [""] * width)[:width]
    return Sheet(headings, rows, delimiter, is_torn)


def _is_torn(text: str, headings: list[str], last: list[str]) -> bool:
    """We write the key last, so a row that has it is whole. A person's own row has none."""
    if headings[-1] != KEY or any(map(KEY_PATTERN.search, last)):
        return False
    if len(last) >= len(headings):
        return bool(dict(zip(headings, last, strict=False)).get(STATUS)) and text[-1] not in "\r\n"
    is_in_quotes = bool(last) and last[-1].endswith(text[-1])
    return is_in_quotes or text[-1] not in "\r\n"
