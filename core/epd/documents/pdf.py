"""Measures and draws the pages of a PDF, each time in a process of its own.

So a page's pixels cannot depend on what PDFium has drawn before, and a crash is one request's.
"""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from epd.child import ChildFailed, ChildTimedOut, Watch, run_child
from epd.errors import InvalidRequest

CPU_LIMIT_S = 30
MEMORY_LIMIT_BYTES = 2 << 30

_PROGRAM = str(Path(__file__).with_name("pdfium_program.py"))  # importing it would load PDFium
_EDGE_BYTES = 1024
_OBJECT = re.compile(rb"\d\s+obj\b")


def is_pdf(data: bytes) -> bool:
    """Viewers skip what a server or a mailer put before the header. A text may quote one, too."""
    before, header, _ = data[:_EDGE_BYTES].partition(b"%PDF-")
    is_ended = data[-_EDGE_BYTES:].rstrip(b"\0\t\n\r ").endswith(b"%%EOF")
    return bool(header) and (not before.strip() or is_ended)


def page_sizes(data: bytes, watch: Watch = lambda _: None) -> NDArray[np.float32]:
    """[pages, 2]: each one's width and height in points, once cropped and turned."""
    end = max(data.rfind(word) for word in (b"trailer", b"startxref", b"%%EOF"))
    if _OBJECT.search(data, max(end, 0)):  # PDFium would show what is left as if it were all
        raise InvalidRequest("The PDF cannot be read: it is truncated.")
    return np.frombuffer(_run("The PDF", ["sizes"], data, watch), np.float32).reshape(-1, 2)


def render(
    data: bytes, index: int, size: tuple[int, int], font: Path | None, watch: Watch
) -> memoryview:
    """The RGB rows of the page `index`, counted from 0, stretched to `size`."""
    return _run(f"Page {index + 1} of the PDF", ["page", index, *size, font or ""], data, watch)


def _run(subject: str, arguments: list[object], data: bytes, watch: Watch) -> memoryview:
    def refusal(cause: str) -> InvalidRequest:
        return InvalidRequest(f"{subject} cannot be read: {cause}.")

    def limited(resident_bytes: int) -> None:
        if resident_bytes > MEMORY_LIMIT_BYTES + len(data):
            raise refusal(f"it takes more than {MEMORY_LIMIT_BYTES >> 20} MiB of memory")
        watch(resident_bytes)

    try:
        output = run_child(_PROGRAM, [CPU_LIMIT_S, *arguments], data, limited)
    except ChildTimedOut:
        raise refusal(f"it takes more than {CPU_LIMIT_S} seconds") from None
    except ChildFailed:
        raise refusal("it is damaged") from None
    if line_bytes := output.index(b"\n"):
        raise refusal(output[:line_bytes].decode())
    return memoryview(output)[1:]
