"""A batch's CSV file: what its cells hold, and what a later run makes of it."""

import codecs
import csv
import io
import json
from dataclasses import replace

import pytest
from pydantic import BaseModel

from epd_cli.terminal.batch.columns import KEY
from epd_cli.terminal.batch.items import Batch, Item
from epd_cli.terminal.batch.schema import fields_of, read_schema
from epd_cli.terminal.batch.table import CsvResults
from epd_cli.terminal.gateway import CommandError


def having(*names, **nested):
    return {"type": "object", "properties": {name: {} for name in names} | nested}


def batch_of(count, schema):
    items = [Item(f"00{n}", f"request {n}", None, f"00{n}") for n in range(count)]
    return Batch(items, json.dumps(schema), schema)


def result(answer, finish_reason="stop", error=None):
    text = answer if isinstance(answer, str) else json.dumps(answer)
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    return {"response": {"body": {"choices": [choice]}}, "error": error}


FAILURE = {"response": None, "error": {"message": "no"}}
ANSWERS = [{"text": 'é "a",\r\n\nb\n', "sum": -1.5}, {"text": "=1+1;日本"}, {"text": "x\n"}]
BATCH = batch_of(3, having("text", "sum"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.csv"


def run(path, batch=BATCH, results=None):
    """Answers what is missing, the last item first. Returns what was there before."""
    table = CsvResults(path, batch)
    for item, each in reversed([*zip(batch.items, results or map(result, ANSWERS), strict=False)]):
        if item.custom_id not in table.earlier.done:
            table.add(item, each)
    table.finish()
    return table.earlier


def records(path, **options):
    return list(csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), ""), **options))


def save(path, rows, encoding="utf-8", **options):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **options).writerows(rows)


def cells_for(path, schema, answer):
    run(path, batch_of(1, schema), [result(answer)])
    headings, row = records(path)
    return dict(zip(headings[1:-3], row[1:-3], strict=True))


def test_it_has_a_row_for_each_item_in_their_order(path):
    run(path)
    assert path.read_bytes().startswith(codecs.BOM_UTF8 + b"file,")
    assert [row[:-1] for row in records(path)] == [
        ["file", "text", "sum", "other", "status", "error"],
        ["000", 'é "a",\r\n\nb\n', "-1.5", "", "ok", ""],
        ["001", "'=1+1;日本", "", "", "ok", ""],
        ["002", "x\n", "", "", "ok", ""],
    ]


@pytest.mark.parametrize(
    "text",
    ["=A1", "+49 30", "-1+1", "-", "- a", "@SUM(A1)", "\t1", "\r1", " \n=1", "\uff1d1", "-1\n"],
)
def test_text_that_looks_like_a_formula_stays_text(path, text):
    assert cells_for(path, None, text) == {"answer": f"'{text}"}


@pytest.mark.parametrize("text", ["-5", "-0.25", "-.5", "-1,234.50", "-1e-7", "a=b", "'a"])
def test_negative_numbers_and_other_text_are_unharmed(path, text):
    assert cells_for(path, None, text) == {"answer": text}


def test_numbers_keep_their_digits_and_odd_characters_are_shown(path):
    answer = r'{"a": -12.50, "b": [1e999, 0.10], "c": "\u0000\ud83d", "d": true, "e": null}'
    assert cells_for(path, having(*"abcde"), answer) == {
        "a": "-12.50",
        "b": "[1e999, 0.10]",
        "c": "\u2400\\ud83d",
        "d": "true",
        "e": "",
        "other": "",
    }


def test_headings_are_text_and_never_clash(path):
    names = ["status", "File", "answer.status", "=x", "'=x", "a.b", "", KEY]
    answer = {name: n for n, name in enumerate(names)} | {"a": {"b": 8}}
    cells = cells_for(path, having(*names, a=having("b")), answer)
    assert list(cells) == [
        *("answer.status", "answer.File", "answer.answer.status", "'=x", "answer.'=x", "a.b"),
        *("answer.", f"answer.{KEY}", "answer.a.b", "other"),
    ]
    assert list(cells.values()) == [*"012345678", ""]
    assert run(path, batch_of(1, having(*names, a=having("b")))).done == {"000"}


class Party(BaseModel):
    name: str
    parent: "Party | None"


class Invoice(BaseModel):
    seller: Party
    buyer: Party | None
    lines: list[Party]


def test_nested_objects_get_columns_and_nothing_is_dropped(path):
    seller = {"name": "A", "parent": {"name": "é"}, "vat": 7}
    answer = {"seller": seller, "buyer": None, "lines": [{"name": "=B"}], "note": {}}
    assert cells_for(path, Invoice.model_json_schema(), answer) == {
        "seller.name": "A",
        "seller.parent": '{"name": "é"}',
        "buyer.name": "",
        "buyer.parent": "",
        "lines": '[{"name": "=B"}]',
        "other": '{"seller": {"vat": 7}, "note": {}}',
    }


