"""Turns decoded pixels of any depth, colour space and transparency into 8-bit sRGB."""

import functools
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageCms
from PIL.ExifTags import Base as Tag

_STRAIGHT_ALPHA_MODES = {"1": "LA", "L": "LA", "La": "LA", "LA": "LA"}
_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
# Printer profiles, the largest real ones, stay well below this. It bounds the cache's memory.
_MAX_PROFILE_BYTES = 8 * 2**20
# The many editions of the sRGB profile differ from one another by rounding.
_SRGB_TOLERANCE_LEVELS = 2


def to_srgb(image: Image.Image) -> Image.Image:
    """Returns an "RGB" image, flattened onto white. It is `image` itself if nothing changes."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = _as_mode(image, _STRAIGHT_ALPHA_MODES.get(image.mode, "RGBA"))
        alpha = image.getchannel("A")
        image = image.convert(image.mode.removesuffix("A"))
    if isinstance(profile, bytes) and len(profile) <= _MAX_PROFILE_BYTES:
        image = _apply_profile(image, profile)
    image = _as_mode(image, "RGB")
    if alpha is not None:
        image.paste("white", mask=ImageChops.invert(alpha))
    return image


def _as_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey to "L" or "LA". Pillow's own conversion would clip it at 255."""
    tiff_tags = getattr(image, "tag_v2", {})
    samples = np.asarray(image)  # [height, width]
    if image.mode.startswith("I;16"):
        bits = tiff_tags.get(Tag.BitsPerSample, (16,))[0]
        levels = (samples >> (bits - 8)).astype(np.uint8)
    elif image.mode == "I" and tiff_tags.get(Tag.SampleFormat, (1,))[0] == 1:
        levels = _fit_range(samples.view(np.uint32))  # Pillow reads unsigned samples as signed
    else:
        levels = _fit_range(samples)
    if tiff_tags.get(Tag.PhotometricInterpretation) == 0:  # white is zero
        levels = ~levels
    grey = Image.fromarray(levels)
    if (key := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(samples != key))
    return grey


def _fit_range(samples: NDArray[Any]) -> NDArray[np.uint8]:
    """Float and 32-bit files do not say what white is: 1 or 255 if that fits, else the maximum."""
    values = samples.astype(np.float32)
    finite = np.isfinite(values)
    black = float(values.min(where=finite, initial=0))
    white = float(values.max(where=finite, initial=0))
    if black == 0 and white <= 255:
        white = 1 if white <= 1 else 255
    scale = 255 / (white - black)
    with np.errstate(all="ignore"):
        values *= scale
        values += 0.5 - black * scale
    np.nan_to_num(values, copy=False)
    return np.clip(values, 0, 255, out=values).astype(np.uint8)


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    transform = _transform_to_srgb(profile)
    if transform is None:
        return image
    match transform.input_mode, image.mode:
        case "L", "L":
            ramp = transform.apply(Image.frombytes("L", (256, 1), bytes(range(256))))
            return image.point(list(ramp.getchannel("G").tobytes()))
        case ("RGB", "RGB" | "P" | "L") | ("CMYK", "CMYK"):
            return transform.apply(_as_mode(image, transform.input_mode))
        case _:  # the profile was left over from another colour space
            return image


@functools.lru_cache(maxsize=8)
def _transform_to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Returns None for a profile that is damaged, as viewers ignore those, or that is sRGB."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _PROFILE_MODES[source.profile.xcolor_space]
        # The optimiser's coarse table would distort dark greys, and grey has only 256 inputs.
        flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    return None if mode != "CMYK" and _changes_nothing(transform) else transform


def _changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """Recognises sRGB by its effect on a lattice of colours, since names prove nothing."""
    levels = np.arange(0, 256, 15, dtype=np.uint8)
    lattice = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(lattice).convert(transform.input_mode)
    difference = ImageChops.difference(transform.apply(probe), probe.convert("RGB"))
    return max(difference.tobytes()) <= _SRGB_TOLERANCE_LEVELS
