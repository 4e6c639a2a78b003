"""A picture has the shape that its file declares, unless that is a writer's slip."""

import struct

import av
import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

from epd.documents import tiff
from epd.errors import InvalidRequest
from epd_gateway.media.images import decode_image
from tests.gateway.media import boxes
from tests.gateway.media.pictures import COLOURS, encode, noise, png_chunk, quadrants

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

WITH_DENSITY = ("TIFF", "PNG", "JPEG", "BMP")


def decoded(data):
    return decode_image(data, 10**7)


def exif_of(**tags):
    exif = Image.Exif()
    exif.update({Tag[name]: value for name, value in tags.items()})
    return exif.tobytes()


def assert_quadrants(image, size):
    assert image.size == size
    centres = [(x * size[0] // 4, y * size[1] // 4) for y in (1, 3) for x in (1, 3)]
    assert np.allclose([image.getpixel(centre) for centre in centres], COLOURS, atol=2)


@pytest.mark.parametrize(("lines", "dpi"), [(1078, 98), (2156, 196)])
def test_a_fax_is_an_upright_page_on_which_a_square_is_square(lines, dpi):
    page = Image.new("1", (1728, lines), 1)
    page.paste(0, (204, dpi, 2 * 204, 2 * dpi))  # an inch from the corner, and an inch wide
    shown = decoded(encode(page, "TIFF", compression="group4", dpi=(204, dpi)))
    assert shown.size == (1728, 2244)
    assert shown.point(lambda level: level < 128).getbbox() == (204, 204, 408, 408)


@pytest.mark.parametrize("format", WITH_DENSITY)
@pytest.mark.parametrize(("dpi", "size"), [((200, 100), (64, 64)), ((200, 300), (96, 32))])
def test_the_sparser_direction_is_enlarged(format, dpi, size):
    assert_quadrants(decoded(encode(quadrants(), format, dpi=dpi)), size)


@pytest.mark.parametrize("format", ["TIFF", "PNG", "JPEG"])
def test_densities_are_those_of_the_stored_picture(format):
    stored = quadrants().transpose(Image.Transpose.ROTATE_90)
    data = encode(stored, format, dpi=(100, 200), exif=exif_of(Orientation=6))
    assert_quadrants(decoded(data), (64, 64))


def test_the_other_ways_to_declare_a_pixels_shape():
    gif = bytearray(encode(quadrants(), "GIF"))
    gif[12] = 2 * 64 - 15
    for data in (
        bytes(gif),
        encode(quadrants(), "JPEG", exif=exif_of(XResolution=150, YResolution=300)),
        encode(quadrants(), "TIFF", resolution_unit=1, x_resolution=1, y_resolution=2),
        encode(quadrants(), "TIFF", resolution_unit=3, x_resolution=40, y_resolution=80),
        encode(quadrants(), "HEIF", properties=[boxes.box(b"pasp", struct.pack(">2I", 2, 1))]),
    ):
        assert_quadrants(decoded(data), (128, 32))


@pytest.mark.parametrize("format", WITH_DENSITY)
@pytest.mark.parametrize(
    "dpi", [(300, 299), (72, 1), (1, 2), (300, 0), (300, 72), (96, 72), (64, 48)]
)
def test_a_density_that_no_device_has_changes_nothing(format, dpi):
    odd, plain = (decoded(encode(noise(), format, dpi=each)) for each in (dpi, (72, 72)))
    assert odd == plain


def test_a_jpeg_that_contradicts_itself_is_left_alone():
    data = encode(noise(), "JPEG", dpi=(200, 100), exif=exif_of(XResolution=300, YResolution=300))
    assert decoded(data).size == (64, 48)


@pytest.mark.parametrize(("codec", "pixels"), [("png", "rgb24"), ("mjpeg", "yuvj420p")])
def test_ffmpegs_stills_of_wide_pixels_are_not_made_narrower(codec, pixels):
    encoder = av.CodecContext.create(codec, "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.sample_aspect_ratio = 64, 48, pixels, 2
    data = bytes(encoder.encode(av.VideoFrame.from_image(noise()))[0])
    # By both standards, twice as many pixels across as down makes them narrow.
    assert png_chunk(b"pHYs", struct.pack(">2IB", 2, 1, 0)) in data or b"\0\0\2\0\1" in data[:20]
    assert decoded(data).size == (64, 48)


def test_a_picture_that_would_grow_past_the_limit_shrinks_instead():
    assert_quadrants(decode_image(encode(quadrants(), dpi=(200, 100)), 64 * 32), (32, 32))


@pytest.mark.parametrize("format", ["AVIF", "HEIF"])
def test_a_clean_aperture_is_cut_out_before_the_turn(format):
    properties = [boxes.clean_aperture((64, 48), 4, 8, 44, 40), boxes.box(b"irot", b"\1")]
    plain = encode(noise(), format)
    if format == "HEIF":
        data = encode(noise(), format, properties=properties)
    else:
        own = [
            boxes.box(n, boxes.content_of(plain, n)) for n in (b"ispe", b"pixi", b"av1C", b"colr")
        ]
        data = boxes.container(
            b"avif", [(b"av01", boxes.content_of(plain, b"mdat"), own + properties)]
        )
    assert decoded(data) == decoded(plain).crop((4, 8, 44, 40)).rotate(90, expand=True)


def tiff_of(*pages):
    """Each page is a picture and its tags."""
    for image, tags in pages[1:]:
        image.encoderinfo = {"tiffinfo": tags}
    later = [image for image, _ in pages[1:]]
    return encode(pages[0][0], "TIFF", tiffinfo=pages[0][1], save_all=True, append_images=later)


@pytest.mark.parametrize(
    "pages",
    [
        [((640, 480), {}), ((640, 480), {})],
        [((640, 480), {}), ((480, 640), {})],
        [((640, 480), {}), ((320, 240), {})],
        [((64, 48), {Tag.NewSubfileType: 2}), ((32, 24), {Tag.NewSubfileType: 2})],
        [((640, 480), {}), ((64, 48), {Tag.NewSubfileType: 1}), ((640, 480), {})],
    ],
    ids=["alike", "turned", "coarser", "marked as pages", "after a thumbnail"],
)
def test_a_tiff_has_each_of_its_pages_and_is_no_single_frame(pages):
    data = tiff_of(*((Image.new("1", size), tags) for size, tags in pages))
    sizes = [decode_image(data, 10**7, page=page).size for page in tiff.pages(data)]
    assert sizes == [pages[0][0], pages[-1][0]]
    with pytest.raises(InvalidRequest, match="several pages, and a frame must have one"):
        decoded(data)


def test_thumbnails_masks_and_levels_are_no_pages():
    page, reduced = (noise(640, 480), {}), {Tag.NewSubfileType: 1}
    for pages in (
        [page, (noise(320, 240), reduced), (noise(160, 120), reduced)],
        [page, (noise(100, 100), {Tag.SubfileType: 2})],
        [page, (noise(161, 120), {})],
        [page, (Image.new("1", (640, 480)), {Tag.NewSubfileType: 4})],
        [(noise(64, 48), reduced), page],
    ):
        assert decoded(tiff_of(*pages)).tobytes() == page[0].tobytes()
