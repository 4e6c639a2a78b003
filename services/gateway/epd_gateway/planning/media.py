"""The media half of a plan: loads a request's files and cuts them into units."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from epd.documents.pages import is_document
from epd.errors import InvalidRequest
from epd.models.family import Model
from epd.models.layout import Pixels, Preprocessing, UnitShape
from epd.tasks import task_group
from epd_gateway.budget import Account
from epd_gateway.media.data_urls import Content, size_of
from epd_gateway.media.options import PAGES, ProcessorOptions
from epd_gateway.media.pages import Page, Selection
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.sources import MediaSources
from epd_gateway.media.units import Item, MediaFile, UnitCutter
from epd_gateway.planning import files
from epd_gateway.planning.group import Group
from epd_gateway.planning.tally import Tally
from epd_gateway.request import Image, Media, Message, Options, Request
from epd_gateway.settings import LimitSettings

T = TypeVar("T")

_PARALLEL_ITEMS = 4


@dataclass(frozen=True)
class UnitSource:
    shape: UnitShape
    pixels: Callable[[], Awaitable[Pixels]]
    keep_pixels: Callable[[], AbstractContextManager[None]]
    """For as long as `pixels` may be called. A file's units then share one decoding of it."""


@dataclass(frozen=True)
class LoadedMedia:
    items: Sequence[Item]
    units: Mapping[bytes, UnitSource]
    counts: Sequence[int]  # of each part's items: a document has one for each page

    def with_pages(self, messages: Sequence[Message]) -> list[Message]:
        """For the chat template, to which each page of a document is a picture of its own."""
        counts = iter(self.counts)

        def repeated(part: str | Media) -> list[str | Media]:
            return [part] * (1 if isinstance(part, str) else next(counts))

        return [replace(m, parts=tuple(chain(*map(repeated, m.parts)))) for m in messages]

    @property
    def texts(self) -> list[str]:
        """What takes the place of each item's placeholder."""
        return [item.layout.text for item in self.items]

    @property
    def sizes(self) -> list[tuple[int, int]]:
        return [item.layout.size for item in self.items]


class MediaPlanner:
    def __init__(
        self, model: Model, max_model_len: int, media: MediaSettings, limits: LimitSettings
    ) -> None:
        """Media is sized for `max_model_len`, the gateway's own, whichever workers there are."""
        self._model = model
        self._max_model_len = max_model_len
        self._sources = MediaSources(media)
        self._item_limits = media.item_limits()
        self._options = ProcessorOptions(model.vision, media)
        self._settings = media
        self._max_media_bytes = limits.max_body_bytes
        self._cutter = UnitCutter(model.vision, media) if model.vision else None

    async def with_files_read(self, request: Request, account: Account) -> Request:
        return await files.with_files_read(request, self._sources, self._max_media_bytes, account)

    def parts_of(self, request: Request) -> list[Media]:
        messages = () if isinstance(request.prompt, str) else request.prompt
        parts = [part for m in messages for part in m.parts if not isinstance(part, str)]
        for kind in ("image", "video"):
            if not (items := [part for part in parts if _kind(part) == kind]):
                continue
            if self._model.vision is None:
                raise InvalidRequest("this model reads text only", items[0].param)
            if kind not in self._model.vision.placeholders:
                raise InvalidRequest(f"this model takes no {kind}", items[0].param)
            if len(items) > self._item_limits[kind]:
                raise InvalidRequest(
                    f"{len(items)} {kind}s are more than the limit of {self._item_limits[kind]} "
                    "(--limit-mm-per-prompt)",
                    "messages",
                )
        return parts

    def reset(self) -> None:
        if self._cutter:
            self._cutter.clear()

    async def close(self) -> None:
        await self._sources.aclose()

    async def load(
        self, parts: Sequence[Media], options: Options, group: Group, account: Account
    ) -> LoadedMedia:
        """Stops as soon as the items so far are too many bytes, pages or tokens."""
        fields = self._options.resolve(options.mm_processor_kwargs, options.media_io_kwargs)
        if not (cutter := self._cutter):
            return LoadedMedia([], {}, [])
        budget, salt = account.budget, options.cache_salt
        tally = Tally(self._settings, self._max_media_bytes, group, parts)
        turn = asyncio.Semaphore(_PARALLEL_ITEMS)

        async def load(part: Media) -> list[tuple[MediaFile, Item]]:
            own = self._options.resolve_part(fields, part.kwargs, part.param, _kind(part))
            selection = own.pop(PAGES, Selection())
            pages: Sequence[Page | None] = [None]
            async with turn:
                with _located(part):
                    data = await self._read(part, account)
                    tally.add_bytes(size_of(data))
                    if isinstance(part, Image) and isinstance(data, bytes) and is_document(data):
                        digest, contents = await cutter.contents(data, salt, budget)
                        runs = selection.indexes(len(contents))
                        tally.add_pages(sum(map(len, runs)))
                        pages = [Page(digest, contents, index) for index in chain(*runs)]
                how = self._preprocessing(part, own, tally.images)
                file = MediaFile(data, _kind(part), how, salt, group.vision, group.max_model_len)
                files = [replace(file, page=page) for page in pages]
                return list(zip(files, await describe(part, files), strict=True))

        async def describe(part: Media, files: Sequence[MediaFile]) -> list[Item]:
            page_turn = asyncio.Semaphore(_PARALLEL_ITEMS)

            async def one(file: MediaFile) -> Item:
                async with page_turn:
                    with _located(part):
                        item = await cutter.describe(file, budget)
                    tally.add_tokens(item.layout.media_tokens)
                    return item

            return await _all(map(one, files))

        loaded = await _all(map(load, parts))
        units = {
            unit.key: UnitSource(
                shape,
                partial(cutter.pixels, file, item, index, budget),
                partial(cutter.keep_pixels, item),
            )
            for file, item in chain(*loaded)
            for index, (unit, shape) in enumerate(zip(item.units, item.shapes, strict=True))
        }
        return LoadedMedia([item for _, item in chain(*loaded)], units, list(map(len, loaded)))

    async def _read(self, part: Media, account: Account) -> Content:
        if isinstance(part.source, bytes):
            return part.source
        read = self._sources.read if isinstance(part, Image) else self._sources.read_video
        return await read(part.source, account)

    def _preprocessing(self, part: Media, fields: Mapping[str, Any], images: int) -> Preprocessing:
        assert self._model.vision is not None
        if not isinstance(part, Image):
            ceiling = self._settings.max_video_frames
            return Preprocessing(self._max_model_len, frame_ceiling=ceiling, **fields)
        detail = part.detail if images == 1 or self._model.vision.tiles_several_images else "low"
        return Preprocessing(self._max_model_len, detail, **fields)


@contextlib.contextmanager
def _located(part: Media) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise type(error)(f"{part.param}: {error}", part.param) from None


async def _all(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Side by side, until one fails."""
    async with task_group() as group:
        tasks = [group.create_task(call) for call in calls]
    return [task.result() for task in tasks]


def _kind(part: Media) -> str:
    return "image" if isinstance(part, Image) else "video"
