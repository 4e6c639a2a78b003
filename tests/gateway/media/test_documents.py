"""An attached file is read as what it holds, within the limits."""

import base64

import pytest

from epd.errors import InvalidRequest
from epd.status import TooLarge
from epd_gateway.budget import Account, MemoryBudget
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.sources import MediaSources
from epd_gateway.planning.files import with_files_read
from epd_gateway.request import File, Image, Message, Options, Request, Video
from tests.support.clips import video_file
from tests.support.requests import file_of, picture


async def read(*files, max_bytes=1 << 30, memory=1 << 30):
    urls = (f"data:text/plain;base64,{base64.b64encode(file).decode()}" for file in files)
    parts = (File(url, "low", f"at[{index}]", {"a": 1}) for index, url in enumerate(urls))
    request = Request((Message("user", (*parts, "What?")),), Options())
    sources, account = MediaSources(MediaSettings()), Account(MemoryBudget(memory))
    try:
        (message,) = (await with_files_read(request, sources, max_bytes, account)).prompt
    finally:
        await sources.aclose()
    return message.parts


async def test_its_bytes_say_what_a_file_is_and_it_keeps_its_place():
    image, video = file_of(picture(1), "JPEG"), video_file([picture(1)])
    assert await read(video, "\ufeffé".encode(), image) == (
        Video(video, "at[0]", {"a": 1}),
        *("<document>\n", "é", "\n</document>\n"),
        Image(image, "low", "at[2]", {"a": 1}),
        "What?",
    )


@pytest.mark.parametrize("text", ["", "GIF89a is old", "ID3 tags", "<svg></svg>", "{}"])
async def test_text_is_text_however_it_starts(text):
    assert (await read(text.encode()))[1] == text


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"PK\x03\x04\0", "The file is a ZIP archive"),
        ("café".encode("latin-1"), "not in UTF-8"),
        ("café".encode("utf-16"), "UTF-8 text"),
    ],
)
async def test_another_file_is_refused_with_its_place(file, cause):
    with pytest.raises(InvalidRequest, match=rf"at\[1\]: .*{cause}") as refusal:
        await read(b"a", file)
    assert refusal.value.param == "at[1]"


async def test_files_are_limited_in_number_in_bytes_and_by_the_budget():
    assert len(await read(*[b"a"] * 256, max_bytes=256)) == 3 * 256 + 1
    with pytest.raises(InvalidRequest, match="at most 256 files"):
        await read(*[b"a"] * 257)
    with pytest.raises(InvalidRequest, match="--max-body-bytes"):
        await read(b"ab", b"cd", max_bytes=3)
    with pytest.raises(TooLarge, match="--request-memory-bytes"):
        await read(b"a" * (1 << 20), memory=8 << 20)
