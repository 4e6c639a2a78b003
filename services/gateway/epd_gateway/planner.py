"""Builds a request's one immutable plan."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from epd.errors import InvalidRequest
from epd.models.family import Model
from epd.plan import Plan
from epd_gateway.cluster import Group
from epd_gateway.media.settings import MediaSettings
from epd_gateway.media_planner import MediaPlanner, UnitSource
from epd_gateway.request import Media, Message, Request
from epd_gateway.settings import LimitSettings
from epd_gateway.text.chat import ChatTemplate
from epd_gateway.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Planned:
    """A plan, and the media from which any of its units can be encoded until the request ends."""

    plan: Plan
    group: Group
    units: Mapping[bytes, UnitSource]
    media_sizes: Sequence[tuple[int, int]]


class Planner:
    def __init__(self, model: Model, media: MediaSettings, limits: LimitSettings) -> None:
        self.tokenizer = Tokenizer(model.checkpoint)
        self.template = ChatTemplate(model, self.tokenizer)
        self.media = MediaPlanner(model, media, limits)

    async def plan(self, request: Request, parts: Sequence[Media], group: Group) -> Planned:
        salt, prompt = request.options.cache_salt, request.prompt
        param = "prompt" if isinstance(prompt, str) else "messages"
        least_tokens = _characters(prompt) // self.tokenizer.longest_token
        least_tokens += 0 if isinstance(prompt, str) else len(prompt)
        group.check_length(least_tokens, param, "at least ")
        media = await self.media.load(parts, request.options, group)
        if isinstance(prompt, str):
            encode = partial(self.tokenizer.encode, prompt, add_special_tokens=True)
        else:
            encode = partial(self.template.encode, prompt, media.texts)
        tokens = await asyncio.to_thread(encode)
        group.check_length(len(tokens), param)

        try:
            spans, positions = self.media.place(media, tokens)
            plan = Plan(group.language, salt, tuple(tokens), positions, spans)
        except InvalidRequest as error:
            raise InvalidRequest(str(error), param) from None
        return Planned(plan, group, media.units, media.sizes)


def _characters(prompt: str | Sequence[Message]) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    texts = (part for message in prompt for part in message.parts if isinstance(part, str))
    return sum(map(len, texts))
