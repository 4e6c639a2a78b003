"""A page is the picture that a viewer shows, or else a refusal that says why not."""

import asyncio
import io
import signal
import struct
from dataclasses import replace
from pathlib import Path

import matplotlib
import psutil
import pytest
from matplotlib.figure import Figure
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from epd.documents import pdf
from epd.documents.pages import count_pages, is_document
from epd.errors import InvalidRequest, Overloaded
from epd.models.registry import open_model
from epd.status import ContextExceeded, TooLarge
from epd_gateway import request
from epd_gateway.budget import Account, MemoryBudget
from epd_gateway.media import pages
from epd_gateway.media.loans import Loan
from epd_gateway.media.pages import Selection, list_pages, page_picture
from epd_gateway.media.settings import MediaSettings
from epd_gateway.planning.group import Group
from epd_gateway.planning.media import MediaPlanner
from epd_gateway.settings import LimitSettings
from tests.gateway.media import profiles
from tests.support import families
from tests.support.documents import (
    HELVETICA,
    JAPANESE,
    Page,
    pdf_file,
    scanned_page,
    text_page,
    tiff_file,
)
from tests.support.requests import file_of, picture

MIB = 1 << 20
WHITE, BLUE = (255, 255, 255), (0, 0, 255)
DEJAVU = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
SQUARE = "0 0 1 rg 0 0 100 100 re f"
FIELD = "/Subtype/Widget/FT/Tx/T(name)/DA(/Helv 20 Tf 0 g)/Rect[0 50 100 100]"
NOTE = "/Subtype/FreeText/Contents(Paid)/DA(/Helv 20 Tf 0 g)/Rect[0 0 100 50]"
ATTACHMENT = "/Names<</EmbeddedFiles<</Names[(a)<</Type/Filespec/F(a.xml)>>]>>>>"
ONE = pdf_file([text_page("One")])
LARGE = Page("0 0 m 1 1 l S " * 300_000, (100, 100))  # whose lines take about 100 MB
ENDLESS = Page("0 0 m 612 792 l 0 792 l 612 0 l B " * 500_000)


def shown(data, index=0, **settings):
    """At 144 dpi: two pixels for each point."""
    page = pages.Page(b"", list_pages(data, Loan()), index)
    return page_picture(data, page, lambda size: size, MediaSettings(**settings), lambda *_: None)


def small(content="", **fields):
    return pdf_file([Page(content, (100, 100), **fields)])


def ink(image):
    return image.convert("L").point(lambda level: level < 128).getbbox()


def writing(text, mode=0):
    return f"BT /F 40 Tf {mode} Tr 10 30 Td <{text.encode('utf-16-be').hex()}> Tj ET"


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_page_is_cropped_and_turned(degrees):
    page = scanned_page(scan := picture(0, 200, 120), rotate=degrees)
    cropped = replace(page, entries=f"{page.entries}/CropBox[10 5 90 45]")
    expected = scan.crop((20, 30, 180, 110)).rotate(-degrees, expand=True)
    assert shown(pdf_file([text_page("Other"), cropped]), 1) == expected


def test_paper_is_white_and_a_blank_page_is_a_page():
    assert shown(small()).getcolors() == [(200 * 200, WHITE)]
    assert ink(shown(pdf_file([scanned_page(Image.new("RGB", (20, 20), "white"))]))) is None


def test_annotations_are_drawn_unless_they_are_hidden():
    stamp, hidden = "/Subtype/Stamp/Rect[0 0 50 50]", "/Subtype/Stamp/Rect[50 50 100 100]/F 2"
    image = shown(small(annotations=[(stamp, SQUARE), (hidden, SQUARE)]))
    assert ink(image) == (0, 100, 100, 200) and image.getpixel((50, 150)) == BLUE
    assert ink(shown(small(annotations=[(NOTE, None)])))[1] >= 100


