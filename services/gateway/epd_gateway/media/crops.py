"""Reads the crop that a container declares, which PyAV and Pillow neither apply nor report.

Each function returns the box to show, or None if there is none or it does not fit the picture.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterator

from epd.models.layout import Size
from epd_gateway.media.containers import MAX_CHILDREN, boxes, elements, find

Box = tuple[int, int, int, int]  # left, top, right and bottom

# What comes before the children, in the boxes that have fields of their own.
_SAMPLE_TABLE_BYTES, _SAMPLE_ENTRY_BYTES, _VERSION_BYTES = 8, 78, 4
_SEGMENT, _TRACKS, _TRACK, _VIDEO = b"\x18\x53\x80\x67", b"\x16\x54\xae\x6b", b"\xae", b"\xe0"
_MARGINS = (b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa")  # in the order of a `Box`
_PIXEL_SIZE = (b"\xb0", b"\xba")
_ABSENT_OR_DAMAGED = (LookupError, ValueError, ZeroDivisionError, struct.error)


def of_mp4(data: bytes, track: int, size: Size) -> Box | None:
    with contextlib.suppress(*_ABSENT_OR_DAMAGED):
        trak = find(boxes, memoryview(data), b"moov", b"trak")[track]
        table = find(boxes, trak, b"mdia", b"minf", b"stbl", b"stsd")[0]
        (_, entry), *_ = boxes(table[_SAMPLE_TABLE_BYTES:])
        return _clean_aperture(find(boxes, entry[_SAMPLE_ENTRY_BYTES:], b"clap")[0], size)
    return None


def of_avif(data: bytes, size: Size) -> Box | None:
    with contextlib.suppress(*_ABSENT_OR_DAMAGED):
        meta = find(boxes, memoryview(data), b"meta")[0][_VERSION_BYTES:]
        primary = int.from_bytes(find(boxes, meta, b"pitm")[0][_VERSION_BYTES:])
        properties = list(boxes(find(boxes, meta, b"iprp", b"ipco")[0]))
        numbers = dict(_associations(find(boxes, meta, b"iprp", b"ipma")[0]))[primary]
        return _clean_aperture(dict(properties[n - 1] for n in numbers if n)[b"clap"], size)
    return None


def of_matroska(data: bytes, track: int, size: Size) -> Box | None:
    with contextlib.suppress(*_ABSENT_OR_DAMAGED):
        entry = find(elements, memoryview(data), _SEGMENT, _TRACKS, _TRACK)[track]
        video = elements(find(elements, entry, _VIDEO)[0])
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


def _associations(ipma: memoryview) -> Iterator[tuple[int, list[int]]]:
    """Each item's id, and its properties' numbers, whose top bits say something else."""
    id_bytes, number_bytes = 4 if ipma[0] else 2, 2 if ipma[3] & 1 else 1
    rest, mask = ipma[8:], (1 << 8 * number_bytes - 1) - 1
    for _ in range(min(int.from_bytes(ipma[4:8]), MAX_CHILDREN)):
        starts = range(id_bytes + 1, id_bytes + 2 + rest[id_bytes] * number_bytes, number_bytes)
        numbers = [int.from_bytes(rest[a:b]) & mask for a, b in itertools.pairwise(starts)]
        yield int.from_bytes(rest[:id_bytes]), numbers
        rest = rest[starts[-1] :]
