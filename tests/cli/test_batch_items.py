"""Each line of a batch file is a request, or a failure with its number. No line stops the rest."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epd_cli.terminal.batch.requests import read_requests
from epd_cli.terminal.gateway import CHAT, CommandError

BODY = {"messages": [{"role": "user", "content": "é\u2028\x85"}]}


def line(**fields):
    return json.dumps({"body": BODY, **fields}, ensure_ascii=False).encode()


def outcomes(path, *lines):
    """By custom_id: the route and the body, or the message."""

    def outcome(item):
        try:
            return item.load()
        except CommandError as error:
            return str(error)

    path.write_bytes(b"\n".join(lines))
    items = read_requests(path).items
    assert len({item.custom_id for item in items}) == len(items)
    return {item.custom_id: outcome(item) for item in items}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"\f" + line(), "line 3 is not valid JSON: Expecting value at column 1"),
        (b'{"a": "\f"}', "line 3 is not valid JSON: Invalid control character at column 8"),
        (b'{"body": {}\r', "line 3 is not valid JSON: Expecting ',' delimiter at column 12"),
        (b"{} {}", "line 3 is not valid JSON: Extra data at column 4"),
        (b'{"a": "\xe9"}', "line 3 is not UTF-8: 'utf-8' codec can't decode byte 0xe9"),
        (b"[" * 100_000, "line 3 cannot be read"),
        (b"[%b]" % line(), "line 3 is not a JSON object"),
        (line(url="/v1/embeddings"), "line 3: `url` must be"),
        (line(body="Hi"), "line 3: `body` must be"),
        (line(custom_id="a"), "line 3: custom_id 'a' is taken by line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_fails_with_its_number_and_the_reason(tmp_path, bad, message):
    done = outcomes(tmp_path / "in.jsonl", line(custom_id="a"), b"\f", bad, line(custom_id="b"))
    assert done.pop("line-3").startswith(message)
    assert done == {"a": (CHAT, BODY), "b": (CHAT, BODY)}


def test_lines_are_read_as_other_programs_write_them(tmp_path):
    joined = b"\xef\xbb\xbf%b\r" % line(custom_id=7, method="POST", url="/chat/completions")
    unnamed = line(custom_id=None, url=None)
    done = outcomes(tmp_path / "in.jsonl", unnamed, joined, unnamed)
    assert done == dict.fromkeys(["line-1", "7", "line-3"], (CHAT, BODY))


PIECES = [b"{", b"}", b"[", b'"', b",", b":", b"\r", b"\f", b"\0", b"\xff", b"\xef\xbb\xbf", b"NaN"]
PIECES += [b'"custom_id"', b'"line-2"', b'"url"', b'"body"', b'"\\ud83d"', b"9" * 5000, b"\n"]
NOISE = st.lists(st.sampled_from(PIECES) | st.binary(max_size=2), max_size=6).map(b"".join)
VALUES = st.sampled_from([None, "line-2", "line-3", 1, [], {}, CHAT])
LINES = st.builds(line, custom_id=VALUES, url=VALUES, body=VALUES)
SPLICED = st.builds(
    lambda text, at, noise: text[:at] + noise + text[at:], LINES, st.integers(0, 60), NOISE
)


@given(lines=st.lists(NOISE | LINES | SPLICED, max_size=4))
def test_no_line_stops_the_others(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "fuzzed.jsonl"
    done = outcomes(path, line(custom_id="first"), *lines, line(custom_id="last"))
    assert done["first"] == done["last"] == (CHAT, BODY)
    assert all(isinstance(each, tuple) or each.startswith("line ") for each in done.values())
