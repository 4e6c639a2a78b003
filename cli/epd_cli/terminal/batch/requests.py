"""The items of a JSONL file in the format of OpenAI's batches."""

import codecs
import contextlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from epd_cli.terminal.batch.items import Batch, Item, refuse, request_id
from epd_cli.terminal.batch.schema import response_format
from epd_cli.terminal.gateway import CHAT, CommandError, Json

_ROUTES = (CHAT, "/v1/completions")


def read_requests(path: Path, schema: Json | None = None) -> Batch:
    question = json.dumps(schema).encode() if schema else b""
    if not (items := list(_lines(path, schema, question))):
        raise CommandError(f"{path} has no requests")
    return Batch(items, request_id(question), schema)


def _lines(path: Path, schema: Json | None, question: bytes) -> Iterator[Item]:
    def load(number: int, offset: int) -> tuple[str, Json]:
        with path.open("rb") as file:
            file.seek(offset)
            route, body = _route_and_body(_request(file.readline(), number), number)
        if schema and body.get("response_format"):
            raise CommandError(f"line {number} has a `response_format` of its own beside --schema")
        return route, body | response_format(schema)

    seen: dict[str, int] = {}  # the line that has each custom_id
    loader: Callable[[], tuple[str, Json]]
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if number == 1 and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise CommandError(f"{path} is in UTF-16; save it as UTF-8")
            start, offset = offset, offset + len(line)
            if not (content := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            name, loader = f"line-{number}", partial(load, number, start)
            with contextlib.suppress(CommandError):  # reported when the item's turn comes
                given = _request(line, number).get("custom_id")
                name = name if given is None else str(given)
            if name in seen:
                taken = f"line {number}: custom_id {name!r} is taken by line {seen[name]}"
                name, loader = f"line-{number}", partial(refuse, taken)
            while name in seen:  # as someone's custom_id
                name += "+"
            seen[name] = number
            yield Item(name, request_id(content + question), loader)


def _request(line: bytes, number: int) -> Json:
    try:
        request = json.loads(line.decode("utf-8-sig").rstrip("\r\n"))
    except UnicodeDecodeError as error:
        raise CommandError(f"line {number} is not UTF-8: {error}") from None
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise CommandError(f"line {number} is not valid JSON: {reason}") from None
    except (ValueError, RecursionError) as error:
        raise CommandError(f"line {number} cannot be read: {error}") from None
    if not isinstance(request, dict):
        raise CommandError(f"line {number} is not a JSON object; put one request on each line")
    return request


def _route_and_body(request: Json, number: int) -> tuple[str, Json]:
    url, body = request.get("url") or CHAT, request.get("body")
    # Azure's batch files leave out the version.
    route = next((route for route in _ROUTES if url in (route, route.removeprefix("/v1"))), None)
    if route is None:
        raise CommandError(f"line {number}: `url` must be {' or '.join(_ROUTES)}")
    if not isinstance(body, dict):
        raise CommandError(f"line {number}: `body` must be an object, which holds the request")
    return route, body
