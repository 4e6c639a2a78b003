"""The media half of a plan: loads a request's files and cuts them into units."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from epd.errors import InvalidRequest
from epd.models.family import Model
from epd.models.layout import Pixels, Preprocessing, UnitShape
from epd.tasks import task_group
from epd_gateway.budget import Account
from epd_gateway.media.data_urls import Content, size_of
from epd_gateway.media.options import ProcessorOptions
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.sources import MediaSources
from epd_gateway.media.units import Item, MediaFile, UnitCutter
from epd_gateway.planning import files
from epd_gateway.planning.group import Group
from epd_gateway.request import Image, Media, Options, Request
from epd_gateway.settings import LimitSettings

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
        self._frame_ceiling = media.max_video_frames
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
        """Stops as soon as the items so far are too many bytes or too many tokens."""
        fields = self._options.resolve(options.mm_processor_kwargs, options.media_io_kwargs)
        images = sum(isinstance(part, Image) for part in parts)
        turn = asyncio.Semaphore(_PARALLEL_ITEMS)
        total_bytes = total_tokens = 0

        async def load(part: Media) -> tuple[MediaFile, Item]:
            nonlocal total_bytes, total_tokens
            assert self._cutter is not None
            how = self._preprocessing(part, fields, images)
            async with turn:
                try:
                    data = await self._read(part, account)
                    total_bytes += size_of(data)
                    if total_bytes > self._max_media_bytes:
                        raise InvalidRequest(
                            f"the request's media is more than {self._max_media_bytes} bytes "
                            "in all (--max-body-bytes)"
                        )
                    file = MediaFile(
                        data,
                        _kind(part),
                        how,
                        options.cache_salt,
                        group.vision,
                        group.max_model_len,
                    )
                    item = await self._cutter.describe(file, account.budget)
                except InvalidRequest as error:
                    raise type(error)(f"{part.param}: {error}", part.param) from None
                total_tokens += item.layout.media_tokens
                group.check_length(total_tokens, "messages", "at least ")
                return file, item

        async with task_group() as loads:
            tasks = [loads.create_task(load(part)) for part in parts]
        loaded = [task.result() for task in tasks]
        units = {
            unit.key: UnitSource(
                shape,
                partial(self._cutter.pixels, file, item, index, account.budget),
                partial(self._cutter.keep_pixels, item),
            )
            for file, item in loaded
            for index, (unit, shape) in enumerate(zip(item.units, item.shapes, strict=True))
            if self._cutter
        }
        return LoadedMedia([item for _, item in loaded], units)

    async def _read(self, part: Media, account: Account) -> Content:
        if isinstance(part.source, bytes):
            return part.source
        read = self._sources.read if isinstance(part, Image) else self._sources.read_video
        return await read(part.source, account)

    def _preprocessing(self, part: Media, fields: Mapping[str, Any], images: int) -> Preprocessing:
        assert self._model.vision is not None
        fields = self._options.resolve_part(fields, part.kwargs, part.param, _kind(part))
        if not isinstance(part, Image):
            return Preprocessing(self._max_model_len, frame_ceiling=self._frame_ceiling, **fields)
        detail = part.detail if images == 1 or self._model.vision.tiles_several_images else "low"
        return Preprocessing(self._max_model_len, detail, **fields)


def _kind(part: Media) -> str:
    return "image" if isinstance(part, Image) else "video"
