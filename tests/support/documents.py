"""Writes PDF and TIFF files. Lengths are in points, from a page's lower left corner."""

import base64
import hashlib
import zlib
from dataclasses import dataclass

from tests.support.requests import file_of

LETTER = 612, 792
HELVETICA = "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>"
# A font that the file does not carry. Its strings are UTF-16, as in <65E5672C>.
JAPANESE = (
    "<</Type/Font/Subtype/Type0/BaseFont/MS-Gothic/Encoding/UniJIS-UCS2-H/DescendantFonts[<<"
    "/Type/Font/Subtype/CIDFontType2/BaseFont/MS-Gothic/FontDescriptor<</Type/FontDescriptor"
    "/FontName/MS-Gothic/Flags 4>>/CIDSystemInfo<</Registry(Adobe)/Ordering(Japan1)/Supplement 2>>"
    ">>]>>"
)

_PADDING = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")


@dataclass(frozen=True)
class Page:
    content: str = ""
    size: tuple = LETTER
    entries: str = ""  # more of the page's dictionary
    font: str = HELVETICA  # /F in the content
    image: object = None  # /I in the content
    annotations: tuple = ()  # each one's entries, and its appearance's content or None


def text_page(text, *, rotate=0, size=LETTER, font_size=24):
    """A viewer turns it clockwise by `rotate` degrees."""
    lines = " ".join(f"<{line.encode('cp1252').hex()}> Tj T*" for line in text.splitlines())
    start = f"/F {font_size} Tf {font_size * 1.4} TL {size[0] / 10} {size[1] * 0.88} Td"
    return Page(f"BT {start} {lines} ET", size, f"/Rotate {rotate}")


def scanned_page(image, *, dpi=144, rotate=0):
    """Nothing but the picture, without loss."""
    width, height = (side * 72 / dpi for side in image.size)
    content = f"{width} 0 0 {height} 0 0 cm /I Do"
    return Page(content, (width, height), f"/Rotate {rotate}", image=image)


def pdf_file(pages, *, locked=False, password=None, catalogue=""):
    """A `password` of "" encrypts a file that opens without one. None is a page that is lost."""
    writer = _Writer("secret" if locked else password)
    kids = [writer.page(page) if page else "999999 0 R" for page in pages]
    form = f"/AcroForm<</Fields[{' '.join(writer.fields)}]>>" if writer.fields else ""
    writer.objects[0] = f"<</Type/Catalog/Pages 2 0 R{form}{catalogue}>>".encode()
    writer.objects[1] = f"<</Type/Pages/Count {len(kids)}/Kids[{' '.join(kids)}]>>".encode()
    return writer.file()


def tiff_file(images, **options):
    first, *later = (image.copy() for image in images)  # without the options of an earlier save
    return file_of(first, "TIFF", save_all=True, append_images=later, **options)


def file_part(data, **fields):
    url = "data:application/pdf;base64," + base64.b64encode(data).decode()
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": url, **fields}}


class _Writer:
    def __init__(self, password):
        self.objects, self.fields = [b"", b""], []
        self.key, self.trailer = None, ""
        if password is not None:  # the standard handler's revision 2, with nothing permitted
            owner, permits = bytes(32), (-64).to_bytes(4, "little", signed=True)
            padded = (password.encode() + _PADDING)[:32]
            self.key = hashlib.md5(padded + owner + permits + b"id").digest()[:5]
            keys = f"/O<{owner.hex()}>/U<{_rc4(self.key, _PADDING).hex()}>"
            self.trailer = f"/ID[(id)(id)]/Encrypt<</Filter/Standard/V 1/R 2/P -64{keys}>>"

    def add(self, body):
        self.objects.append(body.encode() if isinstance(body, str) else body)
        return f"{len(self.objects)} 0 R"

    def stream(self, data, entries=""):
        data = zlib.compress(data, 1)
        if self.key:
            number = (len(self.objects) + 1).to_bytes(5, "little")
            data = _rc4(hashlib.md5(self.key + number).digest()[:10], data)
        head = f"<<{entries}/Filter/FlateDecode/Length {len(data)}>>\nstream\n"
        return self.add(head.encode() + data + b"\nendstream")

    def page(self, page):
        resources = f"/Font<</F {self.add(page.font)}>>"
        if image := page.image:
            entries = f"/Subtype/Image/Width {image.width}/Height {image.height}"
            entries += "/ColorSpace/DeviceRGB/BitsPerComponent 8"
            resources += f"/XObject<</I {self.stream(image.convert('RGB').tobytes(), entries)}>>"
        annotations = [self.annotation(*each, resources) for each in page.annotations]
        return self.add(
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {page.size[0]} {page.size[1]}]{page.entries}"
            f"/Resources<<{resources}>>/Annots[{' '.join(annotations)}]"
            f"/Contents {self.stream(page.content.encode())}>>"
        )

    def annotation(self, entries, appearance, resources):
        if appearance is not None:
            form = f"/Subtype/Form/BBox[0 0 100 100]/Resources<<{resources}>>"
            entries += f"/AP<</N {self.stream(appearance.encode(), form)}>>"
        reference = self.add(f"<</Type/Annot{entries}>>")
        if "/Widget" in entries:
            self.fields.append(reference)
        return reference

    def file(self):
        data, table = bytearray(b"%PDF-1.7\n"), "0000000000 65535 f \n"
        for number, body in enumerate(self.objects, start=1):
            table += f"{len(data):010} 00000 n \n"
            data += b"%d 0 obj\n%b\nendobj\n" % (number, body)
        size = len(self.objects) + 1
        trailer = f"trailer\n<</Size {size}/Root 1 0 R{self.trailer}>>"
        data += f"xref\n0 {size}\n{table}{trailer}\nstartxref\n{len(data)}\n%%EOF\n".encode()
        return bytes(data)


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result, j = bytearray(), 0
    for count, byte in enumerate(data, start=1):
        i = count % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(result)
