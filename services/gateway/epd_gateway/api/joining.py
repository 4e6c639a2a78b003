"""Joins the texts of one request, within the memory that they were charged for."""

from collections.abc import Sequence

from epd.errors import InvalidRequest

_MOST_WIDENED = 1 << 20
"""Characters of ASCII, which were charged as such but take four bytes once joined to an emoji."""


class Joiner:
    """One serves a whole request, or many small messages would each get the allowance."""

    def __init__(self, param: str) -> None:
        self._param = param
        self._widened = 0

    def __call__(self, separator: str, texts: Sequence[str]) -> str:
        if not all(map(str.isascii, texts)):
            self._widened += sum(len(text) for text in texts if text.isascii())
        if self._widened > _MOST_WIDENED:
            complaint = "too much text is split over several parts; send each text whole"
            raise InvalidRequest(f"{self._param}: {complaint}", self._param)
        return separator.join(texts)
