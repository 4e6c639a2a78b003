"""Builds a request's one immutable plan."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pydantic_core import to_json

from epd.errors import InvalidRequest
from epd.models.family import Model
from epd.plan import Plan, check_tokens
from epd.thinking import Thinking
from epd_gateway.budget import Account
from epd_gateway.media.settings import MediaSettings
from epd_gateway.planning.group import Group
from epd_gateway.planning.media import LoadedMedia, MediaPlanner, UnitSource
from epd_gateway.planning.positions import place_media
from epd_gateway.request import Media, Request
from epd_gateway.settings import GatewaySettings, LimitSettings
from epd_gateway.text.chat import ChatTemplate
from epd_gateway.text.reasoning import Reasoning
from epd_gateway.text.tokenizer import Tokenizer
from epd_gateway.text.writer import Writer


@dataclass(frozen=True)
class Planned:
    """A plan, and the media from which any of its units can be encoded until the request ends."""

    plan: Plan
    group: Group
    units: Mapping[bytes, UnitSource]
    media_sizes: Sequence[tuple[int, int]]


class Planner:
    def __init__(
        self,
        model: Model,
        max_model_len: int,
        media: MediaSettings,
        limits: LimitSettings,
        settings: GatewaySettings,
    ) -> None:
        self.tokenizer = Tokenizer(model.checkpoint)
        self.template = ChatTemplate(
            model, self.tokenizer, settings.chat_template, settings.chat_template_date
        )
        self.reasoning = Reasoning(
            self.tokenizer, self.template.source or "", model.reasoning, settings.reasoning_parser
        )
        self.media = MediaPlanner(model, max_model_len, media, limits)
        self.max_model_len = max_model_len
        self._language = model.language

    async def plan(
        self, request: Request, parts: Sequence[Media], group: Group, account: Account
    ) -> Planned:
        tokens, media = await self.tokenize(request, parts, group, account)
        param = _param(request)
        group.check_length(len(tokens), param)
        check_tokens(tokens, self._language.vocab_size, param)
        salt, history_len = request.options.cache_salt, 0
        if request.is_chat:
            history_len = await asyncio.to_thread(self.template.history_len, tokens, request.chat)
        try:
            spans, positions = place_media(media.items, tokens, self._language)
            plan = Plan(group.language, salt, tuple(tokens), positions, spans, history_len)
        except InvalidRequest as error:
            raise InvalidRequest(str(error), param) from None
        return Planned(plan, group, media.units, media.sizes)

    async def tokenize(
        self, request: Request, parts: Sequence[Media], group: Group, account: Account
    ) -> tuple[list[int], LoadedMedia]:
        """Text that no tokenizer could fit in the context is refused before memory is spent."""
        prompt = request.prompt
        least_tokens = _characters(request) // self.tokenizer.longest_token
        least_tokens += len(prompt) if request.is_chat else 0
        group.check_length(least_tokens, _param(request), "at least ")
        media = await self.media.load(parts, request.options, group, account)
        if request.token_ids is not None:
            return list(request.token_ids), media
        if isinstance(prompt, str):
            special = request.add_special_tokens
            encode = partial(self.tokenizer.encode, prompt, add_special_tokens=special)
        else:
            encode = partial(self.template.encode, prompt, media.texts, request.chat)
        return await asyncio.to_thread(encode), media

    def writer(self, choice: int, request: Request, thinking: Thinking | None) -> Writer:
        tags = self.reasoning.tags_in_content if request.is_chat else ()
        return Writer(choice, request, self.tokenizer, self.template.dialect, thinking, tags)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        check_tokens(tokens, self._language.vocab_size, "tokens")
        return await asyncio.to_thread(self.tokenizer.decode, tokens)


def _param(request: Request) -> str:
    return "messages" if request.is_chat else "prompt"


def _characters(request: Request) -> int:
    if isinstance(request.prompt, str):
        return len(request.prompt)
    texts = [part for message in request.prompt for part in message.parts if isinstance(part, str)]
    texts += [message.reasoning for message in request.prompt if message.reasoning]
    others = [
        request.chat.tools,
        request.chat.chat_template_kwargs,
        *(call.arguments for message in request.prompt for call in message.tool_calls),
    ]
    return sum(map(len, texts)) + sum(len(to_json(other)) for other in others if other)
