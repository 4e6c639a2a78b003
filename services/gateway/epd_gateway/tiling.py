"""Cuts media into units off the event loop, and remembers how, so that a repeat costs a hash."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event

import numpy as np
from cachetools import LRUCache

from epd import host, keys
from epd.errors import InvalidRequest
from epd.models.family import Vision
from epd.models.layout import MediaLayout, Pixels, Preprocessing, UnitShape
from epd.plan import Unit
from epd_gateway.media.images import decode_image
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.videos import FewerFrames, Video

_MEMO_UNITS = 1 << 16


@dataclass(frozen=True)
class Source:
    """A media file, and all else that its units depend on."""

    data: bytes
    kind: str  # "image" or "video"
    options: Preprocessing
    cache_salt: str
    fingerprint: bytes


@dataclass(frozen=True)
class Item:
    key: bytes
    layout: MediaLayout
    units: tuple[Unit, ...]
    shapes: tuple[UnitShape, ...]


_Cut = tuple[Item, Sequence[Pixels]]


@dataclass
class _Flight:
    cut: asyncio.Future[_Cut]
    abandoned: Event
    waiters: int = 0


class Tiler:
    """Pixels are kept within a budget. Those that an encoder asks for later are cut again."""

    def __init__(self, vision: Vision, settings: MediaSettings) -> None:
        self._vision = vision
        self._settings = settings
        # Apart, so that no picture waits for a long video.
        self._threads = {
            kind: ThreadPoolExecutor(min(host.cores(), 16), kind) for kind in ("image", "video")
        }
        self._items = LRUCache[bytes, Item](_MEMO_UNITS, lambda item: len(item.units))
        # An item that is over the budget counts as all of it, so that it is kept while in use.
        budget = max(settings.pixel_cache_bytes, 1)
        self._pixels = LRUCache[bytes, Sequence[Pixels]](
            budget, lambda units: min(sum(unit.nbytes for unit in units), budget)
        )
        self._cutting: dict[bytes, _Flight] = {}

    async def describe(self, source: Source) -> Item:
        options = f"{source.kind} {source.options}"
        fields = (source.data, options, source.cache_salt, source.fingerprint)
        key = await asyncio.to_thread(keys.digest, "media", *fields)
        return self._items.get(key) or (await self._cut_once(key, source))[0]

    async def pixels(self, source: Source, item: Item, index: int) -> Pixels:
        return (self._pixels.get(item.key) or (await self._cut_once(item.key, source))[1])[index]

    def clear(self) -> None:
        self._items.clear()
        self._pixels.clear()

    async def _cut_once(self, key: bytes, source: Source) -> _Cut:
        """The work is shared by all who wait for it, and stops when the last of them leaves."""
        if (flight := self._cutting.get(key)) is None:
            loop, abandoned = asyncio.get_running_loop(), Event()
            cut = loop.run_in_executor(
                self._threads[source.kind], self._cut, key, source, abandoned
            )
            flight = self._cutting[key] = _Flight(cut, abandoned)
        flight.waiters += 1
        try:
            self._items[key], self._pixels[key] = await asyncio.shield(flight.cut)
            return flight.cut.result()
        finally:
            flight.waiters -= 1
            if flight.waiters == 0:
                del self._cutting[key]
                flight.cut.cancel()
                flight.abandoned.set()

    def _cut(self, key: bytes, source: Source, abandoned: Event) -> _Cut:
        if source.kind == "video":
            video = Video(source.data, self._settings, abandoned)
            layout, pixels = self._cut_video(video, source.options)
        else:
            image = decode_image(source.data, self._settings.max_image_pixels)
            layout, pixels = self._vision.cut(image, source.options)
        units = tuple(
            Unit(
                keys.unit_key(source.fingerprint, source.cache_salt, p.shape, p.reshape(-1).data),
                self._vision.rows(p.shape),
            )
            for p in pixels
        )
        return Item(key, layout, units, tuple(p.shape for p in pixels)), pixels

    def _cut_video(self, video: Video, options: Preprocessing) -> tuple[MediaLayout, list[Pixels]]:
        """Holds one frame at full size, and no more resized ones than fit in a prompt."""
        cut = self._vision.cut_video(video.clip, options)
        numbers = {number for unit in cut.units for number in unit}
        if cut.layout.media_tokens >= options.context_tokens:
            raise InvalidRequest(
                f"{len(numbers)} frames are {cut.layout.media_tokens} tokens, and the maximum "
                f"context length is {options.context_tokens} tokens (--max-model-len); "
                "ask for fewer frames or pixels in mm_processor_kwargs"
            )
        try:
            frames = {n: np.asarray(cut.resize(frame)) for n, frame in video.frames(numbers)}
        except FewerFrames:
            return self._cut_video(video, options)
        return cut.layout, [np.stack([frames[number] for number in unit]) for unit in cut.units]
