"""Cuts media into units off the event loop, and remembers how, so that a repeat costs a hash."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from cachetools import LRUCache

from epd import host, keys
from epd.models.family import Vision
from epd.models.layout import MediaLayout, Pixels, Preprocessing, Size, UnitShape
from epd.plan import Unit
from epd.single_flight import SingleFlight
from epd.status import ContextExceeded
from epd_gateway.budget import MemoryBudget
from epd_gateway.media.data_urls import Content
from epd_gateway.media.footprint import picture_bytes
from epd_gateway.media.frame_lists import DEFAULT_FPS, FrameList
from epd_gateway.media.images import decode_image
from epd_gateway.media.loans import Loan, run_on_loan
from epd_gateway.media.pages import Contents, Page, list_pages, page_picture
from epd_gateway.media.pixel_cache import PixelCache
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.videos import StartOver, Video

T = TypeVar("T")

_MEMO_BYTES = 32 << 20
_CONTENTS_MEMO_PAGES = 1 << 15
_PAGES_PER_ENTRY = 4  # what a document costs there besides its pages
_MEMO_BYTES_PER_UNIT = 768
# A video starts over at a greater cost than a picture, whose header alone was read.
_FIRST_LOAN_BYTES = {"image": 8 << 20, "document": 8 << 20, "video": 32 << 20}


@dataclass(frozen=True)
class MediaFile:
    """A media file, and all else that its units depend on."""

    data: Content
    kind: str  # "image" or "video"
    options: Preprocessing
    cache_salt: str
    fingerprint: bytes
    max_model_len: int  # of the workers: a longer video is refused, but none is changed by it
    page: Page | None = None  # which picture, if the file is a document

    def key(self) -> bytes:
        if page := self.page:
            how = f"{page.index} {self.options}"
            return keys.digest("page", page.document, how, self.cache_salt, self.fingerprint)
        kind, files = (
            (self.kind, [self.data]) if isinstance(self.data, bytes) else ("list", self.data)
        )
        how = f"{kind} {self.options}"
        return keys.digest("media", *files, how, self.cache_salt, self.fingerprint)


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
        # Apart, so that no picture waits for a long video or document.
        count = min(host.cores(), 16)
        self._threads = {kind: ThreadPoolExecutor(count, kind) for kind in _FIRST_LOAN_BYTES}
        # So that none waits long with a loan.
        self._turns = {kind: asyncio.Semaphore(count) for kind in ("document", "video")}
        self._contents = LRUCache[bytes, Contents](_CONTENTS_MEMO_PAGES, _memo_pages)
        self._listings = SingleFlight[bytes, Contents]()
        self._items = LRUCache[bytes, Item](_MEMO_BYTES, _memo_bytes)
        self._pixels = PixelCache(settings.pixel_cache_bytes)
        self._cuts = SingleFlight[tuple[bytes, int], _Cut]()

    async def contents(
        self, data: bytes, cache_salt: str, budget: MemoryBudget
    ) -> tuple[bytes, Contents]:
        """A document's digest, and its pages."""
        key = await asyncio.to_thread(keys.digest, "document", data, cache_salt)
        if (contents := self._contents.get(key)) is None:
            listing = partial(self._run, partial(list_pages, data), "document", budget)
            contents = self._contents[key] = await self._listings.run(key, listing)
        return key, contents

    async def describe(self, file: MediaFile, budget: MemoryBudget) -> Item:
        key = await asyncio.to_thread(file.key)
        return self._items.get(key) or (await self._cut_once(key, file, budget))[0]

    async def pixels(self, file: MediaFile, item: Item, index: int, budget: MemoryBudget) -> Pixels:
        units = self._pixels.get(item.key) or (await self._cut_once(item.key, file, budget))[1]
        return units[index]

    def keep_pixels(self, item: Item) -> contextlib.AbstractContextManager[None]:
        """Within this, `item` is cut again at most once, if the gateway has room to hold it."""
        return self._pixels.keeping(item.key)

    def clear(self) -> None:
        self._contents.clear()
        self._items.clear()
        self._pixels.clear()

    async def _cut_once(self, key: bytes, file: MediaFile, budget: MemoryBudget) -> _Cut:
        """The work is shared by all who wait for it, and stops when the last of them leaves."""
        cut = partial(self._cut_in_thread, key, file, budget)
        return await self._cuts.run((key, file.max_model_len), cut)

    async def _cut_in_thread(self, key: bytes, file: MediaFile, budget: MemoryBudget) -> _Cut:
        kind = "document" if file.page else file.kind
        cut = await self._run(partial(self._cut, key, file), kind, budget)
        self._items[key] = cut[0]
        self._pixels.put(key, cut[1], budget)
        return cut

    async def _run(self, work: Callable[[Loan], T], kind: str, budget: MemoryBudget) -> T:
        first, what = min(_FIRST_LOAN_BYTES[kind], budget.most_lent), f"the decoded {kind}"
        async with self._turns.get(kind, contextlib.nullcontext()):
            return await run_on_loan(work, first, what, budget, self._threads[kind])

    def _cut(self, key: bytes, file: MediaFile, loan: Loan) -> _Cut:
        layout, pixels = (self._cut_video if file.kind == "video" else self._cut_image)(file, loan)
        units = tuple(
            Unit(
                keys.unit_key(file.fingerprint, file.cache_salt, p.shape, p.reshape(-1).data),
                self._vision.rows(p.shape),
            )
            for p in pixels
        )
        return Item(key, layout, units, tuple(p.shape for p in pixels)), pixels

    def _cut_image(self, file: MediaFile, loan: Loan) -> tuple[MediaLayout, list[Pixels]]:
        def reserve(decoding_bytes: int, size: Size | None) -> None:
            cutting_bytes = size and picture_bytes(size) + self._vision.cut_bytes(
                size, file.options
            )
            loan.need(max(decoding_bytes, cutting_bytes or 0))

        assert isinstance(file.data, bytes)
        if file.page:
            size_used = partial(self._vision.picture_size, options=file.options)
            image = page_picture(file.data, file.page, size_used, self._settings, reserve)
        else:
            image = decode_image(file.data, self._settings.max_image_pixels, reserve)
        return self._vision.cut(image, file.options)

    def _cut_video(self, file: MediaFile, loan: Loan) -> tuple[MediaLayout, list[Pixels]]:
        """Holds one frame at full size, and no more resized ones than fit in a prompt."""
        video, options = self._open_video(file, loan)
        while True:
            cut = self._vision.cut_video(video.clip, options)
            numbers = {number for unit in cut.units for number in unit}
            if cut.layout.media_tokens >= file.max_model_len:
                whose = "the workers' " if file.max_model_len < options.context_tokens else ""
                raise ContextExceeded.of(
                    file.max_model_len,
                    f"{len(numbers)} frames are {cut.layout.media_tokens} tokens "
                    f"({whose}--max-model-len); "
                    "ask for fewer frames or pixels in mm_processor_kwargs",
                )
            with contextlib.suppress(StartOver):
                return cut.layout, cut.pixels(video.frames(numbers, cut.peak_bytes(video.clip)))

    def _open_video(self, file: MediaFile, loan: Loan) -> tuple[Video | FrameList, Preprocessing]:
        """As in vLLM, `fps` is a list's own rate, and is what a file is sampled at in any case."""
        options = file.options
        if isinstance(file.data, tuple):
            frames = FrameList(file.data, options.fps or DEFAULT_FPS, self._settings, loan)
            return frames, replace(options, do_sample_frames=bool(options.do_sample_frames))
        video = Video(file.data, self._settings, loan)
        return video, replace(options, do_sample_frames=True) if options.fps else options


def _memo_pages(contents: Contents) -> int:
    return min(len(contents) + _PAGES_PER_ENTRY, _CONTENTS_MEMO_PAGES)


def _memo_bytes(item: Item) -> int:
    return min(len(item.layout.text) + _MEMO_BYTES_PER_UNIT * len(item.units), _MEMO_BYTES)
