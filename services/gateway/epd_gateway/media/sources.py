"""Reads the bytes that a media URL names, whatever its scheme."""

import asyncio
import re

from epd.errors import InvalidRequest
from epd_gateway.media.data_urls import decode_data_url
from epd_gateway.media.fetch import Fetcher
from epd_gateway.media.files import LocalFiles
from epd_gateway.media.settings import MediaSettings

_SCHEME = re.compile(r"\s{0,64}(data|https?|file):", re.IGNORECASE | re.ASCII)

# Below this length, decoding costs about as much as handing it to a thread.
_INLINE_DATA_URL_CHARS = 64 * 1024


class MediaSources:
    """Nothing is cached by URL, because what a URL names can change between two requests."""

    def __init__(self, settings: MediaSettings) -> None:
        self._max_bytes = settings.max_media_bytes
        self._files = LocalFiles(settings.allowed_local_media_path, settings.max_media_bytes)
        self._fetcher = Fetcher(settings)

    async def read(self, url: str) -> bytes:
        """Returns the content of a data, http(s) or file URL, or raises `InvalidRequest`."""
        scheme = _SCHEME.match(url)
        match scheme[1].lower() if scheme else None:
            case "data" if len(url) <= _INLINE_DATA_URL_CHARS:
                return decode_data_url(url, self._max_bytes)
            case "data":
                return await asyncio.to_thread(decode_data_url, url, self._max_bytes)
            case "http" | "https":
                return await self._fetcher.fetch(url.strip())
            case "file":
                return await asyncio.to_thread(self._files.read, url.strip())
            case _:
                raise InvalidRequest(
                    "A media URL must start with data:, http://, https:// or file://. "
                    "Send base64 as data:image/jpeg;base64,<data>."
                )

    async def aclose(self) -> None:
        await self._fetcher.aclose()
