"""Image files as people send them, each with the picture that a viewer shows for it.

`SAMPLES` maps a name to a function that makes a `Sample`. `NOT_IMAGES` maps the words that a
refusal must hold to a file. `DATA_URL_SPELLINGS` maps a name to a way to write bytes as a URL.
"""

import base64
import io
import struct
import zlib
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from tests.gateway.media import boxes, profiles

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP")
COLOURS = ((200, 30, 40), (20, 180, 60), (30, 50, 210), (240, 220, 10))
WHITE = (255, 255, 255)

_FAITHFUL_OPTIONS = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "MPO": {"quality": 100, "subsampling": 0},
    "WEBP": {"lossless": True},
    "AVIF": {"quality": 100, "subsampling": "4:4:4", "speed": 10},
}
_TOLERANCES = {"JPEG": 2, "MPO": 2, "AVIF": 2}


class Sample(NamedTuple):
    data: bytes
    shown: Image.Image
    tolerance: int = 0  # in 8-bit levels; at 0, `encode(shown)` must get the very same answer


def quadrants(values=COLOURS, mode="RGB"):
    """A 64x32 picture that every turn and flip changes."""
    image = Image.new(mode, (64, 32))
    for index, value in enumerate(values):
        image.paste(Image.new(mode, (32, 16), value), (index % 2 * 32, index // 2 * 16))
    return image


def greys(*levels):
    return quadrants([(level,) * 3 for level in levels])


def noise(width=64, height=48, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def encode(image, format="PNG", **options):
    if format == "HEIF":
        return _heic(image, **options)
    file = io.BytesIO()
    image.save(file, format, **_FAITHFUL_OPTIONS.get(format, {}) | options)
    return file.getvalue()


def _heic(image, save_all=False, append_images=(), dpi=None, exif=b"", **options):
    tags = Image.Exif()
    tags.load(exif)
    return boxes.heic([image, *append_images], exif, tags.get(Tag.Orientation), **options)


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def half_jpeg():
    data = encode(noise(), "JPEG")
    return data[: len(data) // 2]


def png_chunk(kind, content):
    checksum = zlib.crc32(kind + content)
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def raw_png(width, height, depth, colour_type, rows, extra=b""):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = png_chunk(b"IHDR", header) + extra + png_chunk(b"IDAT", pixels)
    return b"\x89PNG\r\n\x1a\n" + chunks + png_chunk(b"IEND", b"")


def declaring_size(format, side):
    """A file of a few hundred bytes whose header claims `side` x `side` pixels."""
    data = bytearray(encode(quadrants(), format, **({"disposal": 2} if format == "GIF" else {})))
    match format:
        case "PNG":
            return raw_png(side, side, 8, 2, [])
        case "JPEG":
            struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
        case "WEBP":
            struct.pack_into("<I", data, 21, (side - 1) << 14 | (side - 1))
        case "GIF":
            struct.pack_into("<HH", data, 6, side, side)
        case "AVIF" | "HEIF":
            data = bytearray(encode(noise(64, 64), format))
            struct.pack_into(">II", data, data.index(b"ispe") + 8, side, side)
        case "TIFF":
            for tag, value in ((Tag.ImageWidth, 64), (Tag.ImageLength, 32)):
                data = data.replace(_tiff_entry(tag, value), _tiff_entry(tag, side))
        case "BMP":
            struct.pack_into("<ii", data, 18, side, side)
    return bytes(data)


def declaring_tiles(side):
    """A small TIFF whose header claims tiles of `side` x `side` pixels."""
    data = encode(quadrants(), "TIFF", tiffinfo={65000: 1, 65001: 1})
    for placeholder, tag in ((65000, Tag.TileWidth), (65001, Tag.TileLength)):
        data = data.replace(_tiff_entry(placeholder, 1, field_type=3), _tiff_entry(tag, side))
    return data


def _tiff_entry(tag, value, field_type=4):
    return struct.pack("<HHII", tag, field_type, 1, value)


def _sample(stored, shown, format="PNG", tolerance=0, **options):
    tolerance += _TOLERANCES.get(format, 0)
    return Sample(encode(stored, format, **options), shown, tolerance)


def _exif(orientation):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    return exif.tobytes()


def _oriented(format, orientation):
    upright = np.asarray(quadrants())
    sideways = upright.swapaxes(0, 1)
    stored = {
        1: upright,
        2: upright[:, ::-1],
        3: upright[::-1, ::-1],
        4: upright[::-1],
        5: sideways,
        6: sideways[::-1],
        7: sideways[::-1, ::-1],
        8: sideways[:, ::-1],
    }[orientation]
    return _sample(Image.fromarray(stored), quadrants(), format, exif=_exif(orientation))


def _damaged_exif(format, damage):
    exif = Image.Exif()
    exif[Tag.Make] = "a camera maker"
    intact = exif.tobytes()[6:]
    sample = _sample(quadrants(), quadrants(), format, exif=exif.tobytes(), dpi=(72, 72))
    assert intact in sample.data
    damaged = intact[:damage].ljust(len(intact), b"\xff")
    return sample._replace(data=sample.data.replace(intact, damaged))


def _orientation_beside_a_damaged_tag():
    resolution_as_text = struct.pack("<HHI4s", Tag.XResolution, 2, 4, b"abc\0")
    entries = _tiff_entry(Tag.Orientation, 3, field_type=3) + resolution_as_text
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    return _sample(quadrants(COLOURS[::-1]), quadrants(), "JPEG", exif=exif)


def _png_with(chunk):
    data = _oriented("PNG", 6).data
    return Sample(data[:33] + chunk + data[33:], quadrants())


def _alpha(format):
    stored = quadrants(
        [(9, 9, 9, 0), (0, 100, 200, 255), (0, 100, 200, 51), (0, 0, 0, 128)], "RGBA"
    )
    shown = quadrants([WHITE, (0, 100, 200), (204, 224, 244), (127, 127, 127)])
    return _sample(stored, shown, format)


def _premultiplied_tiff():
    stored = quadrants([(0, 0, 0, 0), (0, 100, 200, 255), (0, 20, 40, 51), (0, 0, 0, 128)], "RGBA")
    straight, premultiplied = (_tiff_entry(Tag.ExtraSamples, v, field_type=3) for v in (2, 1))
    data = encode(stored, "TIFF").replace(straight, premultiplied)
    return Sample(data, _alpha("TIFF").shown)


def _paletted(format, shown, **options):
    stored = quadrants(range(4), "P")
    stored.putpalette([level for colour in COLOURS for level in colour])
    return _sample(stored, quadrants(shown), format, **options)


def _keyed_rgb_16():
    # The second colour differs from the transparent one only in a low byte.
    colours = [(0x1234, 0x5678, 0x9ABC), (0x1234, 0x5678, 0x9ABD), (0, 0, 0), (0x8080,) * 3]
    samples = np.array(colours, ">u2").reshape(2, 2, 3).repeat(16, axis=0).repeat(32, axis=1)
    key = png_chunk(b"tRNS", struct.pack(">3H", *colours[0]))
    data = raw_png(64, 32, 16, 2, [row.tobytes() for row in samples], key)
    return Sample(data, quadrants([WHITE, (0x12, 0x56, 0x9A), (0, 0, 0), (128,) * 3]))


def _keyed_grey_2():
    rows = [b"\x00" * 8 + b"\x55" * 8] * 16 + [b"\xaa" * 8 + b"\xff" * 8] * 16
    return Sample(raw_png(64, 32, 2, 0, rows, png_chunk(b"tRNS", b"\0\1")), greys(0, 255, 170, 255))


def _grey(mode, values, levels, format="PNG", **options):
    if mode.startswith("I;16"):
        samples = np.asarray(quadrants(values, "I")).astype(">u2" if mode == "I;16B" else "<u2")
        return _sample(Image.fromarray(samples), greys(*levels), format, **options)
    return _sample(quadrants(values, mode), greys(*levels), format, **options)


def _white_is_zero_16():
    data = _grey("I;16", _DEEP, _LEVELS, "TIFF").data
    black, white = (_tiff_entry(Tag.PhotometricInterpretation, v, field_type=3) for v in (1, 0))
    return Sample(data.replace(black, white), greys(*(255 - level for level in _LEVELS)))


def _cmyk(format, shown=(WHITE, (0, 255, 255), (255, 0, 0), (0, 0, 0)), **options):
    inks = [(0, 0, 0, 0), (255, 0, 0, 0), (0, 255, 255, 0), (0, 0, 0, 255)]
    return _sample(quadrants(inks, "CMYK"), quadrants(shown), format, **options)


def _linear_rgb(format):
    stored = quadrants([(128, 255, 128), (128, 128, 128), (255, 128, 128), WHITE])
    shown = quadrants([(188, 255, 188), (188, 188, 188), (255, 188, 188), WHITE])
    return _sample(stored, shown, format, tolerance=1, icc_profile=profiles.linear_rgb())


def _display_p3():
    stored = quadrants([(200, 100, 50), (100, 150, 200), (128, 128, 128), WHITE])
    shown = quadrants([(215, 93, 31), (83, 152, 205), (128, 128, 128), WHITE])
    return _sample(stored, shown, tolerance=1, icc_profile=profiles.display_p3())


def _profile_and_alpha():
    stored = quadrants([(128, 128, 128, 255), (0, 0, 0, 128), (0, 0, 0, 0), (0, 0, 0, 255)], "RGBA")
    return _sample(stored, greys(188, 127, 255, 0), tolerance=1, icc_profile=profiles.linear_rgb())


def _unchanged_by(profile):
    return _sample(noise(), noise(), icc_profile=profile)


def _first_of_two_frames(format):
    later = [quadrants(COLOURS[::-1])]
    return _sample(quadrants(), quadrants(), format, save_all=True, append_images=later)


def _plain(format):
    return _sample(quadrants(), quadrants(), format)


def _sized(width, height):
    return _sample(noise(width, height), noise(width, height))


_LEVELS = (0, 64, 128, 255)
_DEEP = tuple(level * 257 for level in _LEVELS)
_EXIF_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF")

SAMPLES = {
    **{f"plain-{format}": partial(_plain, format) for format in FORMATS},
    **{
        f"first-frame-{format}": partial(_first_of_two_frames, format)
        for format in ("GIF", "PNG", "WEBP", "AVIF", "HEIF", "MPO")
    },
    **{
        f"orientation-{orientation}-{format}": partial(_oriented, format, orientation)
        for format in (*_EXIF_FORMATS, "TIFF")
        for orientation in range(1, 9)
    },
    **{
        f"exif-damaged-from-byte-{damage}-{format}": partial(_damaged_exif, format, damage)
        for format in _EXIF_FORMATS
        for damage in (0, 4, 10)
    },
    "orientation-beside-a-damaged-tag": _orientation_beside_a_damaged_tag,
    "orientation-out-of-range": lambda: _sample(quadrants(), quadrants(), exif=_exif(9)),
    "text-with-a-wrong-checksum": lambda: _png_with(png_chunk(b"tEXt", b"a\0b")[:-4] + bytes(4)),
    "text-of-2-megabytes": lambda: _png_with(
        png_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21)))
    ),
    **{f"alpha-{f}": partial(_alpha, f) for f in ("PNG", "WEBP", "AVIF", "HEIF", "TIFF")},
    "alpha-premultiplied": _premultiplied_tiff,
    "alpha-grey": partial(_grey, "LA", [(9, 0), (9, 255), (0, 51), (0, 128)], (255, 9, 204, 127)),
    "alpha-in-palette": partial(
        _paletted, "PNG", [WHITE, (208, 240, 216), *COLOURS[2:]], transparency=b"\x00\x33"
    ),
    **{
        f"transparent-index-{f}": partial(_paletted, f, [WHITE, *COLOURS[1:]], transparency=0)
        for f in ("GIF", "PNG")
    },
    "transparent-colour": lambda: _sample(
        quadrants(), quadrants([WHITE, *COLOURS[1:]]), transparency=COLOURS[0]
    ),
    "transparent-colour-16-bit": _keyed_rgb_16,
    "transparent-grey": partial(_grey, "L", _LEVELS, (0, 255, 128, 255), transparency=64),
    "transparent-grey-2-bit": _keyed_grey_2,
    "transparent-grey-16-bit": partial(
        _grey, "I;16", (0, 0x4040, 0x4041, 0x8080), (0, 255, 64, 128), transparency=0x4040
    ),
    **{f"grey-{f}": partial(_grey, "L", _LEVELS, _LEVELS, f) for f in FORMATS},
    **{
        f"1-bit-{f}": partial(_grey, "1", (0, 255, 255, 0), (0, 255, 255, 0), f)
        for f in ("PNG", "TIFF", "BMP")
    },
    **{f"16-bit-{f}": partial(_grey, "I;16", _DEEP, _LEVELS, f) for f in ("PNG", "TIFF", "HEIF")},
    "16-bit-big-endian": partial(_grey, "I;16B", (0, 0x4001, 0x8002, 0xFF03), _LEVELS, "TIFF"),
    "16-bit-white-is-zero": _white_is_zero_16,
    "32-bit": partial(_grey, "I", [level * 10**6 for level in _LEVELS], _LEVELS, "TIFF"),
    "float-to-1": partial(_grey, "F", (0, 0.2, 0.4, 0.8), (0, 51, 102, 204), "TIFF"),
    "float-to-255": partial(_grey, "F", (0, 51, 102, 204), (0, 51, 102, 204), "TIFF"),
    "float-signed": partial(_grey, "F", (-400, 0, 600, np.nan), (0, 102, 255, 0), "TIFF"),
    **{f"cmyk-{f}": partial(_cmyk, f) for f in ("JPEG", "TIFF")},
    "lab": lambda: _sample(greys(*_LEVELS).convert("LAB"), greys(*_LEVELS), "TIFF", tolerance=2),
    **{f"profile-{f}": partial(_linear_rgb, f) for f in (*_EXIF_FORMATS, "TIFF")},
    "profile-display-p3": _display_p3,
    "profile-and-alpha": _profile_and_alpha,
    "profile-grey": lambda: _grey(
        "L", (0, 2, 128, 255), (0, 22, 188, 255), icc_profile=profiles.linear_grey()
    ),
    "profile-cmyk": lambda: _cmyk(
        "JPEG", [WHITE, (119,) * 3, (119,) * 3, (0, 0, 0)], icc_profile=profiles.grey_inks()
    ),
    "profile-srgb": lambda: _unchanged_by(profiles.builtin_srgb()),
    "profile-srgb-tabulated": lambda: _unchanged_by(profiles.tabulated_srgb()),
    "profile-truncated": lambda: _unchanged_by(profiles.linear_rgb()[:150]),
    "profile-of-garbage": lambda: _unchanged_by(b"not a profile"),
    "profile-of-another-space": lambda: _unchanged_by(profiles.grey_inks()),
    **{f"size-{w}x{h}": partial(_sized, w, h) for w, h in ((1, 1), (1, 5000), (5000, 1))},
}

NOT_IMAGES = {
    "empty": b"",
    "PDF": b"%PDF-1.7\n1 0 obj\n",
    "SVG": b'\xef\xbb\xbf<?xml version="1.0"?>\n<!-- logo -->\n<svg width="9"></svg>',
    "HTML": b"\n<!DOCTYPE html><html><body><svg ></svg>Not found</body></html>",
    "XML": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "JSON": b'{"error": "expired"}',
    "MP4": b"\0\0\0\x18ftypisom\0\0\2\0isommp41\0\0\0\x08free",
    "WebM": b"\x1a\x45\xdf\xa3\x9f\x42\x86\x81",
    "PostScript": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n",
    "Netpbm": b"P6 1 1 255 abc",
    "JPEG XL": b"\xff\x0a\xfa\x1f",
    "encoded twice": base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"),
    "plain text": b"BMW owners' club, members only",
    "unknown format": bytes(range(64)),
}

DATA_URL_SPELLINGS = {
    "standard": data_url,
    "line-feeds": lambda data: "data:image/png;base64," + base64.encodebytes(data).decode(),
    "carriage-returns": lambda data: (
        "data:image/png;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n")
    ),
    "no-padding": lambda data: data_url(data).rstrip("="),
    "extra-padding": lambda data: data_url(data) + "==",
    "url-safe": lambda data: "data:image/png;base64," + base64.urlsafe_b64encode(data).decode(),
    "escaped-base64": lambda data: "data:image/png;base64," + quote(base64.b64encode(data), ""),
    "escaped-bytes": lambda data: "data:image/png," + quote(data),
    "parameters": lambda data: data_url(data, 'image/png;charset=utf-8;name="a,b.png"'),
    "parameter-last": lambda data: data_url(data).replace(";base64,", ";base64;charset=utf-8,"),
    "wrong-type": lambda data: data_url(data, "application/pdf"),
    "no-type": lambda data: data_url(data, ""),
    "capitals-and-spaces": lambda data: f" DATA:IMAGE/PNG; BASE64, {data_url(data).split(',')[1]} ",
}
