"""Tells a JPEG that lacks only its end marker from one that lacks some of its picture."""

import io
import itertools
import re

from PIL import ImageChops
from PIL.JpegImagePlugin import JpegImageFile

from epd.errors import InvalidRequest

_END = b"\xff\xd9"
# A scan's header: its components with their tables, its last coefficient and its bit positions.
_SCAN = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e].", re.DOTALL)
# Encoders write about ten. Each costs a few bytes in the file and a pass over the whole picture.
_MAX_SCANS = 500
# Reads as more of the picture wherever a file was cut, even just before a restart marker.
_NOISE = b"".join(bytes([*range(129, 255, 2), 0xFF, 0xD0 + number]) for number in range(8)) * 2


def check_scans(image: JpegImageFile, data: bytes) -> None:
    if image.info.get("progressive") and len(_scans(image, data)) > _MAX_SCANS:
        raise InvalidRequest(f"The progressive JPEG has more than {_MAX_SCANS} scans.")


def has_several_scans(unloaded: JpegImageFile, data: bytes) -> bool:
    first_components = data[_first_scan(unloaded, data) + 4]
    return bool(unloaded.info.get("progressive")) or first_components < unloaded.layers


def load_without_end_marker(data: bytes) -> JpegImageFile:
    """Raises `OSError` if more than the marker is missing.

    Given a marker, libjpeg makes up whatever is missing, and Pillow hides its warning. But only a
    file that is whole gives the same pixels when there is noise before that marker.
    """
    data = data.removesuffix(_END[:1])
    image, noisy = (JpegImageFile(io.BytesIO(data + end)) for end in (_END, _NOISE + _END))
    finished = {
        component
        for header in _scans(image, data)
        for component in header[:-3:2]
        if header[-2] == 63 and header[-1] & 0x0F == 0
    }
    if len(finished) < image.layers or ImageChops.difference(image, noisy).getbbox():
        raise OSError("the picture is cut short")
    return image


def _scans(unloaded: JpegImageFile, data: bytes) -> list[bytes]:
    """Their headers, up to one past the limit."""
    starts = itertools.islice(_SCAN.finditer(data, _first_scan(unloaded, data)), _MAX_SCANS + 1)
    return [data[start.end() : start.start() + 2 + start[0][3]] for start in starts]


def _first_scan(unloaded: JpegImageFile, data: bytes) -> int:
    """Pillow stops reading just after its header. Earlier ones are a thumbnail's."""
    assert unloaded.fp is not None
    return data.rindex(b"\xff\xda", 0, unloaded.fp.tell())
