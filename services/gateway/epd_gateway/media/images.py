"""Decodes an image file into the picture that a viewer shows."""

import functools
import re
import struct
import warnings
from concurrent.futures import CancelledError
from dataclasses import dataclass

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

from epd.documents import tiff
from epd.documents.tiff import TiffPage
from epd.errors import InvalidRequest, RequestError
from epd.models.layout import Size
from epd_gateway.media import crops, geometry, jpeg, png
from epd_gateway.media.colour import to_srgb
from epd_gateway.media.footprint import Footprint, Reserve
from epd_gateway.media.formats import identify
from epd_gateway.media.heic import HeicImageFile
from epd_gateway.media.limits import check_pixels, too_many_pixels

# `Image.open` is not used: it would offer untrusted bytes to every parser that Pillow has.
_PARSERS: dict[str, type[ImageFile]] = {
    "JPEG": JpegImageFile,
    "PNG": PngImageFile,
    "WebP": WebPImageFile,
    "GIF": GifImageFile,
    "AVIF": AvifImageFile,
    "HEIC": HeicImageFile,
    "TIFF": TiffImageFile,
    "BMP": BmpImageFile,
}
IMAGE_FORMATS = _PARSERS.keys()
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
_SIDEWAYS = (5, 6, 7, 8)
_AVIF_EXIF_ITEM = re.compile(rb"(infe[\2\3].{7,9}?)Exif", re.DOTALL)


def decode_image(
    data: bytes, max_pixels: int, reserve: Reserve = lambda *_: None, page: TiffPage | None = None
) -> Image.Image:
    """Returns `page` or the first frame, upright, as 8-bit sRGB in mode "RGB" and without metadata.

    Blocks, and may run in several threads at once. Raises `InvalidRequest` for a file that is in
    another format, damaged, or larger than `max_pixels`.
    """
    kind = identify(data)
    if kind not in _PARSERS:
        raise InvalidRequest(f"The file is {kind}. Images must be one of {', '.join(_PARSERS)}.")
    _configure_pillow(max_pixels)
    try:
        if kind == "TIFF":
            image, view = _load(kind, data, max_pixels, reserve, page or _only_page(data, reserve))
        else:
            image, view = _load_despite_damage(kind, data, max_pixels, reserve)
        image = to_srgb(image)
    except (RequestError, MemoryError, CancelledError):
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels(max_pixels) from None
    except Exception:
        # Parsers raise nearly every type on bad input, and their messages can quote the file.
        raise InvalidRequest(
            f"The {kind} image cannot be decoded: it is truncated, damaged, "
            "or an unsupported variant of the format."
        ) from None
    image = image._new(image.im)  # the same pixels, without the decoder and its buffers
    image.info = {}
    if view.crop:
        image = image.crop(view.crop)
    if view.turn is not None:
        image = image.transpose(view.turn)
    if image.size == view.size:
        return image
    return image.resize(view.size, Image.Resampling.BICUBIC, reducing_gap=1.0)


@dataclass(frozen=True)
class _View:
    """What a viewer does to the decoded pixels, in this order."""

    crop: crops.Box | None
    turn: Image.Transpose | None
    size: Size


@functools.cache
def _configure_pillow(max_pixels: int) -> None:
    """Pillow has these two settings only for the whole process."""
    # Its own limit stays as a backstop, but must not object to a picture that ours allows.
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
    # A client's damaged metadata is no news for the operator.
    for category in (UserWarning, Image.DecompressionBombWarning):
        warnings.filterwarnings("ignore", category=category, module=r"PIL\.")


def _only_page(data: bytes, reserve: Reserve) -> TiffPage:
    page, *others = tiff.pages(data, lambda amount: reserve(amount + len(data), None))
    if others:
        raise InvalidRequest("The TIFF has several pages, and a frame must have one.")
    return page


def _load_despite_damage(
    kind: str, data: bytes, max_pixels: int, reserve: Reserve
) -> tuple[Image.Image, _View]:
    """A parser that gives up on damaged metadata is not shown it."""
    if kind == "AVIF":  # an item of an unknown type is skipped, and the rotation is stored apart
        reserve(2 * len(data), None)
        data = _AVIF_EXIF_ITEM.sub(rb"\1skip", data)
    else:
        try:
            return _load(kind, data, max_pixels, reserve)
        except (SyntaxError, ValueError, RuntimeError, IndexError, struct.error):
            if kind != "PNG":
                raise
        reserve(3 * len(data), None)
        data = png.without_metadata(data)
    return _load(kind, data, max_pixels, lambda amount, size: reserve(amount + len(data), size))


def _load(
    kind: str, data: bytes, max_pixels: int, reserve: Reserve, page: TiffPage | None = None
) -> tuple[Image.Image, _View]:
    footprint = Footprint(kind, data, reserve)
    image = _open(kind, data, max_pixels, footprint, page)
    footprint.reserve_exif(image)
    shape = geometry.pixel_shape(kind, image, data)
    if kind == "TIFF" and _orientation(image) in _SIDEWAYS:
        shape = 1 / shape
    crop = crops.of_avif(data, image.size) if kind == "AVIF" else None

    def view(orientation: int) -> _View:
        size = (crop[2] - crop[0], crop[3] - crop[1]) if crop else image.size
        width, height = geometry.shown_size(size, shape, max_pixels)
        orientation = 1 if kind in _TURNED_BY_DECODER else orientation
        size = (height, width) if orientation in _SIDEWAYS else (width, height)
        return _View(crop, _TURNS.get(orientation), size)

    # A PNG's EXIF may come after its pixels.
    orientation = 1 if kind == "PNG" else _orientation(image)
    footprint.reserve_pixels(image, view(orientation).size, is_moved=orientation != 1 or bool(crop))
    try:
        image.load()
    except OSError:
        if kind != "JPEG":
            raise
        image.close()
        image = _open(kind, data, max_pixels, footprint)
        footprint.reserve_more(3 * len(data))
        footprint.reserve_pixels(image, view(orientation).size, copies=3)
        image = jpeg.load_without_end_marker(data)
    if kind == "PNG":
        footprint.reserve_exif(image)
        orientation = _orientation(image)
        footprint.reserve_pixels(image, view(orientation).size, is_moved=orientation != 1)
        png.apply_colour_key(image, data)
    return image, view(orientation)


def _open(
    kind: str, data: bytes, max_pixels: int, footprint: Footprint, page: TiffPage | None = None
) -> ImageFile:
    """Reads the header, and checks it against the limits."""
    if kind == "GIF":  # its parser may fill a canvas while it reads the header
        width, height = struct.unpack_from("<HH", data, 6)
        check_pixels(width, height, max_pixels)
        footprint.reserve_more(width * height)
    footprint.reserve_more(page.tag_bytes if page else 0)
    image = _PARSERS[kind](footprint.file())
    if page and page.directory:
        image.info.clear()  # or the page would inherit the first one's colour profile
        image.seek(page.directory)
    check_pixels(image.width, image.height, max_pixels)
    if isinstance(image, TiffImageFile):  # a tile is decoded whole, even where the image is smaller
        tags = image.tag_v2
        check_pixels(int(tags.get(Tag.TileWidth, 0)), int(tags.get(Tag.TileLength, 0)), max_pixels)
    if isinstance(image, JpegImageFile):
        jpeg.check_scans(image, data)
    return image


def _orientation(image: Image.Image) -> int:
    # `ImageOps.exif_transpose` also rewrites the EXIF block, which fails if any tag is damaged.
    try:
        orientation = image.getexif().get(Tag.Orientation, 1)
        return int(orientation) if orientation in _TURNS else 1
    except Exception:
        return 1
