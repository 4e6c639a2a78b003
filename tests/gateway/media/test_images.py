import hashlib
import io
import struct
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from epd.errors import InvalidRequest
from epd_gateway.media.images import decode_image
from epd_gateway.media.settings import MediaSettings
from tests.gateway.media import pictures
from tests.gateway.media.pictures import FORMATS, NOT_IMAGES, SAMPLES, encode, noise

MAX_PIXELS = MediaSettings().max_image_pixels

# pytest resets, for each test, the filter that the decoder installs once.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")


def assert_shows(image, sample):
    assert (image.mode, image.size, image.info) == ("RGB", sample.shown.size, {})
    error = np.abs(np.asarray(image, int) - np.asarray(sample.shown, int))
    assert error.max() <= sample.tolerance


@pytest.mark.parametrize("name", SAMPLES)
def test_gives_the_picture_that_a_viewer_shows(name):
    sample = SAMPLES[name]()
    image = decode_image(sample.data, MAX_PIXELS)
    assert_shows(image, sample)
    assert image.getexif().get(Tag.Orientation) not in range(2, 9), "it could be turned again"


@pytest.mark.parametrize("progressive", [False, True])
def test_a_plain_jpeg_has_exactly_pillows_pixels(progressive):
    data = encode(noise(), "JPEG", quality=75, subsampling=2, progressive=progressive)
    expected = Image.open(io.BytesIO(data)).convert("RGB")
    assert decode_image(data, MAX_PIXELS).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("name", "size", "digest"),
    [
        ("photo", (66, 50), "dc9fd3533180150b"),
        ("ten-bit", (66, 50), "1491d045f23f200e"),
        ("alpha", (66, 50), "a6f9072935d6cc8c"),
        ("grid", (100, 120), "ecd65154de266644"),
    ],
)
def test_a_lossy_heic_has_the_pixels_that_pillow_heif_gave(name, size, digest):
    """The files are gradients of our own, which pillow-heif 1.9.0 encoded and decoded."""
    image = decode_image((Path(__file__).parent / f"heic/{name}.heic").read_bytes(), MAX_PIXELS)
    assert (image.size, hashlib.sha256(image.tobytes()).hexdigest()[:16]) == (size, digest)


def test_a_heic_that_crashes_its_decoder_is_refused():
    data = SAMPLES["orientation-6-HEIF"]().data.replace(b"Exif", b"\xc5xif", 1)
    with pytest.raises(InvalidRequest, match="HEIC image cannot be decoded"):
        decode_image(data, MAX_PIXELS)


def test_threads_do_not_disturb_each_other():
    samples = [make() for name, make in SAMPLES.items() if name.startswith("profile")] * 8
    with ThreadPoolExecutor(8) as pool:
        images = pool.map(lambda sample: decode_image(sample.data, MAX_PIXELS), samples)
        for image, sample in zip(images, samples, strict=True):
            assert_shows(image, sample)


@pytest.mark.parametrize("what", NOT_IMAGES)
def test_any_other_file_is_refused_by_name(what):
    with pytest.raises(InvalidRequest, match=f"The file is .*{what}.*must be one of JPEG, PNG"):
        decode_image(NOT_IMAGES[what], MAX_PIXELS)


@pytest.mark.parametrize("format", FORMATS)
def test_half_a_file_is_refused(format):
    data = encode(noise(), format)
    with pytest.raises(InvalidRequest, match=f"(?i)The {format[:3]}.* image .* truncated"):
        decode_image(data[: len(data) // 2], MAX_PIXELS)


def test_a_50_megapixel_photo_works():
    data = encode(Image.new("L", (8192, 6144), 77), "JPEG")
    image = decode_image(data, MAX_PIXELS)
    assert (image.size, image.getpixel((8191, 6143))) == ((8192, 6144), (77, 77, 77))


def test_108_megapixels_work_although_pillow_would_object():
    data = encode(Image.new("1", (12000, 9000), 255), "TIFF")
    with warnings.catch_warnings(action="error"):
        image = decode_image(data, MAX_PIXELS)
    assert (image.size, image.getpixel((11999, 8999))) == ((12000, 9000), (255, 255, 255))


def test_the_pixel_limit_is_inclusive():
    data = encode(noise(64, 48))
    assert decode_image(data, 3072).size == (64, 48)
    with pytest.raises(InvalidRequest, match=r"64x48 .* 3071 pixels \(--max-image-pixels\)"):
        decode_image(data, 3071)


@pytest.mark.parametrize("side", [12000, 16383])
@pytest.mark.parametrize("format", FORMATS)
def test_huge_declared_dimensions_are_refused_before_any_pixel_exists(format, side, monkeypatch):
    data = pictures.declaring_size(format, side)
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("allocated"))
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("allocated"))
    with pytest.raises(InvalidRequest, match=rf"{MAX_PIXELS} pixels \(--max-image-pixels\)"):
        decode_image(data, MAX_PIXELS)


def test_a_gif_frame_larger_than_its_canvas_counts():
    frame = b",\0\0\0\0" + struct.pack("<HH", 64, 32)
    data = encode(pictures.quadrants(), "GIF").replace(frame, frame[:5] + b"\xff" * 4)
    with pytest.raises(InvalidRequest, match="--max-image-pixels"):
        decode_image(data, MAX_PIXELS)


def test_huge_tiles_in_a_small_tiff_count():
    data = pictures.declaring_tiles(16384)
    with pytest.raises(InvalidRequest, match=r"16384x16384 .*--max-image-pixels"):
        decode_image(data, MAX_PIXELS)


def test_a_jpeg_of_endless_scans_is_refused():
    data = encode(noise(8, 8), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(InvalidRequest, match="more than 500 scans"):
        decode_image(data[:-2] + last_scan * 500 + data[-2:], MAX_PIXELS)
