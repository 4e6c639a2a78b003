"""Decodes data URLs as clients really write them.

They are decoded in pieces, since one call on a whole URL would hold the GIL, and copy the URL.
"""

import io
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

import pybase64

from epd.errors import InvalidRequest
from epd_gateway.media.formats import identify
from epd_gateway.media.limits import check_bytes

Content = bytes | tuple[bytes, ...]
"""A file, or a clip with a file for each frame."""

PIECE_CHARS = 1 << 16

_MAX_HEADER_CHARS = 4096
# A quoted parameter, such as a file name, may hold a comma.
_HEADER = re.compile(r'(?:"[^"]*+"|[^,])*+,')
_BASE64_PARAMETER = re.compile(r"[:;]\s*base64\s*[;,]", re.IGNORECASE)
_FRAME_LIST_TYPE = re.compile(r":\s*video/jpe?g\s*;", re.IGNORECASE)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n\f"


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else sum(map(len, content))


def most_bytes(url: str) -> int:
    """What `url` decodes to is no larger."""
    if _BASE64_PARAMETER.search(_header(url)):
        return len(url) * 3 // 4
    return len(url) if url.isascii() else len(url) * 4


def decode_data_url(url: str, max_bytes: int) -> bytes:
    """The declared media type is ignored."""
    header = _header(url)
    pieces = _unquoted(url, len(header), len(url))
    return _joined(_from_base64(pieces) if _BASE64_PARAMETER.search(header) else pieces, max_bytes)


def decode_video_url(url: str, max_bytes: int, max_frames: int) -> Content:
    """Also takes vLLM's list of frames: `data:video/jpeg;base64,FRAME,FRAME,...`."""
    header = _header(url)
    if not _BASE64_PARAMETER.search(header):
        return decode_data_url(url, max_bytes)
    files: list[bytes] = []
    start, size = len(header), 0
    while start < len(url) or not files:
        if len(files) == max_frames:
            raise InvalidRequest(
                f"The list has more than the limit of {max_frames} frames (--max-video-frames)."
            )
        end = len(url) if (comma := url.find(",", start)) < 0 else comma
        files.append(_joined(_from_base64(_unquoted(url, start, end)), max_bytes, size))
        start, size = end + 1, size + len(files[-1])
    is_list = len(files) > 1 or (_FRAME_LIST_TYPE.search(header) and identify(files[0]) == "JPEG")
    return tuple(files) if is_list else files[0]


def _header(url: str) -> str:
    if header := _HEADER.match(url, 0, _MAX_HEADER_CHARS):
        return header[0]
    raise InvalidRequest("The data URL has no comma between its media type and its data.")


def _unquoted(url: str, start: int, end: int) -> Iterator[bytes]:
    while start < end:
        stop = min(start + PIECE_CHARS, end)
        if stop < end and (escape := url.rfind("%", stop - 2, stop)) >= 0:
            stop = escape
        piece = url[start:stop].encode(errors="replace")
        yield unquote_to_bytes(piece) if b"%" in piece else piece
        start = stop


def _from_base64(pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""  # the digits after the last whole group, and any padding
    for piece in pieces:
        if any(byte in piece for byte in b"-_" + _WHITESPACE):  # much quicker than translating
            piece = piece.translate(_STANDARD_ALPHABET, _WHITESPACE)
        digits, padded, after = (rest + piece).partition(b"=")
        if after.strip(b"="):
            raise _not_base64()
        whole = len(digits) // 4 * 4
        yield _decoded(digits[:whole])
        rest = digits[whole:] + padded
    digits = rest.rstrip(b"=")
    yield _decoded(digits + b"=" * (-len(digits) % 4))


def _decoded(digits: bytes) -> bytes:
    try:
        # A lenient decoder skips stray characters, and returns shifted bytes.
        return pybase64.b64decode(digits, validate=True)
    except ValueError:
        raise _not_base64() from None


def _not_base64() -> InvalidRequest:
    return InvalidRequest("The data URL does not hold valid base64.")


def _joined(pieces: Iterable[bytes], max_bytes: int, earlier_bytes: int = 0) -> bytes:
    data = io.BytesIO()  # which hands its buffer over without a copy
    for piece in pieces:
        check_bytes(earlier_bytes + data.tell() + len(piece), max_bytes)
        data.write(piece)
    return data.getvalue()
