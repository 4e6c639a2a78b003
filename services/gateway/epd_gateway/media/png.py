"""The two cases in which Pillow reads a PNG differently from a viewer."""

import io
import zlib

from PIL import Image, ImageChops
from PIL.PngImagePlugin import PngImageFile

_SIGNATURE_BYTES = 8
_BIT_DEPTH_OFFSET = 24
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")


def without_metadata(data: bytes) -> bytes:
    """Keeps the pixels and intact EXIF. Pillow rejects a file for one bad or huge text chunk."""
    kept = bytearray(data[:_SIGNATURE_BYTES])
    start = _SIGNATURE_BYTES
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        chunk = data[start:end]  # length, type, content, checksum
        kind = chunk[4:8]
        if kind in _PIXEL_CHUNKS or (
            kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        ):
            kept += chunk
        if kind == b"IEND" or not kind.isalpha():
            break
        start = end
    return bytes(kept)


def apply_colour_key(image: Image.Image, data: bytes) -> None:
    """Corrects the transparent colour, which Pillow leaves at the file's own bit depth."""
    key = image.info.get("transparency")
    depth = data[_BIT_DEPTH_OFFSET]
    if key is None:
        return
    if image.mode == "L" and depth in (2, 4):
        image.info["transparency"] = key * 255 // (2**depth - 1)
    elif image.mode == "RGB" and depth == 16:
        # Pillow keeps each sample's high byte. Reading in the other byte order gives the low one.
        low = PngImageFile(io.BytesIO(data))
        low.tile = [tile._replace(args="RGB;16L") for tile in low.tile]
        image.info["transparency"] = tuple(sample >> 8 for sample in key)
        low.info["transparency"] = tuple(sample & 0xFF for sample in key)
        high_alpha, low_alpha = (half.convert("RGBA").getchannel("A") for half in (image, low))
        image.putalpha(ImageChops.lighter(high_alpha, low_alpha))
        del image.info["transparency"]
