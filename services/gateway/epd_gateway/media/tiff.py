"""Finds a TIFF's one page among its thumbnails, masks and pyramid levels."""

import io
from collections.abc import Callable, Iterator

from PIL import TiffTags
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Directory

from epd.errors import InvalidRequest

_REDUCED, _PAGE, _MASK = 1, 2, 4  # bits of NewSubfileType
_OLD_REDUCED = 2  # a value of SubfileType
_MAX_DIRECTORIES = 64  # a pyramid of the largest picture has half as many
_THUMBNAIL_EDGE = 256
_BLOB_TYPES = (TiffTags.BYTE, TiffTags.ASCII, TiffTags.UNDEFINED)
_BYTES_PER_TAG_BYTE = 256


def only_page(data: bytes, reserve_more: Callable[[int], None]) -> int:
    """The number of its directory. Raises `InvalidRequest` if there are several pages."""
    directories = enumerate(_directories(data, reserve_more))
    pages = ((number, tags) for number, tags in directories if not _is_marked_extra(tags))
    number, page = next(pages, (0, None))
    if page and not all(_is_smaller_copy(other, page) for _, other in pages):
        raise InvalidRequest(
            "The TIFF has several pages, and an image has one. Send each page as its own image."
        )
    return number


def _directories(data: bytes, reserve_more: Callable[[int], None]) -> Iterator[Directory]:
    """Those that hold a picture, up to where the chain is broken or loops."""
    header, file = data[: 16 if b"+" in data[2:4] else 8], io.BytesIO(data)
    offset, seen = Directory(header).next, set[int]()
    while 0 < offset < len(data) and offset not in seen and len(seen) < _MAX_DIRECTORIES:
        seen.add(offset)
        file.seek(offset)
        tags = Directory(header)
        tags.load(file)
        # Pillow has no public way to ask how long a tag is without unpacking it.
        numbers = (raw for tag, raw in tags._tagdata.items() if _is_unpacked(tags, tag))
        reserve_more(_BYTES_PER_TAG_BYTE * sum(map(len, numbers)))
        if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
            return
        yield tags
        offset = tags.next


def _is_unpacked(tags: Directory, tag: int) -> bool:
    """Whether it becomes a Python object for each value."""
    return tags.tagtype[tag] not in _BLOB_TYPES or tag in (Tag.StripOffsets, Tag.TileOffsets)


def _is_marked_extra(tags: Directory) -> bool:
    marks = tags.get(Tag.NewSubfileType, 0)
    return bool(marks & (_REDUCED | _MASK)) or tags.get(Tag.SubfileType) == _OLD_REDUCED


def _is_smaller_copy(tags: Directory, page: Directory) -> bool:
    """Some writers do not mark these. Pyramids are tiled, which scanned pages are not."""
    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    full_width, full_height = page[Tag.ImageWidth], page[Tag.ImageLength]
    same_shape = abs(width * full_height - height * full_width) <= full_width + full_height
    return bool(
        not tags.get(Tag.NewSubfileType, 0) & _PAGE
        and same_shape
        and width <= (full_width + 1) // 2
        and (Tag.TileWidth in page or max(width, height) <= _THUMBNAIL_EDGE)
    )
