"""The items of a folder, or of one file: the same question about each file or each page."""

import contextlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from blake3 import blake3

from epd.documents.pages import count_pages, is_document
from epd.errors import InvalidRequest
from epd_cli.terminal.batch.items import Batch, Item, refuse, request_id
from epd_cli.terminal.batch.schema import response_format
from epd_cli.terminal.gateway import (
    CHAT,
    CommandError,
    Json,
    chat_body,
    data_url,
    image_part,
    user_message,
    video_part,
)
from epd_cli.terminal.settings import Asking
from epd_gateway.media.formats import PDF, identify
from epd_gateway.media.images import IMAGE_FORMATS
from epd_gateway.media.videos import VIDEO_FORMATS

_SUFFIXES = "avif bmp gif heic heif jfif jpeg jpg pdf png tif tiff webp avi m4v mkv mov mp4 webm"
_MEDIA = {PDF, *IMAGE_FORMATS, *VIDEO_FORMATS}
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Question:
    prompt: str
    asking: Asking
    schema: Json | None
    per_page: bool

    def identity(self) -> list[object]:
        """Without the later flags that are unset, so that earlier results keep their ids."""
        settings = dict(vars(self.asking), schema=self.schema)
        for later in ("reasoning_effort", "adapter", "keep_special_tokens", "schema"):
            if settings[later] in (None, False):
                del settings[later]
        if self.schema:  # only whole answers are kept, and they do not depend on the limit
            del settings["max_tokens"]
        return [self.prompt, settings]

    def body(self, data: bytes, page: int | None) -> Json:
        kind, url = identify(data), data_url(data)
        is_video = kind in VIDEO_FORMATS and kind not in IMAGE_FORMATS
        part = video_part(url) if is_video else image_part(url, self.asking)
        body = chat_body([user_message([part], self.prompt)], self.asking)
        pages = {"media_io_kwargs": {"document": {"pages": str(page)}}} if page else {}
        return body | pages | response_format(self.schema)


def read_files(source: Path, question: Question) -> Batch:
    folder = source if source.is_dir() else source.parent
    found = {path: is_media(path) for path in sorted(_walk(source))}
    taken = [path for path in found if found[path]]
    # Each count of pages waits for a process of its own.
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        by_file = threads.map(partial(_items, folder, question), taken)
        items = [item for items in by_file for item in items]
    asked = json.dumps([*question.identity(), question.per_page]).encode()
    skipped = [path for path in found if not found[path]]
    return Batch(items, request_id(asked), question.schema, question.per_page, skipped)


def _walk(path: Path) -> Iterator[Path]:
    """All that is not hidden. A folder is itself listed if it is a link or cannot be read."""
    try:
        entries = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    except OSError:
        yield path
        return
    for entry in entries:
        yield from [entry] if entry.is_symlink() else _walk(entry)


def is_media(path: Path) -> bool:
    """A file with a known suffix counts whatever it holds, so that a damaged one fails."""
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113  (never raise)
        return False
    if path.suffix[1:].lower() in _SUFFIXES.split():
        return True
    with contextlib.suppress(OSError), path.open("rb") as file:
        kind = identify(file.read(_HEAD_BYTES))
        return kind in _MEDIA and not (kind == "TIFF" and path.suffix)  # as a camera's raw file is
    return False


def _items(folder: Path, question: Question, path: Path) -> list[Item]:
    name = str(path.relative_to(folder))
    digest = ""
    with contextlib.suppress(OSError):  # reported when the item's turn comes
        digest = blake3().update_mmap(path).hexdigest()

    def load(page: int | None) -> tuple[str, Json]:
        if blake3(data := path.read_bytes()).hexdigest() != digest:
            raise CommandError("the file changed during the run")
        return CHAT, question.body(data, page)

    def item(page: int | None) -> Item:
        custom_id = f"{name}#page={page}" if page else name
        asked = json.dumps([custom_id, digest, *question.identity()]).encode()
        return Item(custom_id, request_id(asked), partial(load, page), name, page)

    try:
        if question.per_page and is_document(data := path.read_bytes()):
            return [item(page) for page in range(1, count_pages(data) + 1)]
    except (InvalidRequest, OSError) as error:
        return [Item(name, item(None).id, partial(refuse, str(error)), name)]
    return [item(None)]
