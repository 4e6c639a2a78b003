"""A program that reads a PDF, and writes an empty line and its answer, or else why it refuses.

    CPU_SECONDS sizes                            two floats for each page
    CPU_SECONDS page INDEX WIDTH HEIGHT FONT     the page's RGB rows

Any other failure means that the file is damaged. It imports nothing of ours, to start quickly.
"""

import ctypes
import io
import re
import resource
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as c
from pypdfium2.internal import set_callback

_LOCKS = {
    c.FPDF_ERR_PASSWORD: "it is locked with a password",
    c.FPDF_ERR_SECURITY: "it is locked with a certificate or by rights management",
}
# PDFium writes a dictionary's keys in the order of the alphabet.
_PORTFOLIO = re.compile(rb"/Collection[ <](?:(?!endobj).)*?/Type/Catalog\b", re.DOTALL)
_HIDDEN = c.FPDF_ANNOT_FLAG_HIDDEN | c.FPDF_ANNOT_FLAG_NOVIEW
_INVISIBLE = c.FPDF_TEXTRENDERMODE_INVISIBLE  # as a scan's recognised text is


class Refusal(Exception):
    pass


def page_sizes(data: bytes) -> bytes:
    document = _open(data)
    if document.get_formtype() == c.FORMTYPE_XFA_FULL:
        raise Refusal("it is an XFA form, whose pages only Adobe's viewers draw; print it to a PDF")
    if _is_portfolio(document):
        raise Refusal("it is a portfolio of other files; send those files themselves")
    sizes = array("f")
    for index in range(len(document)):
        size = c.FS_SIZEF()  # which stays empty for a damaged page, since others may be asked for
        c.FPDF_GetPageSizeByIndexF(document, index, size)
        sizes.extend((size.width, size.height))
    return sizes.tobytes()


def page_pixels(data: bytes, index: int, size: tuple[int, int], font_path: str) -> Any:
    """PDFium leaves out the letters that it has no font for, and does not say so."""
    pixels, _, lacking = _draw(data, index, size)
    if lacking and font_path:
        del pixels
        _use_font(Path(font_path).read_bytes())
        pixels, found, still_lacking = _draw(data, index, size)
        lacking = (lacking - found) | still_lacking
    if lacking:
        ours = "and the server's lacks it" if font_path else "and the server has none"
        raise Refusal(
            f"the file has no font for its letter U+{ord(min(lacking)):04X}, {ours} "
            "(--pdf-fallback-font); save the PDF with its fonts embedded"
        )
    return pixels


def _draw(data: bytes, index: int, size: tuple[int, int]) -> tuple[Any, set[str], set[str]]:
    """The pixels, and of the letters without a font in the file, those found and those lacking."""
    with _open(data) as document:
        typed = _typed_without_appearance(document, index)
        document.init_forms()
        page = document[index]
        bitmap = pdfium.PdfBitmap.new_native(*size, c.FPDFBitmap_BGR, rev_byteorder=True)
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        # `page.render` takes a scale, and rounds the size up.
        view = bitmap, page, 0, 0, *size, 0, c.FPDF_ANNOT | c.FPDF_REVERSE_BYTE_ORDER
        c.FPDF_RenderPageBitmap(*view)
        if document.formenv:
            c.FPDF_FFLDraw(document.formenv, *view)
        if bytes(bitmap.buffer).count(255) == len(bitmap.buffer):
            _check_blank(page)
        if c.FPDFPage_Flatten(page, c.FLAT_NORMALDISPLAY) == c.FLATTEN_SUCCESS:
            page.close()
            page = document[index]  # whose text now includes that of its fields and annotations
        found, lacking = set[str](), set[str]()
        for font, letter in _letters_without_font(page):
            (found if c.FPDFFont_GetGlyphPath(font, ord(letter), 12) else lacking).add(letter)
        written = page.get_textpage().get_text_range() if typed else ""
        if unwritten := set(filter(str.isalnum, typed)) - set(written):
            raise Refusal(
                f"a form field or a note has the letter U+{ord(min(unwritten)):04X}, but the file "
                "does not say how to draw it; print it to a PDF"
            )
        return bitmap.buffer, found, lacking


def _typed_without_appearance(document: pdfium.PdfDocument, index: int) -> str:
    """The text of the notes and fields that a program filled in, and left to a viewer to draw."""
    page, typed = document[index], ""
    for number in range(c.FPDFPage_GetAnnotCount(page)):
        annotation = c.FPDFPage_GetAnnot(page, number)
        is_shown = not c.FPDFAnnot_GetFlags(annotation) & _HIDDEN
        if is_shown and not c.FPDFAnnot_HasKey(annotation, b"AP"):
            if c.FPDFAnnot_GetSubtype(annotation) == c.FPDF_ANNOT_FREETEXT:
                typed += _string(annotation, b"Contents")
            elif _string(annotation, b"FT") == "Tx":
                typed += _string(annotation, b"V")
        c.FPDFPage_CloseAnnot(annotation)
    page.close()
    return typed


