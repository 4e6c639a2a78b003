"""Decodes an image file into the picture that a viewer shows."""

import functools
import io
import struct
import warnings

from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile
from pillow_heif.as_plugin import HeifImageFile

from epd.errors import InvalidRequest
from epd_gateway.media import png
from epd_gateway.media.colour import to_srgb
from epd_gateway.media.formats import identify
from epd_gateway.media.limits import check_pixels, too_many_pixels

# `Image.open` is not used: it would offer untrusted bytes to every parser that Pillow has.
_PARSERS: dict[str, type[ImageFile]] = {
    "JPEG": JpegImageFile,
    "PNG": PngImageFile,
    "WebP": WebPImageFile,
    "GIF": GifImageFile,
    "AVIF": AvifImageFile,
    "HEIC": HeifImageFile,
    "TIFF": TiffImageFile,
    "BMP": BmpImageFile,
}
_TURNED_BY_DECODER = ("HEIC", "TIFF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Encoders write about ten. Each costs a few bytes in the file and a pass over the whole picture.
_MAX_JPEG_SCANS = 500


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    """Returns the first frame, upright, as 8-bit sRGB in mode "RGB" and without metadata.

    Blocks, and may run in several threads at once. Raises `InvalidRequest` for a file that is in
    another format, damaged, or larger than `max_pixels`.
    """
    kind = identify(data)
    if kind not in _PARSERS:
        raise InvalidRequest(f"The file is {kind}. Images must be one of {', '.join(_PARSERS)}.")
    _configure_pillow(max_pixels)
    try:
        image = _load_despite_metadata(kind, data, max_pixels)
        turn = None if kind in _TURNED_BY_DECODER else _turn_to_upright(image)
        image = to_srgb(image)
    except (InvalidRequest, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels(max_pixels) from None
    except Exception:
        # Parsers raise nearly every type on bad input, and their messages can quote the file.
        raise InvalidRequest(
            f"The {kind} image cannot be decoded: it is truncated, damaged, "
            "or an unsupported variant of the format."
        ) from None
    image.info = {}
    return image if turn is None else image.transpose(turn)


@functools.cache
def _configure_pillow(max_pixels: int) -> None:
    """Pillow has these two settings only for the whole process."""
    # Its own limit stays as a backstop, but must not object to a picture that ours allows.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
    # A client's damaged metadata is no news for the operator.
    for category in (UserWarning, Image.DecompressionBombWarning):
        warnings.filterwarnings("ignore", category=category, module=r"PIL\.")


def _load_despite_metadata(kind: str, data: bytes, max_pixels: int) -> Image.Image:
    """Two parsers give up on damaged metadata, so they get a second try without it."""
    try:
        return _load(kind, data, max_pixels)
    except (SyntaxError, ValueError, RuntimeError, IndexError, struct.error):
        if kind == "PNG":
            return _load(kind, png.without_metadata(data), max_pixels)
        if kind == "AVIF":
            # An item of an unknown type is skipped. The rotation is stored apart from EXIF.
            return _load(kind, data.replace(b"Exif", b"skip", 1), max_pixels)
        raise


def _load(kind: str, data: bytes, max_pixels: int) -> Image.Image:
    if kind == "GIF":  # its parser may fill a canvas while it reads the header
        width, height = struct.unpack_from("<HH", data, 6)
        check_pixels(width, height, max_pixels)
    image = _PARSERS[kind](io.BytesIO(data))
    check_pixels(image.width, image.height, max_pixels)
    if isinstance(image, TiffImageFile):  # a tile is decoded whole, even where the image is smaller
        tags = image.tag_v2
        check_pixels(int(tags.get(Tag.TileWidth, 0)), int(tags.get(Tag.TileLength, 0)), max_pixels)
    if image.info.get("progressive") and data.count(b"\xff\xda") > _MAX_JPEG_SCANS:
        raise InvalidRequest(f"The progressive JPEG has more than {_MAX_JPEG_SCANS} scans.")
    image.load()
    if kind == "PNG":
        png.apply_colour_key(image, data)
    return image


def _turn_to_upright(image: Image.Image) -> Image.Transpose | None:
    # `ImageOps.exif_transpose` also rewrites the EXIF block, which fails if any tag is damaged.
    try:
        return _TURNS.get(image.getexif().get(Tag.Orientation, 1))
    except Exception:
        return None