@pytest.mark.parametrize(
    ("schema", "answer", "cells"),
    [
        ({"enum": ["a"]}, '"a"', {"answer": "a"}),
        ({"type": "object"}, '{"a": 1}', {"answer": '{"a": 1}'}),
        ({"anyOf": [having("a"), {"type": "array"}]}, "[1]", {"a": "", "other": "[1]"}),
        ({"oneOf": [having("a"), having("b", "a")]}, '{"b": 1}', {"a": "", "b": "1", "other": ""}),
    ],
)
def test_an_answer_of_any_shape_has_a_place(path, schema, answer, cells):
    assert cells_for(path, schema, answer) == cells


def test_a_kill_at_any_byte_loses_no_whole_row_and_keeps_no_part_of_one(path):
    run(path)
    whole = path.read_bytes()
    ends = [whole.index(row[-1].encode()) + len(row[-1]) for row in records(path)]
    for length in range(ends[0], len(whole) + 1):
        path.write_bytes(whole[:length])
        earlier = run(path)
        assert (len(earlier.done), earlier.others) == (sum(e <= length for e in ends[1:]), 0)
        assert path.read_bytes() == whole


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_persons_edits_survive(path, delimiter):
    run(path, results=[*map(result, ANSWERS[:2]), FAILURE])
    heading, first, second, failed = records(path)
    first[:3] = "0", "corrected", "-1,5"
    second[1] = second[1].removeprefix("'")
    total = ["Total", "", "-1,5", "", "", "", ""]
    rows = [
        [*map(str.title, heading), "Notes"],
        [*second, "seen"],
        [""] * 8,
        failed,
        [*first, ""],
        [*total, ""],
    ]
    save(path, rows, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)

    earlier = run(path)
    assert (earlier.done, earlier.others) == ({"000", "001"}, 1)
    assert [row[:-1] for row in records(path, delimiter=delimiter)] == [
        ["file", "text", "sum", "other", "status", "error", "Notes"],
        ["0", "corrected", "-1,5", "", "ok", "", ""],
        ["001", "'=1+1;日本", "", "", "ok", "", "seen"],
        ["002", "x\n", "", "", "ok", "", ""],
        total,
    ]


def test_a_persons_last_row_needs_no_line_end(path):
    run(path)
    path.write_bytes(path.read_bytes() + b"Total,,-1.5,,,,")
    assert run(path).others == 1 and records(path)[-1][:3] == ["Total", "", "-1.5"]


def assert_refused(path, message, batch=BATCH):
    before = path.read_bytes()
    with pytest.raises(CommandError, match=message):
        CsvResults(path, batch)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.replace("é".encode(), b"\xe9"), "CSV UTF-8"),
        (lambda data: data.decode().encode("utf-16"), "CSV UTF-8"),
        (lambda data: data.replace(b"_v1", b"_v2"), "this release's results"),
        (lambda data: data.replace(b",sum,", b",total,"), "one column 'sum', and has 0"),
        (lambda data: data.replace(b",other,", b",sum,"), "one column 'sum', and has 2"),
        (lambda data: data.replace(b"001,", b"001,a,"), "cells in row 3"),
        (lambda data: data.replace(b"001,", b'001,"'), "cells in row 3"),
        (lambda data: data.replace(b'"x\n"', b'"x\n'), "cells in row 4"),
        (lambda data: data.replace(b"-1.5,,ok", b"-1.5,,failed"), "row 2 .* 'text' is filled in"),
    ],
)
def test_a_file_that_might_lose_a_row_is_refused(path, edit, message):
    run(path)
    path.write_bytes(edit(path.read_bytes()))
    assert_refused(path, message)


def test_rows_of_another_question_or_of_a_changed_file_are_never_mixed_in(path):
    run(path)
    strangers = batch_of(6, having("text")).items[3:]
    assert_refused(path, "--schema", replace(batch_of(0, having("text")), items=strangers))
    assert_refused(path, "001 has changed", replace(BATCH, items=[replace(BATCH.items[1], id="x")]))
    assert run(path, replace(BATCH, items=strangers)).others == 3 and len(records(path)) == 7


def test_a_file_of_failures_takes_another_schema(path):
    run(path, results=[FAILURE] * 3)
    assert cells_for(path, having("a"), {"a": 1}) == {"a": "1", "other": ""}


def test_a_save_during_the_run_stops_it(path):
    table = CsvResults(path, BATCH)
    path.write_bytes(saved := path.read_bytes() + b"mine")
    for step in (lambda: table.add(BATCH.items[0], result({})), table.finish):
        with pytest.raises(CommandError, match="another program"):
            step()
    assert path.read_bytes() == saved


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_is_read_bare_or_as_a_request_has_it(path, encoding):
    named = {"name": "a", "schema": having("é", "schema")}
    for given in (named["schema"], named, {"type": "json_schema", "json_schema": named}):
        path.write_text(json.dumps(given, ensure_ascii=False), encoding)
        assert fields_of(read_schema(path)) == [("é",), ("schema",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"type": "object",\n}', "line 2 column 1"),
        ('{"sum": 1}', "no JSON schema"),
        ("[]", "no J"),
    ],
)
def test_what_is_no_schema_is_refused(path, text, message):
    path.write_text(text)
    with pytest.raises(CommandError, match=message):
        read_schema(path)
