"""A file that lacks only its end marker is whole. One that lacks any of its picture is not."""

import re

import pytest

from epd.errors import InvalidRequest
from epd_gateway.media.images import decode_image
from tests.gateway.media.pictures import SAMPLES, encode, noise, quadrants

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

JPEGS = {
    "baseline": {},
    "optimised": {"optimize": True},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_blocks": 2},
    "progressive with restarts": {"progressive": True, "restart_marker_rows": 1},
}


def decoded(data):
    return decode_image(data, 10**6)


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_without_its_end_marker_has_the_same_pixels(kind, mode):
    for image in (noise(), quadrants(), noise(1, 1), noise(333, 77, seed=1)):
        data = encode(image.convert(mode), "JPEG", quality=80, subsampling=2, **JPEGS[kind])
        assert decoded(data[:-2]) == decoded(data[:-1]) == decoded(data)


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_lacks_more_is_refused(kind):
    data = encode(noise(), "JPEG", quality=80, subsampling=2, **JPEGS[kind])
    markers = [marker.start() for marker in re.finditer(rb"\xff[^\0]", data[:-2])][2:]
    for end in {
        *markers,
        *(at + 2 for at in markers),
        *range(20, len(data) - 4, 37),
        len(data) - 4,
    }:
        with pytest.raises(InvalidRequest, match="truncated"):
            decoded(data[:end])


def test_a_jpeg_without_its_end_marker_keeps_its_metadata():
    for name in ("orientation-6-JPEG", "profile-JPEG"):
        data = SAMPLES[name]().data
        assert decoded(data[:-2]) == decoded(data)


@pytest.mark.parametrize(
    ("format", "options", "ending_bytes"),
    [
        ("PNG", {}, 12 + 4 + 4),  # the last chunk, and two checksums
        ("GIF", {}, 2),
        ("MPO", {"save_all": True, "append_images": [noise(seed=1)]}, 2),
    ],
)
def test_other_formats_do_without_their_endings(format, options, ending_bytes):
    data = encode(noise(), format, **options)
    for lost in range(1, ending_bytes + 1):
        assert decoded(data[:-lost]) == decoded(data)
