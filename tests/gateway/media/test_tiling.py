"""Callers share the cutting of one file."""

import asyncio
from threading import Event

import pytest

from epd.models.layout import Preprocessing
from epd.models.registry import open_model
from epd_gateway.media.settings import MediaSettings
from epd_gateway.tiling import Source, Tiler
from tests.support.requests import file_of, picture


@pytest.mark.parametrize("leavers", [1, 2])
async def test_the_work_is_abandoned_only_by_its_last_waiter(tiny_vlm, leavers):
    tiler = Tiler(open_model(str(tiny_vlm)).vision, MediaSettings())
    cut, proceed, signals = tiler._cut, Event(), []

    def held_cut(key, source, abandoned):
        signals.append(abandoned)
        proceed.wait()
        return cut(key, source, abandoned)

    tiler._cut = held_cut
    source = Source(file_of(picture(0)), "image", Preprocessing(2048), "", b"")
    waiters = [asyncio.create_task(tiler._cut_once(b"key", source)) for _ in range(2)]
    while not signals:
        await asyncio.sleep(0.001)
    for waiter in waiters[:leavers]:
        waiter.cancel()
    await asyncio.wait(waiters[:leavers])
    abandoned = [signal.is_set() for signal in signals]
    proceed.set()

    assert abandoned == [leavers == 2]
    item = (await waiters[1])[0] if leavers == 1 else await tiler.describe(source)
    assert len(item.units) == 9
