"""The memory that decoding a picture takes, as its headers tell before it is spent."""

import io
import math
from collections.abc import Callable

from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from epd.models.layout import Size
from epd_gateway.media import heic
from epd_gateway.media.jpeg import has_several_scans

Reserve = Callable[[int, Size | None], None]
"""Is told the most that decoding is about to take and, once it is known, the picture's size."""

_DECODER_BYTES = 4 << 20  # its tables, and a colour transform's
# For each pixel, besides Pillow's picture: the library's own planes, and a copy on the way out.
# The second number is for a picture with alpha, with more than 8 bits, or in lossless WebP.
_DECODER_BYTES_PER_PIXEL = {
    "WebP": (12, 16),
    "AVIF": (10, 14),
    "HEIC": (9, 18),
    "GIF": (2, 2),
    "BMP": (2, 2),
    "PNG": (0, 0),
}
_DEEP_BYTES_PER_PIXEL = {"I;16": 6, "I;16B": 6, "I;16L": 6, "I;16N": 6, "I": 16, "F": 16}
_BYTES_PER_LINE = 24  # row pointers, and a decoder's buffers of one row
_BYTES_PER_EXIF_BYTE = 32
_BYTES_PER_READ = 96


def picture_bytes(size: Size) -> int:
    """Of an "RGB" image."""
    return 4 * math.prod(size) + 8 * size[1]


class Footprint:
    def __init__(self, kind: str, data: bytes, reserve: Reserve) -> None:
        self._kind, self._data, self._reserve = kind, data, reserve
        self._header_bytes = self._pixel_bytes = 0
        self._size: Size | None = None
        self.reserve_more(_DECODER_BYTES + len(data))  # a parser copies the file or its metadata
        if kind == "HEIC":
            self.reserve_more(heic.PROCESS_BYTES + len(data))
        if kind == "JPEG":  # its parser joins EXIF segments, and reads a tag from them
            self.reserve_more(max(data.count(b"Exif\0\0") - 1, 0) * _BYTES_PER_EXIF_BYTE << 16)
        if kind == "PNG":
            texts = (data.count(b"zTXt") + data.count(b"iTXt")) * PngImagePlugin.MAX_TEXT_CHUNK
            self.reserve_more(min(texts, PngImagePlugin.MAX_TEXT_MEMORY))

    def file(self) -> io.BytesIO:
        """Two parsers keep an object for each chunk that they read, however short it is."""
        if self._kind in ("JPEG", "PNG"):
            return _MeteredFile(self._data, self.reserve_more)
        return io.BytesIO(self._data)

    def reserve_more(self, amount: int) -> None:
        self._header_bytes += amount
        self._reserve(self._header_bytes + self._pixel_bytes, self._size)

    def reserve_exif(self, image: Image.Image) -> None:
        """One tag may fill it, and becomes an object for each of its values."""
        blocks = (image.info.get(key, b"") for key in ("exif", "Raw profile type exif"))
        self.reserve_more(_BYTES_PER_EXIF_BYTE * sum(map(len, blocks)))

    def reserve_pixels(
        self, image: Image.Image, shown: Size, *, is_moved: bool = False, copies: int = 1
    ) -> None:
        """Each of the steps frees the one before, so the largest counts."""
        pixels = image.width * image.height
        stored = 1 if image.mode in ("1", "L", "P") else 4
        steps = [
            pixels * (stored * copies + self._decoder_bytes_per_pixel(image)),
            pixels * (stored + _conversion_bytes_per_pixel(image)),
            pixels * 8 * is_moved,
            4 * (pixels + math.prod(shown)) * (math.prod(shown) != pixels),
        ]
        self._pixel_bytes = int(max(steps)) + _BYTES_PER_LINE * sum(image.size)
        self._size = shown
        self.reserve_more(0)

    def _decoder_bytes_per_pixel(self, image: Image.Image) -> float:
        if isinstance(image, JpegImageFile):
            return _coefficient_bytes_per_pixel(image, self._data)
        if isinstance(image, TiffImageFile):
            return _block_bytes(image) / (image.width * image.height)
        is_lossless = self._kind == "WebP" and b"VP8L" in self._data
        is_rich = is_lossless or image.mode == "RGBA" or image.info.get("bit_depth", 8) > 8
        return _DECODER_BYTES_PER_PIXEL[self._kind][is_rich]


def _coefficient_bytes_per_pixel(image: JpegImageFile, data: bytes) -> float:
    """A JPEG of several scans is held whole, at two bytes a sample, until the last is read."""
    samples = [across * down for _, across, down, _ in image.layer]
    return 2 * sum(samples) / max(samples) if has_several_scans(image, data) else 0


def _block_bytes(image: TiffImageFile) -> int:
    """libtiff decodes a strip or a tile at a time, which may be the whole picture."""
    tags = image.tag_v2
    height = tags[Tag.ImageLength]
    rows = tags.get(Tag.TileLength) or min(tags.get(Tag.RowsPerStrip, height), height)
    bits = max(tags.get(Tag.BitsPerSample, (1,))) * tags.get(Tag.SamplesPerPixel, 1)
    block_pixels = int(rows) * int(tags.get(Tag.TileWidth) or tags[Tag.ImageWidth])
    return block_pixels * int(bits) // 4  # twice, since a strip's own codec may buffer it


def _conversion_bytes_per_pixel(image: Image.Image) -> int:
    """What `to_srgb` takes."""
    deep = _DEEP_BYTES_PER_PIXEL.get(image.mode, 0)
    # A colour key becomes an alpha channel first, and one of 16 bits needs a second decoding.
    alpha = 6 * image.has_transparency_data + 8 * ("transparency" in image.info)
    return (
        deep + alpha + 4 * ("icc_profile" in image.info) + 4 * (image.mode not in ("RGB", "RGBA"))
    )


class _MeteredFile(io.BytesIO):
    def __init__(self, data: bytes, reserve_more: Callable[[int], None]) -> None:
        super().__init__(data)
        self._reads, self._reserve_more = 0, reserve_more

    def read(self, size: int | None = -1) -> bytes:
        self._reads += 1
        if self._reads >= 1 << 14 and self._reads.bit_count() == 1:  # for as many again
            self._reserve_more(self._reads * _BYTES_PER_READ)
        return super().read(size)
