"""Builds a request's one immutable plan."""

import asyncio
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from epd import wire
from epd.errors import InvalidRequest
from epd.keys import adapted_fingerprint
from epd.models.family import Model
from epd.plan import Plan, check_tokens
from epd.thinking import Thinking
from epd.v1 import plan_pb2
from epd_gateway import costs
from epd_gateway.budget import SLIGHT_BYTES, Account
from epd_gateway.media.settings import MediaSettings
from epd_gateway.planning.group import Group
from epd_gateway.planning.media import LoadedMedia, MediaPlanner, UnitSource
from epd_gateway.planning.positions import place_media
from epd_gateway.request import Media, Request
from epd_gateway.settings import GatewaySettings, LimitSettings, json_object
from epd_gateway.text.chat import ChatTemplate
from epd_gateway.text.reasoning import Reasoning
from epd_gateway.text.size import TextSize
from epd_gateway.text.tokenizer import PIECE_CHARACTERS, Tokenizer
from epd_gateway.text.writer import Writer

_PROMPT = "the prompt"
_SHORT_CHAT_BYTES = SLIGHT_BYTES // 8
"""What takes no more to render is slight work to tokenise too, and both are done in one go."""
_CHARACTERS_PER_TOKEN = 8
"""Ordinary text has fewer. A text with more for each token that may be is counted first."""
_MOST_TOKENISED = 1 << 20


@dataclass(frozen=True)
class Planned:
    """A plan, and the media from which any of its units can be encoded until the request ends."""

    plan: Plan
    group: Group
    units: Mapping[bytes, UnitSource]
    media_sizes: Sequence[tuple[int, int]]
    on_missing: Callable[[], None] = field(default=lambda: None)
    """Is called while the group lacks a worker. It may raise, and so end the wait for one."""

    @cached_property
    def message(self) -> plan_pb2.Plan:
        return wire.plan_to_proto(self.plan)

    def extended(self, generated: Sequence[int]) -> "Planned":
        """Choices that have no token yet share one."""
        return replace(self, plan=self.plan.extended(generated)) if generated else self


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
            model,
            self.tokenizer,
            settings.chat_template,
            settings.chat_template_date,
            json_object(settings.default_chat_template_kwargs, "--default-chat-template-kwargs"),
        )
        self.reasoning = Reasoning(
            self.tokenizer, self.template.source or "", model.reasoning, settings.reasoning_parser
        )
        self.media = MediaPlanner(model, max_model_len, media, limits)
        self.max_model_len = max_model_len
        self.vocabulary = model.language.vocab_size
        self._language = model.language

    async def plan(
        self, request: Request, parts: Sequence[Media], group: Group, account: Account
    ) -> Planned:
        tokens, media, history_len = await self._tokenize(
            request, parts, group, account, group.max_model_len
        )
        param, salt = _param(request), request.options.cache_salt
        group.check_length(len(tokens), param, generates=request.generates)
        account.take(len(tokens) * costs.PROMPT_TOKEN, _PROMPT)
        check_tokens(tokens, self.vocabulary, param)
        try:
            spans, positions = place_media(media.items, tokens, self._language)
            fingerprint = adapted_fingerprint(group.language, group.adapter)
            plan = Plan(fingerprint, salt, tuple(tokens), positions, spans, history_len)
        except InvalidRequest as error:
            raise InvalidRequest(str(error), param) from None
        return Planned(plan, group, media.units, media.sizes)

    async def tokenize(
        self, request: Request, parts: Sequence[Media], group: Group, account: Account
    ) -> list[int]:
        """They may pass the context."""
        most = max(group.max_model_len, _MOST_TOKENISED)
        tokens, _, _ = await self._tokenize(request, parts, group, account, most)
        tokens += request.scoring.answer if request.scoring else ()
        account.take(len(tokens) * costs.LISTED_TOKEN, _PROMPT)
        return tokens

    async def with_echo(self, request: Request, account: Account) -> Request:
        """With the text of a prompt that came as tokens, which all its choices then share."""
        if request.echo and request.token_ids:
            return replace(request, prompt=await self.detokenize(request.token_ids, account))
        return request

    def writer(self, choice: int, request: Request, thinking: Thinking | None) -> Writer:
        tags = self.reasoning.tags_in_content if request.is_chat else ()
        return Writer(choice, request, self.tokenizer, self.template.dialect, thinking, tags)

    async def detokenize(self, tokens: Sequence[int], account: Account) -> str:
        def count_bytes() -> int:
            check_tokens(tokens, self.vocabulary, "tokens")
            return sum(map(len, map(self.tokenizer.token_bytes, tokens)))

        run, what = account.budget.run, "the tokens' text"
        needed = len(tokens) * costs.DETOKENISED_TOKEN
        needed += await run(needed, what, count_bytes) * costs.DETOKENISED_BYTE
        text = await run(needed, what, partial(self.tokenizer.decode, tokens))
        account.take(sys.getsizeof(text), what)
        return text

    async def _tokenize(
        self, request: Request, parts: Sequence[Media], group: Group, account: Account, most: int
    ) -> tuple[list[int], LoadedMedia, int]:
        """The tokens, the media and the history's length.

        A text that is plainly over `most` tokens is refused before each costly step.
        """
        prompt, run = request.prompt, account.budget.run
        check_length = partial(
            group.check_length, param=_param(request), generates=request.generates
        )
        refuse_from = partial(check_length, qualifier="at least ")
        measure = partial(TextSize.of, request)
        size = measure() if account.held < SLIGHT_BYTES else await asyncio.to_thread(measure)
        messages = len(prompt) if request.is_chat else 0
        refuse_from(size.characters // self.tokenizer.longest_token + messages)
        media = await self.media.load(parts, request.options, group, account)
        if request.token_ids is not None:
            check_length(len(request.token_ids))
            return list(request.token_ids), media, 0

        def render() -> tuple[str, int]:
            text = prompt
            if not isinstance(text, str):
                text = self.template.text(media.with_pages(text), media.texts, request.chat)
            return text, len(text.encode())

        def encode(text: str) -> tuple[list[int], LoadedMedia, int]:
            if isinstance(prompt, str):
                special = request.add_special_tokens
                return self.tokenizer.encode(text, add_special_tokens=special), media, 0
            tokens = self.template.tokenize(text)
            return tokens, media, self.template.history_len(tokens, request.chat)

        def count(text: str) -> tuple[int, int]:
            return self.tokenizer.count(self.template.unwedged(text), most)

        size.characters += sum(map(len, media.texts))
        if size.rendering_bytes <= _SHORT_CHAT_BYTES:
            return await asyncio.to_thread(lambda: encode(render()[0]))
        text, utf8_bytes = await run(size.rendering_bytes, _PROMPT, render)
        account.take(text_bytes := sys.getsizeof(text), _PROMPT)
        needed = costs.tokenising(utf8_bytes)
        if len(text) > most * _CHARACTERS_PER_TOKEN or needed > account.budget.most_lent:
            counting = text_bytes + costs.tokenising(4 * PIECE_CHARACTERS)
            at_least, at_most = await run(counting, _PROMPT, partial(count, text))
            if at_least >= most:
                refuse_from(at_least)
            needed = costs.tokenising(utf8_bytes, at_most)
        result = await run(needed, _PROMPT, partial(encode, text))
        account.give_back(text_bytes)
        return result


def _param(request: Request) -> str:
    return "messages" if request.is_chat else "prompt"
