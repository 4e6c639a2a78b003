"""Reads the bytes that a media URL names, whatever its scheme."""

import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from epd.errors import InvalidRequest
from epd_gateway.budget import Account
from epd_gateway.media import data_urls
from epd_gateway.media.data_urls import Content
from epd_gateway.media.fetch import Fetcher
from epd_gateway.media.files import LocalFiles
from epd_gateway.media.limits import FILE
from epd_gateway.media.settings import MediaSettings

_Decoded = TypeVar("_Decoded", bound=Content)

_SCHEME = re.compile(r"\s{0,64}(data|https?|file):", re.IGNORECASE | re.ASCII)
_MAX_ADDRESS_CHARS = 1 << 16
# Python has an object for each percent escape in a piece.
_DECODING_BYTES = 64 * data_urls.PIECE_CHARS


class MediaSources:
    """Nothing is cached by URL, because what a URL names can change between two requests.

    What is read stays charged to `account`. A bad URL raises `InvalidRequest`.
    """

    def __init__(self, settings: MediaSettings) -> None:
        self._max_bytes = settings.max_media_bytes
        self._max_frames = settings.max_video_frames
        self._files = LocalFiles(settings.allowed_local_media_path, settings.max_media_bytes)
        self._fetcher = Fetcher(settings)

    async def read(self, url: str, account: Account) -> bytes:
        """Returns the content of a data, http(s) or file URL."""
        scheme = _scheme(url)
        if scheme == "data":
            return await self._decode(data_urls.decode_data_url, url, account)
        if len(url) > _MAX_ADDRESS_CHARS:
            raise InvalidRequest(f"The media URL is longer than {_MAX_ADDRESS_CHARS} characters.")
        read = self._files.read if scheme == "file" else self._fetcher.fetch
        return await read(url.strip(), account)

    async def read_video(self, url: str, account: Account) -> Content:
        """As `read`, but a data URL may also be a list of frames."""
        if _scheme(url) != "data":
            return await self.read(url, account)
        decode = partial(data_urls.decode_video_url, max_frames=self._max_frames)
        return await self._decode(decode, url, account)

    async def aclose(self) -> None:
        await self._fetcher.aclose()

    async def _decode(
        self, decode: Callable[[str, int], _Decoded], url: str, account: Account
    ) -> _Decoded:
        most = min(data_urls.most_bytes(url), self._max_bytes)
        account.take(most, FILE)
        work = partial(decode, url, self._max_bytes)
        if len(url) <= data_urls.PIECE_CHARS:  # a thread would cost as much
            content = work()
        else:
            content = await account.budget.run(_DECODING_BYTES, FILE, work)
        account.give_back(most - data_urls.size_of(content))
        return content


def _scheme(url: str) -> str:
    if scheme := _SCHEME.match(url):
        return scheme[1].lower()
    raise InvalidRequest(
        "A media URL must start with data:, http://, https:// or file://. "
        "Send base64 as data:image/jpeg;base64,<data>."
    )
