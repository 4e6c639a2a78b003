"""Small ICC profiles whose effect can be worked out by hand."""

import itertools
import struct

from PIL import ImageCms

D50 = (0.9642, 1.0, 0.8249)
SRGB_PRIMARIES = ((0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141))
P3_PRIMARIES = ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))


def builtin_srgb():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def tabulated_srgb():
    """sRGB with its curve as a short table, as cameras and web sites embed it."""
    return _rgb(SRGB_PRIMARIES, _srgb_curve(26))


def display_p3():
    return _rgb(P3_PRIMARIES, _srgb_curve(1024))


def linear_rgb():
    """Level 128 is half the light, which is 188 in sRGB."""
    return _rgb(SRGB_PRIMARIES, _curve([]))


def linear_grey():
    return _profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": _curve([])})


def grey_inks():
    """A CMYK press whose coloured inks all print L* = 50, which is 119 in sRGB."""
    corners = itertools.product((0, 1), repeat=4)
    lightness = (0 if black else 128 if any(inks) else 255 for *inks, black in corners)
    table = b"".join(bytes([level, 128, 128]) for level in lightness)
    ramp = bytes(range(256))
    lut = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + _fixed(1, 0, 0, 0, 1, 0, 0, 0, 1)
    return _profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": lut + ramp * 4 + table + ramp * 3})


def _rgb(primaries, curve):
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[channel + b"XYZ"] = _xyz(primary)
        tags[channel + b"TRC"] = curve
    return _profile(b"mntr", b"RGB ", b"XYZ ", tags)


def _srgb_curve(points):
    levels = (index / (points - 1) for index in range(points))
    return _curve([v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4 for v in levels])


def _curve(values):
    samples = (round(value * 65535) for value in values)
    return struct.pack(f">4s4xI{len(values)}H", b"curv", len(values), *samples)


def _xyz(values):
    return b"XYZ \0\0\0\0" + _fixed(*values)


def _fixed(*values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def _profile(device, space, connection, tags):
    tags = {b"wtpt": _xyz(D50), **tags}
    start = 132 + 12 * len(tags)
    index = body = b""
    for name, content in tags.items():
        index += struct.pack(">4sII", name, start + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, device, space, connection, b"acsp"
    )
    return (header + _fixed(*D50)).ljust(128, b"\0") + struct.pack(">I", len(tags)) + index + body
