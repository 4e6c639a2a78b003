"""The requests of a batch. Each is held in memory only during its turn."""

import codecs
import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from blake3 import blake3

from epd_cli.terminal.gateway import CHAT, CommandError, Json, chat_body, image_part, user_message
from epd_cli.terminal.settings import Asking

_PICTURES = "avif bmp gif heic heif jfif jpeg jpg png tif tiff webp"
_ROUTES = (CHAT, "/v1/completions")


@dataclass(frozen=True)
class Item:
    custom_id: str
    id: str  # a digest of what is asked, by which a later run knows its own results
    load: Callable[[], tuple[str, Json]]  # the route and the body; raises CommandError or OSError


def read(source: Path, prompt: str | None, asking: Asking) -> list[Item]:
    if source.is_dir() != (prompt is not None):
        raise CommandError("a folder needs --prompt, and a JSONL file takes none")
    items = list(_lines(source) if prompt is None else _pictures(source, prompt, asking))
    if not items:
        raise CommandError(f"{source} has no {'pictures' if source.is_dir() else 'requests'}")
    return items


def _id(data: bytes) -> str:
    return f"batch_req_{blake3(data).hexdigest(12)}"


def _content_digest(path: Path) -> str:
    try:
        return blake3().update_mmap(path).hexdigest()
    except OSError:  # reported when the item's turn comes
        return ""


def _pictures(folder: Path, prompt: str, asking: Asking) -> Iterator[Item]:
    def load(path: Path) -> tuple[str, Json]:
        return CHAT, chat_body([user_message([image_part(path, asking)], prompt)], asking)

    settings = dict(vars(asking))
    for later in ("reasoning_effort", "adapter"):
        if settings[later] is None:  # so that results from before that flag keep their ids
            del settings[later]
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if path.suffix[1:].lower() in _PICTURES.split() and not (is_hidden or path.is_dir()):
            asked = json.dumps([str(name), _content_digest(path), prompt, settings])
            yield Item(str(name), _id(asked.encode()), partial(load, path))


def _lines(path: Path) -> Iterator[Item]:
    def load(number: int, offset: int) -> tuple[str, Json]:
        with path.open("rb") as file:
            file.seek(offset)
            return _route_and_body(_request(file.readline(), number), number)

    def refuse(reason: str) -> tuple[str, Json]:
        raise CommandError(reason)

    seen: dict[str, int] = {}  # the line that has each custom_id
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
            yield Item(name, _id(content), loader)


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
