"""The size limits, with one wording for every source and format."""

from epd.errors import InvalidRequest

FILE = "the media file"
"""What the gateway's budget calls a file's bytes in a refusal."""


def check_bytes(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InvalidRequest(
            f"The media file is larger than the limit of {max_bytes} bytes (--max-media-bytes)."
        )


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise too_many_pixels(max_pixels, f"The {width}x{height} image")


def too_many_pixels(max_pixels: int, subject: str = "The image") -> InvalidRequest:
    return InvalidRequest(
        f"{subject} is larger than the limit of {max_pixels} pixels (--max-image-pixels)."
    )


def check_frame(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise InvalidRequest(
            f"The video's {width}x{height} frames are larger than the limit of {max_pixels} pixels "
            "(--max-frame-pixels)."
        )
