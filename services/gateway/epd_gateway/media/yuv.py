"""Turns a decoded frame into RGB, whichever colour matrix it is tagged with."""

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Interpolation
from PIL import Image

# Without these, the conversion to RGB rounds differently from one kind of CPU to the next.
_EXACT = (
    Interpolation.BILINEAR
    | Interpolation.FULL_CHR_H_INT
    | Interpolation.ACCURATE_RND
    | Interpolation.BITEXACT
)
# Matrices, by their numbers in ITU-T H.273.
_BT709, _UNSPECIFIED, _BT601, YCGCO, _BT2020 = 1, 2, 6, 8, 9
_KNOWN_TO_FFMPEG = (0, _BT709, _UNSPECIFIED, 4, 5, _BT601, 7, _BT2020)
_DERIVED_FROM_PRIMARIES = (12, 13)
_OF_PRIMARIES: dict[int, int] = {
    ColorPrimaries.BT470M: _BT601,
    ColorPrimaries.BT470BG: _BT601,
    ColorPrimaries.SMPTE170M: _BT601,
    ColorPrimaries.BT2020: _BT2020,
}
# BT.2020 with constant luminance, SMPTE 2085, ICtCp and IPT-C2.
_NEAR_BT2020 = (10, 11, 14, 15)


def to_rgb(frame: av.VideoFrame, size: tuple[int, int]) -> Image.Image:
    """A matrix that FFmpeg lacks is read as the nearest that it has, as players do."""
    if frame.colorspace == YCGCO and not frame.format.is_rgb:
        return _from_ycgco(frame, size)
    if frame.colorspace in _DERIVED_FROM_PRIMARIES:
        frame.colorspace = _OF_PRIMARIES.get(frame.color_primaries, _BT709)
    elif frame.colorspace not in _KNOWN_TO_FFMPEG:
        frame.colorspace = _BT2020 if frame.colorspace in _NEAR_BT2020 else _UNSPECIFIED
    rgb = frame.reformat(*size, "rgb24", interpolation=_EXACT, threads=1)
    return Image.fromarray(rgb.to_ndarray())


def _from_ycgco(frame: av.VideoFrame, size: tuple[int, int]) -> Image.Image:
    frame.colorspace = _UNSPECIFIED  # so that FFmpeg only resamples the planes
    planes = frame.reformat(*size, "yuv444p", interpolation=_EXACT, threads=1).to_ndarray()
    frame.colorspace = YCGCO
    luma, green, orange = planes.astype(np.int16)  # each [height, width]
    levels = np.arange(-256, 512)
    if frame.color_range != ColorRange.JPEG:
        levels = ((levels - 16) * 255 + 109) // 219
    table = levels.clip(0, 255).astype(np.uint8)
    sums = (luma - green + orange, luma + green - 128, luma - green - orange + 256)
    return Image.merge("RGB", [Image.fromarray(table[values + 256]) for values in sums])