def test_a_form_shows_what_was_filled_in():
    def filled(value, appearance=None):
        return shown(small(annotations=[(f"{FIELD}/V({value})", appearance)]))

    assert filled("").getcolors() == [(200 * 200, WHITE)]
    assert ink(filled("Ann"))[2] < ink(filled("Annabel"))[2]
    assert ink(filled("Ann", SQUARE)) == (0, 0, 200, 100)


@pytest.mark.parametrize(
    "data",
    [
        pdf_file([text_page("One")], password=""),
        pdf_file([text_page("One")], catalogue=ATTACHMENT),
        pdf_file([text_page("One")], catalogue="/AcroForm<</Fields[]/XFA[]>>"),
        b"\xef\xbb\xbf" + ONE,
        b"HTTP/1.1 200 OK\r\n\r\n" + ONE,
        ONE + bytes(5000),
        ONE.removesuffix(b"%%EOF\n"),
        ONE.replace(b"startxref\n", b"startxref\n1"),
    ],
    ids=["restricted", "attachment", "static XFA", "BOM", "header", "padded", "no end", "bad xref"],
)
def test_a_pdf_works_however_it_was_saved(data):
    assert is_document(data) and shown(data) == shown(ONE)


@pytest.mark.parametrize("text", [b"A PDF starts with %PDF-1.7\n1 0 obj", file_of(picture(0)), b""])
def test_another_file_is_one_page(text):
    assert not is_document(text) and count_pages(text) == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pdf_file([Page()], locked=True), "locked with a password"),
        (pdf_file([Page()], password="").replace(b"/Standard", b"/PubSec  "), "certificate"),
        (pdf_file([]), "damaged"),
        (b"%PDF-1.7\n", "damaged"),
        (ONE[: ONE.index(b"endstream") - 9], "truncated"),
        (ONE + b"3 0 obj\n<</Type", "truncated"),
        (pdf_file([Page()], catalogue="/NeedsRendering true/AcroForm<</XFA[]>>"), "XFA form"),
        (pdf_file([Page()], catalogue=f"{ATTACHMENT}/Collection<</View/D>>"), "portfolio"),
        (tiff_file([picture(0)] * 3)[:-70_000], "truncated"),
        (b"II*\0", "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_whose_pages_cannot_all_be_known_is_refused(data, cause):
    with pytest.raises(InvalidRequest, match=cause):
        count_pages(data)


def test_a_damaged_page_is_named_and_spoils_no_other():
    data = pdf_file([text_page("One"), None, scanned_page(picture(0))])
    data = data.replace(b"/BitsPerComponent 8/Filter/FlateDecode", b"/Filter/DCTDecode".ljust(38))
    assert shown(data) == shown(ONE)
    for index in (1, 2):
        with pytest.raises(InvalidRequest, match=f"Page {index + 1} of the PDF .* damaged"):
            shown(data, index)


def test_the_machines_fonts_are_not_used():
    """DejaVu is on most machines. Its name must count for as little as one that no font has."""
    one, other = (
        shown(small("BT /F 40 Tf 5 30 Td (Rag) Tj ET", font=HELVETICA.replace("Helvetica", name)))
        for name in ("DejaVuSerif", "Unheard")
    )
    assert ink(one) and one == other


def test_a_letter_that_has_no_font_is_never_left_out():
    russian, japanese = (small(writing(text), font=JAPANESE) for text in ("Ж", "Ж日"))
    with pytest.raises(InvalidRequest, match=r"U\+0416.* has none \(--pdf-fallback-font"):
        shown(russian)
    assert ink(shown(russian, pdf_fallback_font=DEJAVU))
    with pytest.raises(InvalidRequest, match=r"U\+65E5.* lacks it \(--pdf-fallback-font"):
        shown(japanese, pdf_fallback_font=DEJAVU)
    assert shown(ONE, pdf_fallback_font=DEJAVU) == shown(ONE)
    assert ink(shown(small(writing(" "), font=JAPANESE))) is None


def test_invisible_and_drawn_letters_need_no_font():
    recognised = small(SQUARE + " " + writing("日", mode=3), font=JAPANESE)
    assert ink(shown(recognised)) == (0, 0, 200, 200)
    (figure := Figure((1, 1))).text(0.2, 0.2, "Ж")
    with matplotlib.rc_context({"pdf.fonttype": 3}):
        figure.savefig(file := io.BytesIO(), format="pdf")
    assert b"/Type3" in file.getvalue() and ink(shown(file.getvalue()))


@pytest.mark.parametrize(
    ("annotations", "cause"),
    [
        ([(f"{FIELD}/V<FEFF04160061>", None)], r"no font for its letter U\+0416"),
        ([(FIELD, None), (NOTE, None)], r"field or a note has the letter U\+0050"),
    ],
)
def test_typed_text_that_cannot_be_drawn_is_never_left_out(annotations, cause):
    with pytest.raises(InvalidRequest, match=cause):
        shown(small(annotations=annotations))


@pytest.mark.parametrize("size", [(14400, 14400), (14400, 3), (1, 1)])
def test_a_page_of_any_size_is_drawn_within_the_limit_on_pixels(size):
    image = shown(pdf_file([Page("0 0 14400 14400 re f", size)]), max_image_pixels=10_000)
    assert image.width * image.height <= 10_000 and ink(image) == (0, 0, *image.size)


def test_each_page_of_a_tiff_has_its_own_turn_shape_and_colours():
    fax, turned = Image.new("1", (1728, 1078), 1), picture(1).rotate(90, expand=True)
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, options in (
            (picture(0), {"icc_profile": profiles.linear_rgb()}),
            (picture(0, 48, 24), {"tiffinfo": {Tag.NewSubfileType: 1}}),
            (fax, {"compression": "group4", "dpi": (204, 98)}),
            (turned, {"tiffinfo": {Tag.Orientation: 6}}),
            (picture(1, 48, 24).convert("L").resize((24, 48)), {}),
        ):
            image.save(writer, "TIFF", **options)
            writer.newFrame()
    data = file.getvalue()
    assert count_pages(data) == 3
    assert shown(data, 0).tobytes() != picture(0).tobytes()
    assert shown(data, 1).size == (1728, 2244)
    assert shown(data, 2).tobytes() == picture(1).tobytes()


@pytest.mark.parametrize("options", [{}, {"big_tiff": True}])
def test_a_long_tiff_has_all_its_pages(options):
    data = tiff_file([Image.new("L", (8, 8), level) for level in range(200)], **options)
    assert count_pages(data) == 200 and shown(data, 199).getpixel((0, 0)) == (199,) * 3


def test_a_tiff_whose_tags_would_take_too_long_to_read_is_refused():
    entry = struct.pack("<HHII", 256, 3, 1, 8)
    chain = (
        struct.pack("<H", 1000) + entry * 1000 + struct.pack("<I", 8 + 12006 * (n + 1))
        for n in range(600)
    )
    with pytest.raises(InvalidRequest, match="too many pages or tags"):
        count_pages(b"II*\0\x08\0\0\0" + b"".join(chain))


@pytest.mark.parametrize(
    ("text", "numbers"),
    [("1-3,7", [1, 2, 3, 7]), (4, [4]), (" 8- , 2 ", [2, 8, 9]), ("2-5,3,1-2,5-6", [*range(1, 7)])],
)
def test_a_selection_is_in_the_documents_order_with_no_page_twice(text, numbers):
    assert [i + 1 for run in Selection.parse(text, "at").indexes(9) for i in run] == numbers


@pytest.mark.parametrize(
    "text", ["", "0", "1-0", "3-1", "-2", "1,", "a", "1 2", True, 1.0, [1], -1]
)
def test_a_malformed_selection_is_refused(text):
    with pytest.raises(InvalidRequest, match="at must be page numbers"):
        Selection.parse(text, "at")


@pytest.mark.parametrize("text", ["10", "1-10", "10-"])
def test_a_selection_past_the_end_is_refused(text):
    with pytest.raises(InvalidRequest, match="Page 10 is asked for, but the document ends at 9"):
        Selection.parse(text, "at").indexes(9)


@pytest.fixture
def drawn(monkeypatch):
    """The index and size of each page that is drawn."""
    calls, render = [], pdf.render

    def recording(data, index, size, *rest):
        calls.append((index, size))
        return render(data, index, size, *rest)

    monkeypatch.setattr(pdf, "render", recording)
    return calls


def loader(folder, context=2**15, memory=1 << 30):
    planner = MediaPlanner(open_model(str(folder)), context, MediaSettings(), LimitSettings())
    budget = MemoryBudget(memory)

    async def load(*files, salt=""):
        parts = [request.Image(file, "high", "at") for file in files]
        options = request.Options(cache_salt=salt)
        return await planner.load(parts, options, Group(b"", b"", 16, context), Account(budget))

    load.budget = budget
    return load


@pytest.mark.parametrize("family", ["qwen2_vl", "llava_onevision", "gemma4", "minicpmv4_6"])
async def test_each_family_has_its_pages_drawn_at_the_size_that_it_uses(tmp_path, family, drawn):
    folder = families.MAKERS[family](tmp_path)
    load = loader(folder)
    data = pdf_file([text_page("One")] * 2)
    media = await load(data)
    size = drawn[0][1]
    assert size[0] / size[1] == pytest.approx(612 / 792, rel=0.03)
    assert max(size) == pytest.approx(max(media.sizes[0]), rel=0.2)
    same = file_of(Image.frombytes("RGB", size, pdf.render(data, 0, size, None, lambda _: None)))
    assert [i.units for i in media.items] == [i.units for i in (await load(same, same)).items]


async def test_a_second_question_starts_no_process(tiny_vlm, monkeypatch):
    load, data = loader(tiny_vlm), pdf_file([text_page("One"), text_page("Two")])
    first = await load(data)
    monkeypatch.setattr(pdf, "run_child", lambda *_: 1 / 0)
    again = await load(data)
    assert again.items == first.items and again.items[0].units != again.items[1].units
    assert all([(await unit.pixels()).size for unit in again.units.values()])
    with pytest.raises(ZeroDivisionError):
        await load(data, salt="another tenant")


async def test_drawing_stops_where_the_context_ends(tiny_vlm, drawn):
    with pytest.raises(ContextExceeded, match="has 100 pages"):
        await loader(tiny_vlm, context=100)(pdf_file([text_page("One")] * 100))
    assert 0 < len(drawn) < 12


async def test_a_page_that_outgrows_its_loan_starts_over_or_is_refused(tiny_vlm, drawn):
    data = pdf_file([LARGE])
    assert (await loader(tiny_vlm)(data)).items and len(drawn) > 1
    with pytest.raises(TooLarge, match="--request-memory-bytes"):
        await loader(tiny_vlm, memory=100 * MIB)(data)


def test_a_page_has_limits_of_time_and_memory(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InvalidRequest, match="than 60 MiB"):
        patch.setattr(pdf, "MEMORY_LIMIT_BYTES", 60 * MIB)
        shown(pdf_file([LARGE]))
    monkeypatch.setattr(pdf, "CPU_LIMIT_S", 1)
    with pytest.raises(InvalidRequest, match=r"Page 1 .* more than 1 seconds"):
        shown(pdf_file([ENDLESS]))


@pytest.mark.parametrize("end", ["the client leaves", "the renderer is killed"])
async def test_a_page_that_is_cut_short_leaves_nothing(tiny_vlm, drawn, end):
    def renderers():
        return set(psutil.Process().children()) - others

    others, load = set(psutil.Process().children()), loader(tiny_vlm)
    loading = asyncio.create_task(load(pdf_file([ENDLESS])))
    while not (drawn and renderers()):
        await asyncio.sleep(0.01)
    if end == "the client leaves":
        loading.cancel()
    else:
        renderers().pop().send_signal(signal.SIGKILL)
    with pytest.raises(asyncio.CancelledError if end == "the client leaves" else Overloaded):
        await loading
    async with asyncio.timeout(20):
        while renderers() or load.budget.used:
            await asyncio.sleep(0.01)
