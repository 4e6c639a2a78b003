"""Media is charged to the gateway's budget before its memory is spent."""

import asyncio
import gzip
import io
import multiprocessing
import re
import struct
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from threading import Event

import av
import numpy as np
import pytest
from PIL import Image

from epd import host
from epd.errors import Overloaded
from epd.models.layout import Preprocessing
from epd.models.registry import open_model
from epd.status import TooLarge
from epd_gateway.budget import Account, MemoryBudget
from epd_gateway.media import pixel_cache
from epd_gateway.media.containers import declared_samples
from epd_gateway.media.loans import Loan, Shortfall, run_on_loan
from epd_gateway.media.pixel_cache import PixelCache
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.units import MediaFile, UnitCutter
from tests.gateway.media import profiles
from tests.gateway.media.pictures import FORMATS, data_url, encode, noise, png_chunk, raw_png
from tests.gateway.media.server import FileServer
from tests.gateway.media.test_videos import remuxed
from tests.support import families
from tests.support.clips import footage, video_file

MIB = 1 << 20


def file_of(data, kind="image", **options):
    return MediaFile(data, kind, Preprocessing(2**16, **options), "", b"", 2**16)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return families.qwen2_vl(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def cutter(qwen):
    return UnitCutter(open_model(str(qwen)).vision, MediaSettings())


@pytest.fixture
def urls_of(tmp_path):
    """Every way to send the same bytes."""
    with FileServer() as server:

        def urls(data):
            (tmp_path / "file").write_bytes(data)
            packed = server.add(
                "/packed", gzip.compress(data), headers={"Content-Encoding": "gzip"}
            )
            return data_url(data), (tmp_path / "file").as_uri(), server.add("/plain", data), packed

        yield urls


async def test_a_files_bytes_are_held_whatever_its_source(make_sources, urls_of, tmp_path):
    sources = make_sources(allowed_media_domains=("127.0.0.1",), allowed_local_media_path=tmp_path)
    for url in urls_of(bytes(5 * MIB)):
        budget = MemoryBudget(16 * MIB)
        first, second = Account(budget), Account(budget)
        assert await sources.read(url, account=first) == bytes(5 * MIB)
        assert budget.used == first.held == 5 * MIB
        with pytest.raises(Overloaded, match="--request-memory-bytes"):
            await sources.read(url, account=second)
        with pytest.raises(TooLarge, match=r"--request-memory-bytes.*the media file"):
            await sources.read(url, account=Account(MemoryBudget(12 * MIB)))


async def test_work_starts_over_with_what_it_needs_and_keeps_it_until_its_thread_ends(budget):
    loans, proceed = [], Event()

    def work(loan):
        loans.append(loan)
        loan.need(9 * MIB)
        proceed.wait()

    with ThreadPoolExecutor(1) as threads:
        task = asyncio.create_task(run_on_loan(work, MIB, "work", budget, threads))
        while len(loans) < 2:
            await asyncio.sleep(0.001)
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0.01)
        seen = [loan.amount for loan in loans], loans[1].abandoned.is_set(), budget.used
        proceed.set()
        await asyncio.wait([task])
    assert seen == ([MIB, 9 * MIB], True, 9 * MIB)
    assert task.cancelled() and budget.used == 0


async def test_a_picture_that_can_never_fit_is_refused_undecoded(cutter):
    headers_only = raw_png(8000, 8000, 8, 2, [])
    with pytest.raises(TooLarge, match=r"--request-memory-bytes.*the decoded image"):
        await cutter.describe(file_of(headers_only), MemoryBudget(400 * MIB))


async def test_pictures_that_fit_one_at_a_time_all_get_their_turn(cutter):
    files = [file_of(encode(Image.new("L", (2000, 1500), level))) for level in range(6)]
    levels, budget = [], MemoryBudget(64 * MIB, lambda _: levels.append(budget.used))
    items = await asyncio.gather(*(cutter.describe(file, budget) for file in files))
    assert len({item.units for item in items}) == 6
    assert 16 * MIB < max(levels) <= 32 * MIB and budget.used == 0


@pytest.mark.parametrize("codec", ["libx264", "libvpx-vp9", "libsvtav1", "mjpeg"])
def test_frames_larger_than_the_loan_was_made_for_are_not_taken_for_damage(cutter, codec):
    file = file_of(growing((64, 64), (1920, 1080), codec=codec), "video")
    with pytest.raises(Shortfall):
        cutter._cut(b"", file, Loan(24 * MIB))
    item = asyncio.run(cutter.describe(file, MemoryBudget(1 << 30)))
    assert item.units == cutter._cut(b"", file, Loan())[0].units
    assert len(set(item.units)) == 2


async def test_the_index_of_an_mp4_is_charged_before_ffmpeg_builds_it(cutter, monkeypatch):
    data = bytearray(video_file([noise()]))
    struct.pack_into(">2I", data, data.index(b"stsz") + 8, 1, 20_000_000)  # of one byte each
    monkeypatch.setattr(av, "open", lambda *_, **__: pytest.fail("it was opened"))
    with pytest.raises(TooLarge, match="the decoded video"):
        await cutter.describe(file_of(bytes(data), "video"), MemoryBudget(400 * MIB))


