"""The shape in which a picture is shown."""

import contextlib
import math

from PIL import Image
from PIL.ExifTags import Base as Tag

from epd.models.layout import Size

MOST_STRETCH = 4.0
_LEAST_STRETCH = 1.02  # below it lie rounding, as in 299 by 300 dpi, and padding to whole blocks
# Pillow holds the GIL while it works out a filter's weights: 2 s for a strip of 8 million pixels.
_LONGEST_EDGE = 1 << 17
_LEAST_DPI = 10
_SCREEN_DPIS = {72, 96}


def pixel_shape(kind: str, image: Image.Image, data: bytes) -> float:
    """A stored pixel's width over its height, where the file's header says so credibly."""
    with contextlib.suppress(Exception):  # absent or damaged metadata raises nearly every type
        shapes = _declared_shapes(kind, image, data)
        if all(_is_credible(shape) and not _differ(shape, shapes[0]) for shape in shapes):
            return shapes[0]
    return 1.0


def shown_size(size: Size, shape: float, max_pixels: int) -> Size:
    """The sparser direction is enlarged, so that no detail is lost, unless that is too large."""
    across, down = (shape, 1.0) if shape > 1 else (1.0, 1 / shape)
    if size[0] * across * size[1] * down > max_pixels:
        across, down = 1 / down, 1 / across
    width, height = size[0] * across, size[1] * down
    shrink = math.ceil(max(width, height) / _LONGEST_EDGE)
    return max(round(width / shrink), 1), max(round(height / shrink), 1)


def within(size: tuple[float, float], max_pixels: int) -> Size:
    """Whole pixels, reduced in proportion if they are too many or a side is too long."""
    width, height = (max(round(side), 1) for side in size)
    scale = min(math.sqrt(max_pixels / (width * height)), _LONGEST_EDGE / max(width, height), 1)
    return max(int(width * scale), 1), max(int(height * scale), 1)


def fitted(shown: tuple[float, float], screen: Size) -> Size:
    """The size at which a frame of that shape fills as much of the screen as it can."""
    if not _differ(shown[0] / shown[1], screen[0] / screen[1]):
        return screen
    scale = min(screen[0] / shown[0], screen[1] / shown[1])
    return max(round(shown[0] * scale), 1), max(round(shown[1] * scale), 1)


def letterboxed(image: Image.Image, screen: Size) -> Image.Image:
    if image.size == screen:
        return image
    canvas = Image.new("RGB", screen)
    canvas.paste(image, ((screen[0] - image.width) // 2, (screen[1] - image.height) // 2))
    return canvas


def _declared_shapes(kind: str, image: Image.Image, data: bytes) -> list[float]:
    """A ratio without a unit in a JPEG or a PNG is left out: FFmpeg writes those upside down."""
    if kind == "GIF":
        return [(data[12] + 15) / 64] if data[12] else []
    if kind == "HEIC":
        width, height = image.info["pixel_aspect_ratio"]
        return [width / height]
    densities = []
    if kind in ("PNG", "BMP") or image.info.get("jfif_unit") in (1, 2):
        densities.append(image.info["dpi"])
    tags = image.getexif() if kind in ("JPEG", "TIFF") else Image.Exif()
    if Tag.XResolution in tags and Tag.YResolution in tags:
        across, down = float(tags[Tag.XResolution]), float(tags[Tag.YResolution])
        if kind == "TIFF" and tags.get(Tag.ResolutionUnit) == 1:
            return [down / across]
        densities.append((across, down))
    return [
        1.0 if _is_filler(density, image.size) else density[1] / density[0] for density in densities
    ]


def _is_filler(density: tuple[float, float], size: Size) -> bool:
    """What writers put there when they do not know: tiny numbers, defaults, the picture's size."""
    rounded = tuple(map(round, density))
    return min(rounded) < _LEAST_DPI or set(rounded) <= _SCREEN_DPIS or rounded == size


def _is_credible(shape: float) -> bool:
    return _differ(shape, 1.0) and 1 / MOST_STRETCH <= shape <= MOST_STRETCH


def _differ(one: float, other: float) -> bool:
    return abs(math.log(one / other)) >= math.log(_LEAST_STRETCH)
