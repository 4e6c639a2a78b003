"""Whatever is done to a file or a data URL, it is read or refused as a bad request.

FUZZ_EXAMPLES=2000 tries more than CI does.
"""

import base64
import contextlib
import functools
import os
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from epd.errors import InvalidRequest
from epd.models.layout import Preprocessing
from epd.models.registry import open_model
from epd_gateway.media import data_urls
from epd_gateway.media.loans import Loan, Shortfall
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.units import MediaFile, UnitCutter
from tests.gateway.media.pictures import FORMATS, SAMPLES, encode, noise
from tests.gateway.media.test_videos import FLAT, cropped_mp4, remuxed
from tests.support import families
from tests.support.clips import recording, video_file
from tests.support.requests import file_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

examples = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "30")))

HELD = [0.2, 0.2, 2, 0.2, 0.4]
CLIP = [Image.blend(flat, noise(seed=1), 0.2) for flat in FLAT[:5]]


def cropped(container):
    return remuxed(cropped_mp4(video_file(CLIP), (64, 48), 2, 2, 60, 40), container, list)


IMAGES = {
    **{
        f: functools.partial(encode, noise(32, 16), f, dpi=(200, 100))
        for f in FORMATS
        if f != "HEIF"
    },
    "progressive": lambda: encode(noise(32, 16), "JPEG", progressive=True, restart_marker_rows=1),
    "lossy WebP": lambda: encode(noise(32, 16), "WEBP", lossless=False),
    "fax": lambda: encode(noise().convert("1"), "TIFF", compression="group4", dpi=(204, 98)),
    "pyramid": lambda: encode(noise(16, 8), "TIFF", save_all=True, append_images=[noise(8, 4)]),
    **{
        name: lambda name=name: SAMPLES[name]().data
        for name in (
            *("orientation-6-JPEG", "orientation-5-HEIF", "alpha-AVIF"),
            *("transparent-colour-16-bit", "profile-PNG", "first-frame-GIF", "first-frame-PNG"),
        )
    },
}
VIDEOS = {
    **{
        f"{codec} in {container}": functools.partial(recording, CLIP, HELD, container, codec)
        for container, codec in [
            *((container, "libx264") for container in ("mp4", "matroska", "mpegts")),
            *(("mov", "libx265"), ("webm", "libvpx-vp9"), ("webm", "libsvtav1")),
            *(("avi", "mjpeg"), ("avi", "mpeg4")),
        ]
    },
    "cropped MP4": lambda: cropped("mp4"),
    "cropped Matroska": lambda: cropped("matroska"),
    "animated GIF": lambda: file_of(FLAT[0], "GIF", save_all=True, append_images=FLAT[1:3]),
}
EXTREMES = st.sampled_from(
    [b"\0", b"\xff", b"\0" * 4, b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0\0\0\1"]
)


@functools.cache
def intact(name):
    return (IMAGES | VIDEOS)[name]()


@st.composite
def damaged(draw, whole):
    data = bytearray(whole)
    # Headers are at a file's two ends.
    places = st.integers(0, len(data) - 1)
    places |= st.integers(0, 400) | st.integers(max(len(data) - 900, 0), len(data) - 1)
    for at, patch in draw(
        st.lists(st.tuples(places, EXTREMES | st.binary(max_size=2)), max_size=6)
    ):
        data[at : at + len(patch)] = patch
    return bytes(data[: draw(st.none() | places)])


@pytest.fixture(scope="module")
def cutter(tmp_path_factory):
    vision = open_model(str(families.smolvlm(tmp_path_factory.mktemp("smolvlm")))).vision
    return UnitCutter(vision, MediaSettings())


@pytest.mark.parametrize("name", IMAGES | VIDEOS)
@examples
@given(data=st.data())
def test_a_damaged_file_is_refused_or_always_cut_alike(cutter, name, data):
    content, kind = data.draw(damaged(intact(name))), "image" if name in IMAGES else "video"
    file = MediaFile(content, kind, Preprocessing(2048), "", b"", 2048)
    try:
        item, pixels = cutter._cut(b"", file, Loan(128 << 20))
    except (InvalidRequest, Shortfall):
        assert content != intact(name)
    else:
        assert pixels and item == cutter._cut(b"", file, Loan(256 << 20))[0]


PARTS = [
    "QUJD",
    "Q",
    "-_",
    "+/",
    "=",
    "%",
    "%3D",
    "%4",
    "%2C",
    ",",
    "\r\n",
    " ",
    "é",
    "\ud800",
    '"',
]


def plainly_decoded(payload):
    """The whole payload at once, by the standard library."""
    digits = b"".join(unquote_to_bytes(payload.encode(errors="replace")).split()).rstrip(b"=")
    with contextlib.suppress(ValueError):
        if b"=" not in digits:
            return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    return None


@settings(max_examples=10 * examples.max_examples)
@given(parts=st.lists(st.sampled_from(PARTS), max_size=12), piece_chars=st.integers(3, 9))
def test_a_data_url_is_the_same_wherever_its_pieces_end(parts, piece_chars):
    payload = "".join(parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data_urls, "PIECE_CHARS", piece_chars)
        escaped = data_urls.decode_data_url(f"data:,{payload}", 100)
        try:
            decoded = data_urls.decode_data_url(f"data:;base64,{payload}", 100)
        except InvalidRequest:
            decoded = None
    assert escaped == unquote_to_bytes(payload.encode(errors="replace"))
    assert decoded == plainly_decoded(payload)


@settings(max_examples=10 * examples.max_examples)
@given(
    st.lists(st.sampled_from([*PARTS, "video/jpeg", ";base64,", ";", "/9j/"]) | st.text(max_size=3))
)
def test_any_data_url_is_read_within_its_charge_or_refused(parts):
    url = "data:" + "".join(parts)
    with contextlib.suppress(InvalidRequest):
        content = data_urls.decode_video_url(url, 50, 3)
        assert data_urls.size_of(content) <= min(data_urls.most_bytes(url), 50)
