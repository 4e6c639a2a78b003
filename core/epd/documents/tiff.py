"""Finds a TIFF's pages among its thumbnails, masks and pyramid levels."""

import io
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from PIL import TiffTags
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Directory

from epd.errors import InvalidRequest

_SIGNATURES = (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")
_REDUCED, _PAGE, _MASK = 1, 2, 4  # bits of NewSubfileType
_OLD_REDUCED = 2  # a value of SubfileType
_MAX_TAGS = 1 << 19  # of all directories, which may overlap. A page has about 20
_TAG_BYTES = 1024  # a longer value counts as several tags
_THUMBNAIL_EDGE = 256
_BLOB_TYPES = (TiffTags.BYTE, TiffTags.ASCII, TiffTags.UNDEFINED)
_BYTES_PER_TAG_BYTE = 256


@dataclass(frozen=True)
class TiffPage:
    directory: int  # its number in the file
    tag_bytes: int  # the memory that Pillow takes for tags, on its way to this page


def is_tiff(data: bytes) -> bool:
    return data.startswith(_SIGNATURES)


def pages(data: bytes, need: Callable[[int], None] = lambda _: None) -> list[TiffPage]:
    """At least one. `need` is told the memory that reading the tags is about to take."""
    try:
        return list(_pages(data, need)) or [TiffPage(0, 0)]
    except (TypeError, ValueError, IndexError, OverflowError, struct.error):
        raise _damaged() from None


def _pages(data: bytes, need: Callable[[int], None]) -> Iterator[TiffPage]:
    page, most_bytes = None, 0
    for number, tags in enumerate(_directories(data)):
        # Pillow has no public way to ask how long a tag is without unpacking it.
        numbers = (raw for tag, raw in tags._tagdata.items() if _is_unpacked(tags, tag))
        most_bytes = max(most_bytes, _BYTES_PER_TAG_BYTE * sum(map(len, numbers)))
        need(tag_bytes := most_bytes * min(number + 1, 2))  # two directories are held at a time
        if _is_picture(tags) and not (page and _is_smaller_copy(tags, page)):
            page = tags
            yield TiffPage(number, tag_bytes)


def _directories(data: bytes) -> Iterator[Directory]:
    """Up to where the chain ends or loops. Pillow would end one that is cut off in silence."""
    is_big, order = b"+" in data[2:4], "<" if data.startswith(b"II") else ">"
    count, link = (struct.Struct(order + code) for code in ("QQ" if is_big else "HI"))
    header, file = data[: 2 * link.size], io.BytesIO(data)
    offset, seen, tags_read = Directory(header).next, set[int](), 0
    while offset and offset not in seen:
        seen.add(offset)
        (entries,) = count.unpack_from(data, offset)
        end = offset + count.size + entries * (4 + 2 * link.size)
        if end > len(data):
            raise _damaged()
        file.seek(offset)
        tags = Directory(header)
        tags.load(file)
        tags_read += 1 + entries + sum(map(len, tags._tagdata.values())) // _TAG_BYTES
        if tags_read > _MAX_TAGS:
            raise InvalidRequest("The TIFF has too many pages or tags to be read. Split it.")
        yield tags
        (offset,) = link.unpack(data[end : end + link.size].ljust(link.size, b"\0"))


def _damaged() -> InvalidRequest:
    return InvalidRequest("The TIFF cannot be decoded: its list of pages is truncated or damaged.")


def _is_unpacked(tags: Directory, tag: int) -> bool:
    """Whether it becomes a Python object for each value."""
    return tags.tagtype[tag] not in _BLOB_TYPES or tag in (Tag.StripOffsets, Tag.TileOffsets)


def _is_picture(tags: Directory) -> bool:
    """Unless it is marked as a thumbnail or a mask. A damaged one counts, and fails in its turn."""
    marks = tags.get(Tag.NewSubfileType, 0)
    is_extra = marks & (_REDUCED | _MASK) or tags.get(Tag.SubfileType) == _OLD_REDUCED
    return len(tags) > 0 and not is_extra


def _is_smaller_copy(tags: Directory, page: Directory) -> bool:
    """Some writers do not mark these. Pyramids are tiled, which scanned pages are not."""
    (width, height), (full_width, full_height) = (
        (each.get(Tag.ImageWidth, 0), each.get(Tag.ImageLength, 0)) for each in (tags, page)
    )
    same_shape = abs(width * full_height - height * full_width) <= full_width + full_height
    return bool(
        not tags.get(Tag.NewSubfileType, 0) & _PAGE
        and same_shape
        and 0 < width <= (full_width + 1) // 2
        and (Tag.TileWidth in page or max(width, height) <= _THUMBNAIL_EDGE)
    )
