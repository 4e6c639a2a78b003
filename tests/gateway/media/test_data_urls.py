import random
import threading

import pytest

from epd.errors import InvalidRequest
from epd_gateway.media import data_urls
from tests.gateway.media.pictures import DATA_URL_SPELLINGS, data_url


@pytest.mark.parametrize("spelling", DATA_URL_SPELLINGS)
async def test_every_spelling_gives_the_same_bytes(make_sources, spelling):
    sources = make_sources()
    for size in (300, 301, 302, 200_000):
        data = random.Random(size).randbytes(size)
        assert await sources.read(DATA_URL_SPELLINGS[spelling](data)) == data


@pytest.mark.parametrize("payload", ["QUJD*REVG", "QUJDR", "QQ==QQ==", "QUJé", "b'QUJD'", "\ud800"])
async def test_what_is_not_base64_is_refused(make_sources, payload):
    with pytest.raises(InvalidRequest, match="valid base64"):
        await make_sources().read(f"data:image/png;base64,{payload}")


async def test_a_missing_comma_is_named(make_sources):
    with pytest.raises(InvalidRequest, match="no comma"):
        await make_sources().read("data:image/png;base64QUJD")


@pytest.mark.parametrize("spelling", ["standard", "carriage-returns", "escaped-bytes"])
async def test_the_limit_counts_decoded_bytes(make_sources, spelling):
    sources, spell = make_sources(max_media_bytes=1000), DATA_URL_SPELLINGS[spelling]
    assert await sources.read(spell(bytes(1000))) == bytes(1000)
    with pytest.raises(InvalidRequest, match=r"1000 bytes \(--max-media-bytes\)"):
        await sources.read(spell(bytes(1001)))


async def test_a_large_url_is_decoded_off_the_event_loop(make_sources, monkeypatch):
    monkeypatch.setattr(data_urls, "decode_data_url", lambda *_: b"%d" % threading.get_ident())
    assert int(await make_sources().read(data_url(bytes(2**20)))) != threading.get_ident()


@pytest.mark.parametrize("url", ["", "cat.jpg", "/9j/4AAQSkZJRg", "ftp://localhost/cat.jpg"])
async def test_other_schemes_are_refused(make_sources, url):
    with pytest.raises(InvalidRequest, match="must start with data:, http://"):
        await make_sources().read(url)
