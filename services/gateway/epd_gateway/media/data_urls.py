"""Decodes data URLs as clients really write them. The declared media type is ignored."""

import re
from urllib.parse import unquote_to_bytes

import pybase64

from epd.errors import InvalidRequest
from epd_gateway.media.limits import check_bytes

_MAX_HEADER_CHARS = 4096
# A quoted parameter, such as a file name, may hold a comma.
_HEADER = re.compile(r'(?:"[^"]*+"|[^,])*+,')
_BASE64_PARAMETER = re.compile(r"[:;]\s*base64\s*[;,]", re.IGNORECASE)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\r\n\f"
# Each piece ends just before a percent sign, so no escape is cut in two.
_PIECE = re.compile(rb".{1,65536}[^%]*", re.DOTALL)


def decode_data_url(url: str, max_bytes: int) -> bytes:
    header = _HEADER.match(url, 0, _MAX_HEADER_CHARS)
    if header is None:
        raise InvalidRequest("The data URL has no comma between its media type and its data.")
    payload = url[header.end() :]
    try:
        data = _decode_base64(payload) if _BASE64_PARAMETER.search(header[0]) else _unquote(payload)
    except ValueError:
        raise InvalidRequest("The data URL does not hold valid base64.") from None
    check_bytes(len(data), max_bytes)
    return data


def _decode_base64(payload: str) -> bytes:
    # Both passes validate: a lenient decoder skips stray characters and returns shifted bytes.
    try:
        return pybase64.b64decode(payload, validate=True)
    except ValueError:
        digits = _unquote(payload).translate(_STANDARD_ALPHABET, _WHITESPACE).rstrip(b"=")
        return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)


def _unquote(payload: str) -> bytes:
    quoted = payload.encode(errors="replace")
    if b"%" not in quoted:
        return quoted
    # In one call, `unquote_to_bytes` would hold an object per escape: many times the input's size.
    return b"".join(unquote_to_bytes(piece[0]) for piece in _PIECE.finditer(quoted))
