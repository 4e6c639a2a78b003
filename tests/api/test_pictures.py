"""Pictures as people send them, through the whole stack."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from epd_gateway.media.images import decode_image
from tests.api.gateways import second_gateway
from tests.api.test_costs import Metered
from tests.gateway.media import pictures
from tests.gateway.media.pictures import DATA_URL_SPELLINGS, NOT_IMAGES, SAMPLES, encode, noise
from tests.gateway.media.server import FileServer
from tests.support.requests import chat, image_part

PARAM = "messages[0].content[0].image_url"


def about(image, **options):
    return chat(image_part(image, "low"), "What?", max_tokens=2, **options)


@pytest.fixture(scope="module")
def server():
    with FileServer() as server:
        yield server


@pytest.mark.parametrize(
    "name",
    [
        *(f"orientation-{orientation}-PNG" for orientation in range(1, 9)),
        *("orientation-6-JPEG", "exif-damaged-from-byte-4-JPEG", "exif-damaged-from-byte-10-PNG"),
        *("alpha-PNG", "alpha-WEBP", "alpha-grey", "alpha-in-palette", "transparent-index-GIF"),
        *("grey-PNG", "cmyk-JPEG", "1-bit-TIFF", "16-bit-PNG", "profile-PNG", "profile-cmyk"),
        *(f"plain-{format}" for format in pictures.FORMATS),
        *("first-frame-GIF", "size-1x1", "size-1x5000", "size-5000x1"),
    ],
)
def test_the_model_sees_what_a_viewer_shows(api, name):
    sample = SAMPLES[name]()
    # A lossy file's pixels are the decoder's, which its own tests hold close to `shown`.
    shown = decode_image(sample.data, 10**6) if sample.tolerance else sample.shown
    assert api.ask(about(sample.data)).bits == api.ask(about(shown)).bits


def test_a_turned_picture_gets_another_answer(api):
    upright = pictures.quadrants()
    assert api.ask(about(upright)).bits != api.ask(about(upright.rotate(180))).bits


def test_a_fax_and_a_jpeg_without_its_end_are_the_pictures_that_they_show(api):
    fax = encode(Image.new("1", (1728, 1078), 1), "TIFF", compression="group4", dpi=(204, 98))
    page = Image.new("L", (1728, 2244), 255)
    assert api.ask(chat(fax, "?", max_tokens=2)).bits == api.ask(chat(page, "?", max_tokens=2)).bits
    photo = encode(noise(seed=4), "JPEG", progressive=True)
    assert api.ask(about(photo[:-2])).bits == api.ask(about(photo)).bits


def test_a_burst_of_large_pictures_takes_no_more_than_it_is_charged(api, tmp_path):
    files = [encode(Image.new("L", (5000, 4000), level), "PNG") for level in range(5)]
    files += [encode(Image.new("L", (1, 3_000_000), 9)), encode(Image.new("1", (9000, 9000)))]
    gateway = Metered(api, tmp_path / "peak")
    with gateway.measuring() as cost, ThreadPoolExecutor(len(files)) as threads:
        *served, refused = threads.map(gateway.post, map(about, files))
    gateway.service.kill()
    assert cost.charged < 210 << 20
    assert refused.status_code == 413 and "--request-memory-bytes" in refused.text
    assert [response.status_code for response in served] == [200] * 6


def test_fifty_megapixels_work(api):
    huge = encode(Image.new("L", (8192, 6144), 77), "JPEG")
    assert api.ask(about(huge)).bits == api.ask(about(Image.new("L", (8, 6), 77))).bits


@pytest.mark.parametrize("what", ["PDF", "SVG", "HTML"])
def test_another_kind_of_file_is_refused_by_name(api, what):
    error = api.refusal(about(NOT_IMAGES[what]))
    assert what in error["message"] and error["param"] == PARAM


def test_half_a_jpeg_harms_no_other_request(api):
    with ThreadPoolExecutor(2) as threads:
        responses = threads.map(api.post, [about(pictures.half_jpeg()), about(noise(seed=1))])
    assert [response.status_code for response in responses] == [400, 200]


def test_every_spelling_of_a_data_url_is_one_picture(api):
    data = encode(noise(seed=2))
    replies = [api.ask(about(spell(data))) for spell in DATA_URL_SPELLINGS.values()]
    assert all(reply.bits == replies[0].bits for reply in replies)
    assert sum(reply.encoded for reply in replies) == 1


def test_urls_redirects_and_allowed_files_give_the_same_picture(api, server, media_folder):
    data = encode(noise(seed=3))
    (file := media_folder / "a picture.png").write_bytes(data)
    direct = server.add("/cat.png", data)
    for url in (direct, server.add_redirect("/moved", direct), file.as_uri()):
        assert api.ask(about(url)).bits == api.ask(about(data)).bits


def test_a_url_that_gives_no_picture_is_refused(api, server):
    loop = api.refusal(about(server.add_redirect("/loop", "/loop")))
    assert "redirect" in loop["message"] and loop["param"] == PARAM
    assert "404" in api.refusal(about(server.url("/missing")))["message"]


def test_a_host_that_never_answers_is_given_up_on(api, server):
    impatient = second_gateway(api, media_fetch_timeout_s=0.2)
    error = impatient.refusal(about(server.add_silence("/silent")))
    assert "--media-fetch-timeout-s" in error["message"]


def test_loopback_is_not_fetched_from_by_default(narrow, server):
    url = server.add("/secret.png", encode(noise()))
    assert "--allowed-media-domains" in narrow.refusal(about(url))["message"]
    assert "/secret.png" not in [request.path for request in server.requests]
