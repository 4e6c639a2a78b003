"""Results as the rows of a CSV file, which a person may edit between runs.

A row's key is three digests: of the question, of the item's name, and of its request. So a row is
known wherever it has moved, and whatever a spreadsheet has made of its other cells.
"""

import codecs
import json
from pathlib import Path

from blake3 import blake3

from epd_cli.console import say
from epd_cli.terminal.batch.columns import CUT_OFF, FAILED, KEY, OK, STATUS, Columns
from epd_cli.terminal.batch.items import Batch, Item
from epd_cli.terminal.batch.results import Earlier, other_requests, rewrite
from epd_cli.terminal.batch.sheet import KEY_PATTERN, Sheet, encode, read_sheet
from epd_cli.terminal.gateway import CommandError, Json


class CsvResults:
    def __init__(self, path: Path, batch: Batch) -> None:
        if path.exists() and not path.is_file():
            raise CommandError(f"{path} is not a regular file: give another --output")
        self._path = path
        self._columns = Columns(batch)
        self._question = f"k{_digest(batch.question)[:8]}"
        self._items = {_digest(item.custom_id): item for item in batch.items}
        self._places = {self._key(item): place for place, item in enumerate(batch.items)}
        self._headings, self._delimiter = self._columns.headings, ","
        self._rows: list[list[str]] = []
        self.earlier = Earlier()
        if sheet := read_sheet(path, self._headings):
            self._keep(sheet)
        self._write()
        if sheet and sheet.is_torn:
            say(f"The last row of {path} was half written, and is dropped.")

    def add(self, item: Item, result: Json) -> None:
        cells = self._columns.row(item, result) | {KEY: self._key(item)}
        self._rows.append([cells.get(heading, "") for heading in self._headings])
        self._check_untouched()
        with self._path.open("ab") as file:
            file.write(encode(self._rows[-1:], self._delimiter))
        self._written = self._state()

    def finish(self) -> None:
        """Puts the rows in the items' order, so that a run's file is the same however it went."""
        self._check_untouched()
        self._rows.sort(key=lambda row: self._places.get(row[-1].strip(), len(self._places)))
        self._write()

    def close(self) -> None:
        pass

    def _key(self, item: Item) -> str:
        return f"{self._question}-{_digest(item.custom_id)}-{_digest(item.id)}"

    def _keep(self, sheet: Sheet) -> None:
        headings = sheet.headings
        key_at = headings.index(KEY)
        for number, cells in sheet.rows.items():
            row = dict(zip(headings, (cell.strip() for cell in cells), strict=True))
            status = row.get(STATUS, "").lower()
            if not KEY_PATTERN.fullmatch(row[KEY]):
                self.earlier.others += 1
            elif status == FAILED:
                self._check_blank(number, headings, cells)
                continue
            elif item := self._item_of(row[KEY]):
                self.earlier.done.add(item.custom_id)
                if status == CUT_OFF:
                    self.earlier.cut_off.add(item.custom_id)
            else:
                self.earlier.others += 1
            self._rows.append(_moved_last(cells, key_at))
        if self._rows:  # or else the file starts afresh, as after a schema that was refused
            self._check_headings(headings)
            self._headings, self._delimiter = _moved_last(headings, key_at), sheet.delimiter

    def _item_of(self, key: str) -> Item | None:
        question, name, _ = key.split("-")
        if question != self._question:
            raise other_requests(self._path, "--prompt, --schema or another flag")
        if (item := self._items.get(name)) and key != self._key(item):
            raise other_requests(self._path, item.custom_id)
        return item

    def _check_blank(self, number: int, headings: list[str], cells: list[str]) -> None:
        """A failure's row is replaced, and nothing that a person typed there may go with it."""
        for heading, cell in zip(headings, cells, strict=True):
            if cell.strip() and heading not in self._columns.own:
                raise CommandError(
                    f"row {number} of {self._path} failed, but its {heading!r} is filled in. "
                    f"Set its {STATUS} to {OK} to keep the row, or delete it to ask again"
                )

    def _check_headings(self, headings: list[str]) -> None:
        for heading in self._columns.headings:
            if (count := headings.count(heading)) != 1:
                raise CommandError(
                    f"{self._path} must have one column {heading!r}, and has {count}: mend its "
                    "first row, or give another --output"
                )

    def _write(self) -> None:
        # Without the mark, Excel reads the file in the system's own encoding.
        data = encode([self._headings, *self._rows], self._delimiter)
        rewrite(self._path, codecs.BOM_UTF8 + data)
        self._written = self._state()

    def _state(self) -> tuple[int, ...]:
        stat = self._path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns

    def _check_untouched(self) -> None:
        if self._state() != self._written:
            raise CommandError(
                f"another program wrote to {self._path} during the run. Close it, and the same "
                "command goes on from what is in the file"
            )


def _digest(text: str) -> str:
    return blake3(json.dumps(text).encode()).hexdigest(8)


def _moved_last(cells: list[str], at: int) -> list[str]:
    return [*cells[:at], *cells[at + 1 :], cells[at]]
