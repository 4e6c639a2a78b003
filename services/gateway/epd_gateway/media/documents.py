"""Reads an attached file as what it holds: a picture, pages, a video or text."""

import json

from epd.errors import InvalidRequest
from epd_gateway.media.formats import PDF, identify
from epd_gateway.media.images import IMAGE_FORMATS
from epd_gateway.media.videos import VIDEO_FORMATS
from epd_gateway.request import File, Image, Media, Video


def enclosed(title: str, *parts: str | Media) -> tuple[str | Media, ...]:
    """Keeps a document apart from the question, which a template would not."""
    label = f" title={json.dumps(title, ensure_ascii=False)}" if title else ""
    return f"<document{label}>\n", *parts, "\n</document>\n"


def as_media(file: File, data: bytes) -> Image | Video | None:
    """By its bytes, since names and media types are often wrong. None if it may be text."""
    kind = identify(data)
    if kind != PDF and b"\0" not in data:  # text may start as a format does, such as with "GIF89a"
        return None
    if kind == PDF or kind in IMAGE_FORMATS:
        return Image(data, file.detail, file.param, file.kwargs)
    if kind in VIDEO_FORMATS:
        return Video(data, file.param, file.kwargs)
    raise _unreadable(kind)


def as_text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise _unreadable("not in UTF-8") from None


def _unreadable(kind: str) -> InvalidRequest:
    return InvalidRequest(f"The file is {kind}. Files must be PDFs, images, videos or UTF-8 text.")
