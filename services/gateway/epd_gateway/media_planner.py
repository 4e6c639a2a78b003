"""The media half of a plan: loads a request's files and lays their units out in the prompt."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from epd.errors import InvalidRequest
from epd.models.family import Model, Pixels, UnitShape
from epd.plan import Span, text_positions
from epd.tasks import task_group
from epd_gateway.cluster import Group
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.sources import MediaSources
from epd_gateway.request import Media, Options, Request, Video
from epd_gateway.settings import LimitSettings
from epd_gateway.tiling import Item, Source, Tiler

_PARALLEL_IMAGES = 4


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
        self._max_images = media.item_limits()["image"]
        self._max_media_bytes = limits.max_body_bytes
        self._tiler: Tiler | None = None
        if model.vision:
            self._tiler = Tiler(model.vision, media.max_image_pixels, media.pixel_cache_bytes)

    def parts_of(self, request: Request) -> list[Media]:
        messages = () if isinstance(request.prompt, str) else request.prompt
        images = [
            part for message in messages for part in message.parts if not isinstance(part, str)
        ]
        if images and self._tiler is None:
            raise InvalidRequest("this model reads text only", images[0].param)
        if len(images) > self._max_images:
            raise InvalidRequest(
                f"{len(images)} images are more than the limit of {self._max_images} "
                "(--limit-mm-per-prompt)",
                "messages",
            )
        return images

    def reset(self) -> None:
        if self._tiler:
            self._tiler.clear()

    async def close(self) -> None:
        await self._sources.aclose()

    async def load(self, parts: Sequence[Media], options: Options, group: Group) -> LoadedMedia:
        """Stops as soon as the images so far are too many bytes or too many tokens."""
        turn = asyncio.Semaphore(_PARALLEL_IMAGES)
        total_bytes = total_tokens = 0

        async def load(image: Media) -> tuple[Source, Item]:
            nonlocal total_bytes, total_tokens
            assert self._tiler is not None
            if isinstance(image, Video):
                raise InvalidRequest("this model takes no video", image.param)
            async with turn:
                try:
                    data = image.source
                    data = await self._sources.read(data) if isinstance(data, str) else data
                    total_bytes += len(data)
                    if total_bytes > self._max_media_bytes:
                        raise InvalidRequest(
                            f"the request's media is more than {self._max_media_bytes} bytes "
                            "in all (--max-body-bytes)"
                        )
                    source = Source(data, image.detail, options.cache_salt, group.vision)
                    item = await self._tiler.describe(source)
                except InvalidRequest as error:
                    raise InvalidRequest(f"{image.param}: {error}", image.param) from None
                total_tokens += sum(span.length for span in item.layout.spans)
                group.check_length(total_tokens, "messages", "at least ")
                return source, item

        async with task_group() as loads:
            tasks = [loads.create_task(load(image)) for image in parts]
        loaded = [task.result() for task in tasks]
        units = {
            unit.key: UnitSource(shape, partial(self._tiler.pixels, source, item, index))
            for source, item in loaded
            for index, (unit, shape) in enumerate(zip(item.units, item.shapes, strict=True))
            if self._tiler
        }
        return LoadedMedia([item for _, item in loaded], units)

    def place(
        self, media: LoadedMedia, tokens: list[int]
    ) -> tuple[tuple[Span, ...], NDArray[np.int32]]:
        """Find the media's spans among the prompt's tokens, and give every token its position."""
        spans: list[Span] = []
        for item in media.items:
            assert self._model.vision is not None
            for layout in item.layout.spans:
                after = spans[-1].end if spans else 0
                start = tokens.index(self._model.vision.media_token_id, after)
                units = tuple(item.units[index] for index in layout.units)
                spans.append(Span(start, layout.length, units, layout.recipe))
        return tuple(spans), text_positions(len(tokens), self._model.language.position_axes)
