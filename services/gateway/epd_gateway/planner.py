"""Builds a request's one immutable plan."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from epd.errors import InvalidRequest
from epd.models.family import Model, Pixels, UnitShape
from epd.plan import Plan, Span, text_positions
from epd.tasks import task_group
from epd_gateway.cluster import Group
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media.sources import MediaSources
from epd_gateway.request import Image, Message, Request
from epd_gateway.settings import LimitSettings
from epd_gateway.text.chat import ChatTemplate
from epd_gateway.text.tokenizer import Tokenizer
from epd_gateway.tiling import Item, Source, Tiler

_PARALLEL_IMAGES = 4


@dataclass(frozen=True)
class UnitSource:
    shape: UnitShape
    pixels: Callable[[], Awaitable[Pixels]]


@dataclass(frozen=True)
class Planned:
    """A plan, and the media from which any of its units can be encoded until the request ends."""

    plan: Plan
    group: Group
    units: Mapping[bytes, UnitSource]


class Planner:
    def __init__(self, model: Model, media: MediaSettings, limits: LimitSettings) -> None:
        self.tokenizer = Tokenizer(model.checkpoint)
        self.template = ChatTemplate(model, self.tokenizer)
        self._model = model
        self._sources = MediaSources(media)
        self._max_images = limits.media_limits()["image"]
        self._max_media_bytes = limits.max_body_bytes
        self._tiler: Tiler | None = None
        if model.vision:
            self._tiler = Tiler(model.vision, media.max_image_pixels, limits.pixel_cache_bytes)

    def images_of(self, request: Request) -> list[Image]:
        messages = () if isinstance(request.prompt, str) else request.prompt
        images = [part for message in messages for part in message.parts if isinstance(part, Image)]
        if images and self._tiler is None:
            raise InvalidRequest("this model reads text only", images[0].param)
        if len(images) > self._max_images:
            raise InvalidRequest(
                f"{len(images)} images are more than the limit of {self._max_images} "
                "(--limit-mm-per-prompt)",
                "messages",
            )
        return images

    async def plan(self, request: Request, images: Sequence[Image], group: Group) -> Planned:
        salt, prompt = request.options.cache_salt, request.prompt
        param = "prompt" if isinstance(prompt, str) else "messages"
        least_tokens = _characters(prompt) // self.tokenizer.longest_token
        least_tokens += 0 if isinstance(prompt, str) else len(prompt)
        _check_length(least_tokens, group, param, "at least ")
        media = await self._load(images, salt, group)
        items = [item for _, item in media]
        if isinstance(prompt, str):
            encode = partial(self.tokenizer.encode, prompt, add_special_tokens=True)
        else:
            encode = partial(self.template.encode, prompt, [item.layout.text for item in items])
        tokens = await asyncio.to_thread(encode)
        _check_length(len(tokens), group, param)

        try:
            positions = text_positions(len(tokens), self._model.language.position_axes)
            plan = Plan(group.language, salt, tuple(tokens), positions, self._spans(tokens, items))
        except InvalidRequest as error:
            raise InvalidRequest(str(error), param) from None
        units = {
            unit.key: UnitSource(shape, partial(self._tiler.pixels, source, item, index))
            for source, item in media
            for index, (unit, shape) in enumerate(zip(item.units, item.shapes, strict=True))
            if self._tiler
        }
        return Planned(plan, group, units)

    def reset(self) -> None:
        if self._tiler:
            self._tiler.clear()

    async def close(self) -> None:
        await self._sources.aclose()

    async def _load(
        self, images: Sequence[Image], salt: str, group: Group
    ) -> list[tuple[Source, Item]]:
        """Stops as soon as the images so far are too many bytes or too many tokens."""
        turn = asyncio.Semaphore(_PARALLEL_IMAGES)
        total_bytes = total_tokens = 0

        async def load(image: Image) -> tuple[Source, Item]:
            nonlocal total_bytes, total_tokens
            assert self._tiler is not None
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
                    source = Source(data, image.detail, salt, group.vision)
                    item = await self._tiler.describe(source)
                except InvalidRequest as error:
                    raise InvalidRequest(f"{image.param}: {error}", image.param) from None
                total_tokens += sum(span.length for span in item.layout.spans)
                _check_length(total_tokens, group, "messages", "at least ")
                return source, item

        async with task_group() as loads:
            tasks = [loads.create_task(load(image)) for image in images]
        return [task.result() for task in tasks]

    def _spans(self, tokens: list[int], items: Sequence[Item]) -> tuple[Span, ...]:
        spans: list[Span] = []
        for item in items:
            assert self._model.vision is not None
            for layout in item.layout.spans:
                after = spans[-1].end if spans else 0
                start = tokens.index(self._model.vision.media_token_id, after)
                units = tuple(item.units[index] for index in layout.units)
                spans.append(Span(start, layout.length, units, layout.recipe))
        return tuple(spans)


def _characters(prompt: str | Sequence[Message]) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    texts = (part for message in prompt for part in message.parts if isinstance(part, str))
    return sum(map(len, texts))


def _check_length(tokens: int, group: Group, param: str, qualifier: str = "") -> None:
    if tokens >= group.max_model_len:
        raise InvalidRequest(
            f"the prompt has {qualifier}{tokens} tokens, and the maximum context length is "
            f"{group.max_model_len} tokens with the output (--max-model-len)",
            param,
        )
