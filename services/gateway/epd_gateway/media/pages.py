"""The pages of a PDF or a TIFF: which of them a request asks for, and the picture of each."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from epd.child import Watch
from epd.documents import pdf, tiff
from epd.documents.tiff import TiffPage
from epd.errors import InvalidRequest
from epd.models.layout import Size
from epd_gateway.media import geometry
from epd_gateway.media.footprint import Reserve, picture_bytes
from epd_gateway.media.images import decode_image
from epd_gateway.media.loans import Loan
from epd_gateway.media.settings import MediaSettings

Contents = Sequence[TiffPage] | NDArray[np.float32]
"""An entry for each page. A PDF's is its size in points."""

_DPI = 144
"""A family that sizes a picture by its pixels is shown a PDF's page as if scanned at this."""
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(-\s*([0-9]{1,9})?\s*)?")
_MAX_SELECTION_CHARS = 4096
_RENDERER_BYTES = 32 << 20  # PDFium's process with a page of text, besides the file and the pixels


@dataclass(frozen=True)
class Selection:
    """Ranges of page numbers, from 1 and with both ends. None stands for the last page."""

    ranges: tuple[tuple[int, int | None], ...] = ((1, None),)

    @classmethod
    def parse(cls, value: object, param: str) -> "Selection":
        text = str(value) if type(value) in (str, int) else ""
        matches = list(map(_RANGE.fullmatch, text[:_MAX_SELECTION_CHARS].split(",")))
        ranges = tuple(_range(*match.groups()) for match in matches if match)
        ascend = all(first > 0 and (last is None or first <= last) for first, last in ranges)
        if not (all(matches) and ascend and len(text) <= _MAX_SELECTION_CHARS):
            raise InvalidRequest(
                f'{param} must be page numbers from 1 and rising ranges, like "1-3,7,10-"', param
            )
        return cls(ranges)

    def indexes(self, pages: int) -> list[range]:
        """From 0, in the document's order, and with no page twice."""
        if (highest := max(filter(None, chain(*self.ranges)))) > pages:
            raise InvalidRequest(f"Page {highest} is asked for, but the document ends at {pages}.")
        runs, end = [], 0
        for first, last in sorted((first, last or pages) for first, last in self.ranges):
            runs.append(range(max(first - 1, end), last))
            end = max(end, last)
        return runs


def _range(first: str, dash: str | None, last: str | None) -> tuple[int, int | None]:
    if not dash:
        return int(first), int(first)
    return int(first), int(last) if last else None


@dataclass(frozen=True)
class Page:
    document: bytes  # the file's digest, so that it is not hashed again for each page
    contents: Contents
    index: int


def list_pages(data: bytes, loan: Loan) -> Contents:
    if tiff.is_tiff(data):
        return tiff.pages(data, lambda amount: loan.need(amount + len(data)))
    return pdf.page_sizes(data, _watch(_RENDERER_BYTES + len(data), loan.need))


def page_picture(
    data: bytes,
    page: Page,
    size_used: Callable[[Size], Size],
    settings: MediaSettings,
    reserve: Reserve,
) -> Image.Image:
    """`size_used` is what the model makes of a picture's size. A PDF is drawn at that."""
    entry, most = page.contents[page.index], settings.max_image_pixels
    if isinstance(entry, TiffPage):
        try:
            return decode_image(data, most, reserve, entry)
        except InvalidRequest as error:
            if len(page.contents) == 1:
                raise
            raise type(error)(f"Page {page.index + 1}: {error}") from None
    width, height = (float(points) * _DPI / 72 for points in entry)
    if not 0 < width * height < math.inf:
        raise InvalidRequest(f"Page {page.index + 1} of the PDF cannot be read: it is damaged.")
    size = size_used(geometry.within((width, height), most))
    size = geometry.within(geometry.fitted((width, height), size), most)
    rows_bytes = 3 * math.prod(size)
    # While the rows are read they are here twice: in pieces, and joined.
    own_bytes = max(2 * rows_bytes, rows_bytes + picture_bytes(size))
    watch = _watch(
        _RENDERER_BYTES + len(data) + rows_bytes, lambda child: reserve(own_bytes + child, size)
    )
    rows = pdf.render(data, page.index, size, settings.pdf_fallback_font, watch)
    return Image.frombytes("RGB", size, rows)


def _watch(expected_bytes: int, need: Callable[[int], None]) -> Watch:
    """No header tells what a page takes. Past its loan it starts over, so the loan doubles."""
    need(expected_bytes)

    def watch(resident_bytes: int) -> None:
        need(expected_bytes << (resident_bytes // expected_bytes).bit_length())

    return watch
