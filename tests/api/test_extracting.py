"""`epd batch` and `epd chat` with documents, videos, schemas and CSV files."""

import csv
import json
from pathlib import Path

from epd_cli.terminal.gateway import printable
from tests.api.gateways import saying
from tests.api.test_terminal import answer, epd, results  # noqa: F401
from tests.support.documents import file_part, pdf_file, text_page, tiff_file
from tests.support.requests import image_part, picture, user

# ruff: noqa: F811

PDF = pdf_file([text_page("One", font_size=200), text_page("Two", font_size=200)])
SCHEMA = {
    "type": "object",
    "properties": {"status": {"const": "=paid"}, "sum": {"const": -5}},
    "required": ["status", "sum"],
    "additionalProperties": False,
}


def rows(file):
    with Path(file).open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines))


def texts(file):
    answered = {name: line for name, line in results(file).items() if not line["error"]}
    choices = {name: line["response"]["body"]["choices"] for name, line in answered.items()}
    return {name: choice["message"]["content"] for name, (choice,) in choices.items()}


def folder_of(**files):
    Path("in").mkdir()
    for name, data in files.items():
        Path("in", name.replace("_", ".")).write_bytes(data)


def test_pages_are_asked_one_by_one_and_replayed(api, epd):
    folder_of(
        a_pdf=PDF,
        b_TIF=tiff_file([picture(2), picture(3)]),
        c=Path("a cat.png").read_bytes(),
        d_pdf=pdf_file([text_page("x")], locked=True),
        e_docx=b"PK\x03\x04",
        _hidden=b"",
    )
    flags = ("--prompt", "What?", "--per-page")
    run = epd("batch", "in", *flags, "--output", "in/out.jsonl")
    assert run.exit_code == 1 and "5 answered, 1 failed" in run.stderr
    assert "1 skipped, as no picture, document or video: in/e.docx\n" in run.stderr
    assert "password" in results("in/out.jsonl")["d.pdf"]["error"]["message"]
    alone = {
        "a.pdf#page=1": image_part(pdf_file([text_page("One", font_size=200)])),
        "a.pdf#page=2": image_part(pdf_file([text_page("Two", font_size=200)])),
        "b.TIF#page=1": picture(2),
        "b.TIF#page=2": picture(3),
        "c": picture(1),
    }
    assert texts("in/out.jsonl") == {n: answer(api, user(p, "What?")) for n, p in alone.items()}

    again = epd("batch", "in", *flags, "--output", "in/out.jsonl").stderr
    assert "0 answered, 1 failed, 5 done before" in again and "1 skipped" in again
    replay = epd("replay", "in", "in/out.jsonl", *flags)
    assert replay.exit_code == 0 and "5 same, 0 different, 0 failed, 1 without" in replay.stdout

    whole = epd("batch", "in/a.pdf", "--prompt", "What?", "--output", "in/out.jsonl")
    assert "5 kept in in/out.jsonl that no item of this run asked for" in whole.stderr
    assert texts("in/out.jsonl")["a.pdf"] == answer(api, user(image_part(PDF), "What?"))


def test_json_that_was_cut_off_fails_until_the_limit_is_raised(epd):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    command = ("batch", "a cat.png", "--prompt", "What?", "--schema", "schema.json")
    command += ("--output", "out.CSV")
    short = epd(*command)
    assert short.exit_code == 1 and "1 cut off by the length limit: a cat.png" in short.stderr
    (row,) = rows("out.CSV")
    assert (row["status"], row["sum"], row["other"][:2]) == ("failed", "", '{"')

    for limit, counts in (("100", "1 answered"), ("200", "1 done before")):
        run = epd(*command, "--max-tokens", limit)
        assert run.exit_code == 0 and counts in run.stderr and "cut off" not in run.stderr
    (row,) = rows("out.CSV")
    assert (row["answer.status"], row["sum"], row["status"]) == ("'=paid", "-5", "ok")
    assert "needs JSONL" in epd("replay", "a cat.png", "out.CSV", "--prompt", "What?").stderr


def test_plain_answers_that_were_cut_off_are_counted_in_every_run(epd):
    bodies = {
        "whole": saying("yes"),
        "cut": saying("x" * 99, max_tokens=1),
        "two": saying("a", n=2),
    }
    lines = (json.dumps({"custom_id": name, "body": body}) for name, body in bodies.items())
    Path("in.jsonl").write_text("\n".join(lines))
    for output, status in (("out.jsonl", 0), ("out.csv", 1)) * 2:
        run = epd("batch", "in.jsonl", "--output", output)
        assert run.exit_code == status and "1 cut off by the length limit: cut." in run.stderr
    whole, cut, two = rows("out.csv")
    assert (whole["custom_id"], whole["answer"], cut["status"]) == ("whole", "yes", "cut off")
    assert "several choices" in two["error"]


def test_a_schema_holds_for_a_batch_files_requests(epd):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    chat = {"messages": [user("Hi")], "max_tokens": 100}
    requests = [
        {"body": chat},
        {"url": "/v1/completions", "body": {"prompt": "Hi", "max_tokens": 100}},
        {"body": chat | {"stop": ["sum"]}},
        {"body": chat | {"response_format": {"type": "json_object"}}},
        {"body": saying("yes")},
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, requests)))
    assert epd("batch", "in.jsonl", "--schema", "schema.json", "--output", "out.csv").exit_code == 1
    assert [row["sum"] for row in rows("out.csv")] == ["-5", "-5", "", "", ""]
    assert [row["status"] for row in rows("out.csv")][2:] == ["failed"] * 3


def test_a_schema_that_cannot_be_enforced_ends_the_run(epd):
    Path("schema.json").write_text('{"type": "array", "uniqueItems": true}')
    run = epd("batch", "a cat.png", "--prompt", "What?", "--schema", "schema.json")
    assert run.exit_code == 1 and "--schema is refused" in run.stderr
    assert "uniqueItems" in run.stderr


def test_chat_attaches_files(api, epd):
    Path("a.pdf").write_bytes(PDF)
    expected = printable(answer(api, user(file_part(PDF), "What?"))) + "\n"
    assert epd("chat", "What?", "--file", "a.pdf").stdout == expected
    assert epd("chat", input="/file a.pdf\nWhat?\n").stdout == expected
