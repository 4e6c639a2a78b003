"""The media half of a plan: loads a request's files and lays their units out in the prompt."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epd.errors import InvalidRequest
from epd.models.family import Model
from epd.models.layout import Grid, Pixels, Preprocessing, UnitShape
from epd.plan import Span, text_positions
from epd.tasks import task_group
from epd_gateway.cluster import Group
from epd_gateway.media.options import VIDEO_FIELDS, ProcessorOptions
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.sources import MediaSources
from epd_gateway.request import Image, Media, Options, Request
from epd_gateway.settings import LimitSettings
from epd_gateway.tiling import Item, Source, Tiler

_PARALLEL_ITEMS = 4


@dataclass(frozen=True)
class UnitSource:
    shape: UnitShape
    pixels: Callable[[], Awaitable[Pixels]]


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
    def __init__(self, model: Model, media: MediaSettings, limits: LimitSettings) -> None:
        self._model = model
        self._sources = MediaSources(media)
        self._item_limits = media.item_limits()
        self._options = ProcessorOptions(model.vision, media)
        self._frame_ceiling = media.max_video_frames
        self._max_media_bytes = limits.max_body_bytes
        self._tiler = Tiler(model.vision, media) if model.vision else None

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
        if self._tiler:
            self._tiler.clear()

    async def close(self) -> None:
        await self._sources.aclose()

    async def load(self, parts: Sequence[Media], options: Options, group: Group) -> LoadedMedia:
        """Stops as soon as the items so far are too many bytes or too many tokens."""
        fields = self._options.resolve(options.mm_processor_kwargs, options.media_io_kwargs)
        images = sum(isinstance(part, Image) for part in parts)
        turn = asyncio.Semaphore(_PARALLEL_ITEMS)
        total_bytes = total_tokens = 0

        async def load(part: Media) -> tuple[Source, Item]:
            nonlocal total_bytes, total_tokens
            assert self._tiler is not None
            how = self._preprocessing(part, fields, images, group.max_model_len)
            async with turn:
                try:
                    data = part.source
                    data = await self._sources.read(data) if isinstance(data, str) else data
                    total_bytes += len(data)
                    if total_bytes > self._max_media_bytes:
                        raise InvalidRequest(
                            f"the request's media is more than {self._max_media_bytes} bytes "
                            "in all (--max-body-bytes)"
                        )
                    source = Source(data, _kind(part), how, options.cache_salt, group.vision)
                    item = await self._tiler.describe(source)
                except InvalidRequest as error:
                    raise InvalidRequest(f"{part.param}: {error}", part.param) from None
                total_tokens += item.layout.media_tokens
                group.check_length(total_tokens, "messages", "at least ")
                return source, item

        async with task_group() as loads:
            tasks = [loads.create_task(load(part)) for part in parts]
        loaded = [task.result() for task in tasks]
        units = {
            unit.key: UnitSource(shape, partial(self._tiler.pixels, source, item, index))
            for source, item in loaded
            for index, (unit, shape) in enumerate(zip(item.units, item.shapes, strict=True))
            if self._tiler
        }
        return LoadedMedia([item for _, item in loaded], units)

    def _preprocessing(
        self, part: Media, fields: Mapping[str, Any], images: int, context_tokens: int
    ) -> Preprocessing:
        assert self._model.vision is not None
        if not isinstance(part, Image):
            return Preprocessing(context_tokens, frame_ceiling=self._frame_ceiling, **fields)
        detail = part.detail if images == 1 or self._model.vision.tiles_several_images else "low"
        still = {name: value for name, value in fields.items() if name not in VIDEO_FIELDS}
        return Preprocessing(context_tokens, detail, **still)

    def place(
        self, media: LoadedMedia, tokens: list[int]
    ) -> tuple[tuple[Span, ...], NDArray[np.int32]]:
        """Find the media's spans among the prompt's tokens, and give every token its position."""
        placed: list[tuple[Span, Grid | None]] = []
        # By token id, since a template may put a message's pictures before its videos.
        ends: dict[int, int] = {}
        for item in media.items:
            token = item.layout.token_id
            for layout in item.layout.spans:
                start = _find_run(tokens, token, layout.length, ends.get(token, 0))
                units = tuple(item.units[index] for index in layout.units)
                placed.append((Span(start, layout.length, units, layout.recipe), layout.grid))
                ends[token] = start + layout.length
        placed.sort(key=lambda pair: pair[0].start)

        language = self._model.language
        positions = _positions(len(tokens), language.position_axes, placed)
        if positions.max(initial=-1) >= len(tokens) + language.spare_positions:
            raise InvalidRequest("the video lasts longer than this model's positions can count")
        return tuple(span for span, _ in placed), positions.astype(np.int32)


def _kind(part: Media) -> str:
    return "image" if isinstance(part, Image) else "video"


def _find_run(tokens: list[int], token: int, length: int, after: int) -> int:
    with contextlib.suppress(ValueError):
        start = tokens.index(token, after)
        if tokens[start : start + length].count(token) == length:
            return start
    raise InvalidRequest("the prompt's media tokens do not match its media")


def _positions(
    length: int, axes: int, placed: Sequence[tuple[Span, Grid | None]]
) -> NDArray[np.int64]:
    """Grids that touch count from one origin, and text goes on after their largest position."""
    positions = text_positions(length, axes).astype(np.int64)
    end = following = origin = 0  # `following` is the position of a text token at `end`
    for span, grid in placed:
        if grid is None:
            continue
        if span.start > end:
            positions[end : span.start] += following - end
            origin = following = following + span.start - end
        positions[span.start : span.end] = grid.offsets().astype(np.int64) + origin
        end, following = span.end, max(following, int(positions[span.end - 1].max()) + 1)
    positions[end:] += following - end
    return positions
