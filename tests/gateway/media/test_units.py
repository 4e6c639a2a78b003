"""Callers share the cutting of one file."""

import asyncio
import math
from threading import Event

import pytest

from epd.errors import InvalidRequest
from epd.keys import unit_key
from epd.models.layout import Preprocessing
from epd.models.registry import open_model
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.units import MediaFile, UnitCutter
from epd_gateway.media.videos import Video
from tests.support import families
from tests.support.clips import footage, video_file
from tests.support.requests import file_of, picture


@pytest.mark.parametrize("leavers", [1, 2])
async def test_the_work_is_abandoned_only_by_its_last_waiter(tiny_vlm, leavers, budget):
    cutter = UnitCutter(open_model(str(tiny_vlm)).vision, MediaSettings())
    cut, proceed, signals = cutter._cut, Event(), []

    def held_cut(key, file, loan):
        signals.append(loan.abandoned)
        proceed.wait()
        return cut(key, file, loan)

    cutter._cut = held_cut
    file = MediaFile(file_of(picture(0)), "image", Preprocessing(2048), "", b"", 2048)
    waiters = [asyncio.create_task(cutter._cut_once(b"key", file, budget)) for _ in range(2)]
    while not signals:
        await asyncio.sleep(0.001)
    for waiter in waiters[:leavers]:
        waiter.cancel()
    await asyncio.wait(waiters[:leavers])
    await asyncio.sleep(0)
    abandoned = [signal.is_set() for signal in signals]
    proceed.set()

    assert abandoned == [leavers == 2]
    item = (await waiters[1])[0] if leavers == 1 else await cutter.describe(file, budget)
    assert len(item.units) == 9


async def test_clips_that_evict_each_other_are_each_cut_once_more_for_all_their_units(
    tmp_path, budget
):
    vision = open_model(str(families.qwen2_vl(tmp_path))).vision
    cutter, cuts = UnitCutter(vision, MediaSettings(pixel_cache_bytes=0)), []
    cut = cutter._cut
    cutter._cut = lambda key, *rest: cuts.append(key) or cut(key, *rest)
    clips = [video_file(footage(seed, frames=40).frames, fps=2) for seed in range(2)]
    files = [MediaFile(clip, "video", Preprocessing(2048), "", b"", 2048) for clip in clips]
    items = [await cutter.describe(file, budget) for file in files]
    assert [len(item.units) for item in items] == [20, 20]

    with cutter.keep_pixels(items[0]), cutter.keep_pixels(items[1]):
        for index in range(20):
            for file, item in zip(files, items, strict=True):
                pixels = await cutter.pixels(file, item, index, budget)
                assert (
                    unit_key(b"", "", pixels.shape, pixels.data.cast("B")) == item.units[index].key
                )
        assert budget.used == sum(math.prod(shape) for item in items for shape in item.shapes)
    assert [cuts.count(item.key) for item in items] == [2, 2]
    assert budget.used == 0


async def test_a_clip_that_fits_no_worker_is_refused_before_it_is_decoded(
    tmp_path, monkeypatch, budget
):
    cutter = UnitCutter(open_model(str(families.qwen2_vl(tmp_path))).vision, MediaSettings())
    clip = video_file(footage(0, frames=40).frames, fps=2)
    monkeypatch.setattr(Video, "frames", lambda *_: pytest.fail("it was decoded"))
    with pytest.raises(InvalidRequest, match=r"is 16 tokens.*\(the workers' --max-model-len"):
        await cutter.describe(MediaFile(clip, "video", Preprocessing(2048), "", b"", 16), budget)
