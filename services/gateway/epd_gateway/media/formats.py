"""Tells what a file is from its first bytes, without parsing it."""

import re

from epd.documents.pdf import is_pdf

PDF = "a PDF document"

_HEAD_BYTES = 2048

_SIGNATURES = (
    (rb"\xff\xd8\xff", "JPEG"),
    (rb"\x89PNG\r\n\x1a\n", "PNG"),
    (rb"RIFF....WEBP", "WebP"),
    (rb"GIF8[79]a", "GIF"),
    (rb"II[*+]\0|MM\0[*+]", "TIFF"),
    (rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", "BMP"),
    (rb"%!PS|\xc5\xd0\xd3\xc6", "a PostScript document"),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "a JPEG XL image"),
    (rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ", "a JPEG 2000 image"),
    (rb"8BPS", "a Photoshop document"),
    (rb"\0\0\x01\0[^\0]\0", "a Windows icon"),
    (rb"P[1-7]\s", "a Netpbm image"),
    (rb"v/1\x01", "an OpenEXR image"),
    (rb".{128}DICM", "a DICOM file"),
    (rb"\x1a\x45\xdf\xa3", "a WebM or Matroska video"),
    (rb"RIFF....AVI ", "an AVI video"),
    (rb"....(moov|mdat|wide|free)(?=.*\0)", "an MP4 or MOV video"),
    (rb"(G.{187}){3}|(....G.{187}){3}", "an MPEG transport stream"),
    (rb"\0\0\x01[\xb3\xba]|FLV\x01", "a video"),
    (rb"RIFF....WAVE|ID3|fLaC|OggS", "an audio file"),
    (rb"PK\x03\x04", "a ZIP archive or an Office document"),
    (rb"\x1f\x8b", "a gzip archive"),
)

_TEXT_SIGNATURES = (
    (rb"<!doctype\s+html|(?=<).*<(html|head|body)[\s>]", "an HTML page"),
    (rb"(?=<).*<svg[\s>]", "an SVG drawing"),
    (rb"<(\?xml|error)", "an XML document"),
    (rb"<", "an HTML page"),
    (rb"[{\[]", "JSON text"),
    (rb"data:|/9j/|iVBORw0KGgo|R0lGOD|UklGR", "base64 text (was it encoded twice?)"),
    (rb"version https://git-lfs", "a Git LFS pointer"),
    (rb"[^\0-\x08\x0e-\x1f]*\Z", "plain text"),
)

# In order of precedence, because a file lists every brand that it is compatible with.
_BRANDS = (
    ({b"avif", b"avis"}, "AVIF"),
    ({b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}, "HEIC"),
    ({b"crx "}, "a camera raw file"),
    ({b"M4A "}, "an audio file"),
)


def identify(data: bytes) -> str:
    """Returns a supported format's name, such as "JPEG", or words that complete "the file is"."""
    head = data[:_HEAD_BYTES]
    if not head:
        return "empty"
    if is_pdf(data):
        return PDF
    if head[4:8] == b"ftyp":
        box = head[8 : int.from_bytes(head[:4])]
        brands = {box[start : start + 4] for start in range(0, len(box), 4)}
        return next((name for known, name in _BRANDS if known & brands), "an MP4 or MOV video")
    for pattern, name in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            return name
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, name in _TEXT_SIGNATURES:
        if re.match(pattern, text, re.DOTALL | re.IGNORECASE):
            return name
    return "in an unknown format"
