"""Counts a file's pages as the gateway does."""

from epd.documents import pdf, tiff


def is_document(data: bytes) -> bool:
    """Whether the whole file `data` is in a format that has pages."""
    return tiff.is_tiff(data) or pdf.is_pdf(data)


def count_pages(data: bytes) -> int:
    """1 for a file that is no document. Blocks, and raises `InvalidRequest` with the cause."""
    if tiff.is_tiff(data):
        return len(tiff.pages(data))
    return len(pdf.page_sizes(data)) if pdf.is_pdf(data) else 1