def test_plain_sound_adds_nothing_to_the_index():
    with av.open(buffer := io.BytesIO(), "w", format="mov") as file:
        video, sound = file.add_stream("mjpeg", 1, pix_fmt="yuvj420p"), file.add_stream("pcm_s16le")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 96_000), "int16"), "s16")
        silence.rate = 48_000
        file.mux([*video.encode(av.VideoFrame.from_image(noise())), *sound.encode(silence)])
    assert declared_samples(buffer.getvalue()) == 1
    assert declared_samples(video_file([noise()] * 5, movflags="frag_every_frame")) == 5


def growing(*sizes, codec):
    """Two frames of each size, in a file whose headers know only the first."""
    frames = [[noise(16, 12, seed).resize(size)] * 2 for seed, size in enumerate(sizes)]
    if codec == "libx264":
        return b"".join(video_file(each, 1, "mpegts", codec) for each in frames)
    first, later = (video_file(each, 1, "matroska", codec) for each in frames)
    with av.open(io.BytesIO(later)) as source:
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets:
            packet.pts = packet.dts = packet.pts + 2000
        return remuxed(first, "matroska", lambda own: own + packets)


async def test_what_the_cache_cannot_hold_is_held_in_the_budget_for_a_while(budget, monkeypatch):
    monkeypatch.setattr(pixel_cache, "_FIRST_CALL_S", 0)
    cache, units = PixelCache(100), [np.zeros(101, "uint8")]
    cache.put(b"large", units, budget)
    assert cache.get(b"large") is units and budget.used == 101
    with cache.keeping(b"large"):
        await asyncio.sleep(0.001)
        assert cache.get(b"large") is units
    assert cache.get(b"large") is None and budget.used == 0


async def test_with_no_room_to_hold_its_pixels_a_clip_is_cut_again(qwen):
    cutter = UnitCutter(open_model(str(qwen)).vision, MediaSettings(pixel_cache_bytes=0))
    budget, file = MemoryBudget(64 * MIB), file_of(video_file(footage(0).frames), "video")
    item = await cutter.describe(file, budget)
    with cutter.keep_pixels(item):
        roomy = await cutter.pixels(file, item, 1, budget)
    while budget.used < budget.most_lent:
        Account(budget).take(budget.capacity // 256, "other requests")
    with cutter.keep_pixels(item):
        assert np.array_equal(await cutter.pixels(file, item, 1, budget), roomy)
        assert budget.used == budget.most_lent


def _resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def _spent_and_lent(folder, file):
    """In a process whose allocator is set as a gateway's is."""
    host.return_large_buffers()
    cutter, amount = UnitCutter(open_model(str(folder)).vision, MediaSettings()), 0
    while True:
        host.return_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _resident("RssAnon") + _resident("RssFile")
        files_before = _resident("RssFile")
        try:
            cutter._cut(b"", file, Loan(amount))
            code = _resident("RssFile") - files_before
            return _resident("VmHWM") - before - code, amount
        except Shortfall as shortfall:
            amount = shortfall.amount


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_cut_spends_no_more_than_its_loan(qwen, tmp_path_factory):
    photo = noise().resize((2000, 1500))
    plain, clear = encode(noise()), photo.convert("RGBA")
    orientations = b"II*\0" + struct.pack("<IHHHIII", 8, 1, 274, 3, 500_000, 26, 0)
    pictures = {
        **{format: encode(photo, format) for format in FORMATS if format not in ("WEBP", "HEIF")},
        "WebP": encode(clear, "WEBP", method=0, quality=0),
        "HEIC": encode(photo.resize((1600, 1200), Image.Resampling.NEAREST), "HEIF"),
        "no end": encode(photo, "JPEG", progressive=True)[:-2],
        "stretched": encode(photo, "JPEG", dpi=(200, 100)),
        "alpha and profile": encode(clear, icc_profile=profiles.display_p3()),
        "floats": encode(photo.convert("F"), "TIFF"),
        "EXIF": plain[:33] + png_chunk(b"eXIf", orientations + b"ab" * 500_000) + plain[33:],
        "chunks": plain[:33] + png_chunk(b"abCd", b"") * 100_000 + plain[33:],
    }
    cases = {name: (qwen, file_of(data)) for name, data in pictures.items()}
    clip = video_file([photo.resize((1280, 720))] * 6, 1, "mp4", "libx264")
    files = {
        "tall": file_of(encode(Image.new("L", (1, 2_000_000)))),
        "wide": file_of(encode(Image.new("L", (2_000_000, 1)))),
        "photo": file_of(pictures["JPEG"]),
        "low": file_of(pictures["JPEG"], detail="low"),
        "clip": file_of(clip, "video"),
        "list": file_of((pictures["JPEG"], pictures["stretched"]), "video"),
    }
    cases |= {name: (qwen, file) for name, file in files.items()}
    for family in ("smolvlm", "llava_onevision", "gemma4", "minicpmv4_6"):
        folder = families.MAKERS[family](tmp_path_factory.mktemp(family))
        cases |= {f"{family} {name}": (folder, files[name]) for name in ("tall", "photo", "low")}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for name, case in cases.items():
            spent, lent = process.submit(_spent_and_lent, *case).result()
            assert 4 * MIB < spent <= lent, name