def _string(annotation: Any, key: bytes) -> str:
    size = c.FPDFAnnot_GetStringValue(annotation, key, None, 0)
    c.FPDFAnnot_GetStringValue(annotation, key, buffer := (ctypes.c_ushort * (size // 2))(), size)
    return bytes(buffer)[:-2].decode("utf-16-le", "ignore")


def _check_blank(page: pdfium.PdfPage) -> None:
    """PDFium draws a scan that it cannot decode as a white page. This raises if it is one."""
    for picture in page.get_objects([c.FPDF_PAGEOBJ_IMAGE]):
        picture.get_bitmap().close()


def _letters_without_font(page: pdfium.PdfPage) -> Iterator[tuple[Any, str]]:
    """Each with the font that stands in, and each such pair once."""
    _outline_empty_runs(page)
    text, seen = page.get_textpage(), set()
    for index in range(text.count_chars()):
        letter = chr(min(c.FPDFText_GetUnicode(text, index), sys.maxunicode))
        if not letter.isalnum() or c.FPDFText_HasUnicodeMapError(text, index):
            continue
        run = c.FPDFText_GetTextObject(text, index)
        font = c.FPDFTextObj_GetFont(run)
        is_visible = c.FPDFTextObj_GetTextRenderMode(run) != _INVISIBLE
        if font and is_visible and (pair := (ctypes.addressof(font.contents), letter)) not in seen:
            seen.add(pair)
            if _is_stand_in(font):
                yield font, letter


def _outline_empty_runs(page: pdfium.PdfPage) -> None:
    """A page's text leaves out a run without width, such as one letter that has no glyph."""
    for run in page.get_objects([c.FPDF_PAGEOBJ_TEXT]):
        left, _, right, _ = run.get_bounds()
        if left == right and c.FPDFTextObj_GetTextRenderMode(run) != _INVISIBLE:
            c.FPDFTextObj_SetTextRenderMode(run, c.FPDF_TEXTRENDERMODE_STROKE)
            c.FPDFPageObj_SetStrokeWidth(run, 1)
            run.transform(pdfium.PdfMatrix())  # which measures it again


def _is_stand_in(font: Any) -> bool:
    """A Type 3 font is drawings in the file. It has no data, and does not count as embedded."""
    c.FPDFFont_GetFontData(font, None, 0, data_bytes := ctypes.c_size_t())
    return data_bytes.value > 0 and not c.FPDFFont_GetIsEmbedded(font)


def _open(data: bytes) -> pdfium.PdfDocument:
    try:
        return pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKS:
            raise Refusal(_LOCKS[error.err_code]) from None
        raise


def _is_portfolio(document: pdfium.PdfDocument) -> bool:
    """PDFium cannot be asked, but the copy that it saves has the catalogue as plain text."""
    if not document.count_attachments():
        return False
    document.save(copy := io.BytesIO())
    return bool(_PORTFOLIO.search(copy.getbuffer()))


def _use_font(data: bytes) -> None:
    """In place of all the machine's fonts, which would give each machine other pixels.

    With no `data`, PDFium has only the Western European fonts that are built into it.
    """

    def copy(_: Any, __: Any, table: int, buffer: Any, size: int) -> int:
        if not table and size >= len(data):
            ctypes.memmove(buffer, data, len(data))
        return 0 if table else len(data)

    fonts = c.FPDF_SYSFONTINFO(version=1)
    set_callback(fonts, "MapFont", lambda *_: 1 if data else None)
    set_callback(fonts, "GetFontData", copy)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(fonts))  # PDFium reads it until it is unloaded
    c.FPDF_SetSystemFontInfo(fonts)


def main() -> None:
    seconds, task, *arguments = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (int(seconds), int(seconds) + 1))
    data = sys.stdin.buffer.read()
    _use_font(b"")
    try:
        if task == "sizes":
            answer = page_sizes(data)
        else:
            index, width, height = map(int, arguments[:3])
            answer = page_pixels(data, index, (width, height), arguments[3])
        sys.stdout.buffer.writelines([b"\n", answer])
    except Refusal as refusal:
        sys.stdout.buffer.write(f"{refusal}\n".encode())


if __name__ == "__main__":
    main()
