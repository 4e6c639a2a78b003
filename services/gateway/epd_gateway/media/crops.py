"""Reads the crop that a container declares, which PyAV and Pillow neither apply nor report.

Each function returns the box to show, or None if there is none or it does not fit the picture.
"""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator

from epd.models.layout import Size

Box = tuple[int, int, int, int]  # left, top, right and bottom
_Children = Callable[[memoryview], Iterator[tuple[bytes, memoryview]]]

_MAX_CHILDREN = 1024
# What comes before the children, in the boxes that have fields of their own.
_SAMPLE_TABLE_BYTES, _SAMPLE_ENTRY_BYTES, _VERSION_BYTES = 8, 78, 4
_SEGMENT, _TRACKS, _TRACK, _VIDEO = b"\x18\x53\x80\x67", b"\x16\x54\xae\x6b", b"\xae", b"\xe0"
_MARGINS = (b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa")  # in the order of a `Box`
_PIXEL_SIZE = (b"\xb0", b"\xba")
_ABSENT_OR_DAMAGED = (LookupError, ValueError, ZeroDivisionError, struct.error)


def of_mp4(data: bytes, track: int, size: Size) -> Box | None:
    with contextlib.suppress(*_ABSENT_OR_DAMAGED):
        trak = _find(_boxes, memoryview(data), b"moov", b"trak")[track]
        table = _find(_boxes, trak, b"mdia", b"minf", b"stbl", b"stsd")[0]
        (_, entry), *_ = _boxes(table[_SAMPLE_TABLE_BYTES:])
        return _clean_aperture(_find(_boxes, entry[_SAMPLE_ENTRY_BYTES:], b"clap")[0], size)
    return None


def of_avif(data: bytes, size: Size) -> Box | None:
    with contextlib.suppress(*_ABSENT_OR_DAMAGED):
        meta = _find(_boxes, memoryview(data), b"meta")[0][_VERSION_BYTES:]
        primary = int.from_bytes(_find(_boxes, meta, b"pitm")[0][_VERSION_BYTES:])
        properties = list(_boxes(_find(_boxes, meta, b"iprp", b"ipco")[0]))
        numbers = dict(_associations(_find(_boxes, meta, b"iprp", b"ipma")[0]))[primary]
        return _clean_aperture(dict(properties[n - 1] for n in numbers if n)[b"clap"], size)
    return None


def of_matroska(data: bytes, track: int, size: Size) -> Box | None:
    with contextlib.suppress(*_ABSENT_OR_DAMAGED):
        entry = _find(_elements, memoryview(data), _SEGMENT, _TRACKS, _TRACK)[track]
        video = _elements(_find(_elements, entry, _VIDEO)[0])
        values = {name: int.from_bytes(content[:8]) for name, content in video}
        left, top, right, bottom = (values.get(name, 0) for name in _MARGINS)
        # Where the sizes differ, the decoder has cropped already.
        if tuple(values[name] for name in _PIXEL_SIZE) == size:
            return _fitting((left, top, size[0] - right, size[1] - bottom), size)
    return None


def _clean_aperture(clap: memoryview, size: Size) -> Box | None:
    """Four fractions: a size, and how far its centre is from the picture's."""
    fields = struct.unpack_from(">4IiIiI", clap)
    width, height, across, down = (fields[i] / fields[i + 1] for i in range(0, 8, 2))
    left, top = int((size[0] - width) / 2 + across), int((size[1] - height) / 2 + down)
    return _fitting((left, top, left + round(width), top + round(height)), size)


def _fitting(box: Box, size: Size) -> Box | None:
    left, top, right, bottom = box
    fits = 0 <= left < right <= size[0] and 0 <= top < bottom <= size[1]
    return box if fits and box != (0, 0, *size) else None


def _find(children: _Children, parent: memoryview, *path: bytes) -> list[memoryview]:
    """All that have the path's last name, beneath the first of each name before it."""
    found = [content for name, content in children(parent) if name == path[0]]
    return found if len(path) == 1 else _find(children, found[0], *path[1:])


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """ISO base media: a length, a name and the content."""
    for _ in range(_MAX_CHILDREN):
        if len(data) < 8:
            return
        length, start = int.from_bytes(data[:4]) or len(data), 8
        if length == 1:
            length, start = int.from_bytes(data[8:16]), 16
        yield bytes(data[4:8]), data[start:length]
        data = data[max(length, start) :]


def _associations(ipma: memoryview) -> Iterator[tuple[int, list[int]]]:
    """Each item's id, and its properties' numbers, whose top bits say something else."""
    id_bytes, number_bytes = 4 if ipma[0] else 2, 2 if ipma[3] & 1 else 1
    rest, mask = ipma[8:], (1 << 8 * number_bytes - 1) - 1
    for _ in range(min(int.from_bytes(ipma[4:8]), _MAX_CHILDREN)):
        starts = range(id_bytes + 1, id_bytes + 2 + rest[id_bytes] * number_bytes, number_bytes)
        numbers = [int.from_bytes(rest[a:b]) & mask for a, b in itertools.pairwise(starts)]
        yield int.from_bytes(rest[:id_bytes]), numbers
        rest = rest[starts[-1] :]


def _elements(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """EBML: a name, a length and the content. The first set bit of each of the two ends it."""
    for _ in range(_MAX_CHILDREN):
        if not data or len(data) <= (name_bytes := 9 - data[0].bit_length()):
            return
        length_bytes = 9 - data[name_bytes].bit_length()
        start = name_bytes + length_bytes
        length = int.from_bytes(data[name_bytes:start]) & (1 << 7 * length_bytes) - 1
        is_open = length == (1 << 7 * length_bytes) - 1  # as in a live recording
        end = len(data) if is_open else start + length
        yield bytes(data[:name_bytes]), data[start:end]
        data = data[end:]
