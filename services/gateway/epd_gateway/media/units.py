"""Cuts media into units off the event loop, and remembers how, so that a repeat costs a hash."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from threading import Event

from cachetools import LRUCache

from epd import host, keys
from epd.errors import InvalidRequest
from epd.models.family import Vision
from epd.models.layout import MediaLayout, Pixels, Preprocessing, UnitShape
from epd.plan import Unit
from epd.single_flight import SingleFlight
from epd_gateway.media.images import decode_image
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.videos import FewerFrames, Video

_MEMO_UNITS = 1 << 16


@dataclass(frozen=True)
class MediaFile:
    """A media file, and all else that its units depend on."""

    data: bytes
    kind: str  # "image" or "video"
    options: Preprocessing
    cache_salt: str
    fingerprint: bytes
    max_model_len: int  # of the workers: a longer video is refused, but none is changed by it


@dataclass(frozen=True)
class Item:
    key: bytes
    layout: MediaLayout
    units: tuple[Unit, ...]
    shapes: tuple[UnitShape, ...]


_Cut = tuple[Item, Sequence[Pixels]]


class UnitCutter:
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
        self._cuts = SingleFlight[tuple[bytes, int], _Cut]()

    async def describe(self, file: MediaFile) -> Item:
        options = f"{file.kind} {file.options}"
        fields = (file.data, options, file.cache_salt, file.fingerprint)
        key = await asyncio.to_thread(keys.digest, "media", *fields)
        return self._items.get(key) or (await self._cut_once(key, file))[0]

    async def pixels(self, file: MediaFile, item: Item, index: int) -> Pixels:
        return (self._pixels.get(item.key) or (await self._cut_once(item.key, file))[1])[index]

    def keep_pixels(self, file: MediaFile, item: Item) -> AbstractContextManager[None]:
        """Within this, `item` is cut again at most once, however the budget turns over."""
        return self._cuts.hold((item.key, file.max_model_len))

    def clear(self) -> None:
        self._items.clear()
        self._pixels.clear()

    async def _cut_once(self, key: bytes, file: MediaFile) -> _Cut:
        """The work is shared by all who wait for it, and stops when the last of them leaves."""
        cut = partial(self._cut_in_thread, key, file)
        return await self._cuts.run((key, file.max_model_len), cut)

    async def _cut_in_thread(self, key: bytes, file: MediaFile) -> _Cut:
        loop, threads, abandoned = asyncio.get_running_loop(), self._threads[file.kind], Event()
        try:
            cut = await loop.run_in_executor(threads, self._cut, key, file, abandoned)
        finally:
            abandoned.set()
        self._items[key], self._pixels[key] = cut
        return cut

    def _cut(self, key: bytes, file: MediaFile, abandoned: Event) -> _Cut:
        if file.kind == "video":
            video = Video(file.data, self._settings, abandoned)
            layout, pixels = self._cut_video(video, file)
        else:
            image = decode_image(file.data, self._settings.max_image_pixels)
            layout, pixels = self._vision.cut(image, file.options)
        units = tuple(
            Unit(
                keys.unit_key(file.fingerprint, file.cache_salt, p.shape, p.reshape(-1).data),
                self._vision.rows(p.shape),
            )
            for p in pixels
        )
        return Item(key, layout, units, tuple(p.shape for p in pixels)), pixels

    def _cut_video(self, video: Video, file: MediaFile) -> tuple[MediaLayout, list[Pixels]]:
        """Holds one frame at full size, and no more resized ones than fit in a prompt."""
        cut = self._vision.cut_video(video.clip, file.options)
        numbers = {number for unit in cut.units for number in unit}
        if cut.layout.media_tokens >= file.max_model_len:
            whose = "the workers' " if file.max_model_len < file.options.context_tokens else ""
            raise InvalidRequest(
                f"{len(numbers)} frames are {cut.layout.media_tokens} tokens, and the maximum "
                f"context length is {file.max_model_len} tokens ({whose}--max-model-len); "
                "ask for fewer frames or pixels in mm_processor_kwargs"
            )
        try:
            return cut.layout, cut.pixels(video.frames(numbers))
        except FewerFrames:
            return self._cut_video(video, file)
