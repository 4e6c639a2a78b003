"""Counts a request's media against the limits while it is loaded."""

from collections.abc import Sequence

from epd.errors import InvalidRequest
from epd_gateway.media.settings import MediaSettings
from epd_gateway.planning.group import Group
from epd_gateway.request import Image, Media

_CHOOSE_PAGES = 'Choose fewer pages with media_io_kwargs, as in {"document": {"pages": "1-3"}}.'


class Tally:
    """Refuses a request once the media that it has loaded so far passes a limit."""

    def __init__(
        self, settings: MediaSettings, max_bytes: int, group: Group, parts: Sequence[Media]
    ) -> None:
        self._settings, self._max_bytes, self._group = settings, max_bytes, group
        self._bytes = self._pages = self._tokens = 0
        self.images = sum(isinstance(part, Image) for part in parts)

    def add_bytes(self, count: int) -> None:
        self._bytes += count
        if self._bytes > self._max_bytes:
            raise InvalidRequest(
                f"the request's media is more than {self._max_bytes} bytes "
                "in all (--max-body-bytes)"
            )

    def add_pages(self, count: int) -> None:
        """Of a part that was counted as one image."""
        self._pages += count
        self.images += count - 1
        for total, most, what, flag in (
            (self._pages, self._settings.max_pages, "pages", "--max-pages"),
            (self.images, self._settings.item_limits()["image"], "images", "--limit-mm-per-prompt"),
        ):
            if total > most:
                raise InvalidRequest(
                    f"{total} {what} are more than the limit of {most} ({flag}). {_CHOOSE_PAGES}"
                )

    def add_tokens(self, count: int) -> None:
        self._tokens += count
        try:
            self._group.check_length(self._tokens, "messages", "at least ")
        except InvalidRequest as error:
            if self._pages < 2:
                raise
            advice = f"The request has {self._pages} pages. {_CHOOSE_PAGES}"
            raise type(error)(f"{str(error).rstrip('.')}. {advice}", error.param) from None
