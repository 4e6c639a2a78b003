"""Turns a chat into token ids, so that nothing typed in a message can act as a marker."""

import inspect
import json
import logging
import operator
import re
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from datetime import date
from itertools import takewhile
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from epd.errors import InvalidRequest, StartupError
from epd.models.family import Model
from epd_gateway.request import ChatOptions, Message, Video
from epd_gateway.text.calls.json_calls import TAGGED
from epd_gateway.text.calls.plain import RESULT_TAGS
from epd_gateway.text.dialect import Dialect
from epd_gateway.text.markers import Markers
from epd_gateway.text.reasoning import STYLES
from epd_gateway.text.tokenizer import Tokenizer, any_of

log = logging.getLogger(__name__)


class ChatTemplate:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        override: str | None = None,
        day: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """`override` is a template, or the name of its file. `day` is its today.

        `kwargs` are its arguments where a request does not give them.
        """
        self._kwargs = dict(kwargs or {})
        self._vision = model.vision
        self._tokenizer = tokenizer
        self.source = _read(override) if override else _shipped(model, tokenizer)
        self._content = None
        if self.source and model.vision:
            self._content = model.vision.chat_content(self.source, shipped=not override)
            self.source = model.vision.chat_template(self.source)
        self.description = [self.source, not override, self._kwargs]
        """All that its prompts depend on, besides the date."""
        self.writes_date = "strftime_now" in (self.source or "")
        if self.source:
            self.source = _on_day(self.source, day)
        self._check_syntax()
        arguments = inspect.signature(tokenizer.transformers.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}
        if taken := self._reserved.intersection(self._kwargs):
            raise StartupError(f"--default-chat-template-kwargs must not set {min(taken)}")
        self.dialect = Dialect(self._render, sees_media=self._vision is not None)

        layout = f"{self.source}{self.dialect.layout}"
        format = self.dialect.call_format
        reply_tags = {tag for f in (format, TAGGED) for tag in (f.opening_tag, f.closing_tag)}
        reply_tags.update(*(style.tags for style in STYLES.values()))
        known = {*reply_tags, *RESULT_TAGS}
        markers = {token for token in tokenizer.controls if token in layout or token in known}
        markers |= set(self._vision.markers if self._vision else ())
        self._markers = Markers(markers, reply_tags)

    def encode(
        self, messages: Sequence[Message], media_texts: Sequence[str], options: ChatOptions
    ) -> list[int]:
        return self.tokenize(self.text(messages, media_texts, options))

    def text(
        self, messages: Sequence[Message], media_texts: Sequence[str], options: ChatOptions
    ) -> str:
        """For `tokenize`. `media_texts` take the places of the messages' media, in order."""
        text = self._prompt(messages, options)
        if self._vision:
            text = _with_media(text, self._vision.placeholders, messages, media_texts)
        return text

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode_wedged(text, self._markers.wedge)

    def unwedged(self, text: str) -> str:
        return text.replace(self._markers.wedge, "")

    def history_len(self, tokens: Sequence[int], options: ChatOptions) -> int:
        """How many of a chat's `tokens` come before its generation prompt, or 0 if unknown."""
        if options.continue_final_message or options.add_generation_prompt is False:
            return 0
        probe, kwargs = [Message("user", ("a",))], options.template_kwargs
        try:
            history, prompt = (
                self.encode(
                    probe, [], ChatOptions(chat_template_kwargs=kwargs, add_generation_prompt=asks)
                )
                for asks in (False, True)
            )
        except InvalidRequest:  # the template wants another chat than this
            return 0
        shared = sum(1 for _ in takewhile(bool, map(operator.eq, history, prompt)))
        start = len(tokens) - (len(prompt) - shared)
        return start if list(tokens[start:]) == prompt[shared:] and start < len(tokens) else 0

    def _prompt(self, messages: Sequence[Message], options: ChatOptions) -> str:
        if not self.source:
            raise InvalidRequest(
                "this model has no chat template; use /v1/completions or --chat-template",
                "messages",
            )
        if taken := self._reserved.intersection(options.chat_template_kwargs):
            raise InvalidRequest(
                f"chat_template_kwargs must not set {min(taken)}", "chat_template_kwargs"
            )
        escape = self._markers.escape
        chat, tools = self.dialect.translate(
            [self._markers.escape_message(message) for message in messages],
            [escape(tool.function.description_json()) for tool in options.tools],
        )
        continues = options.continue_final_message
        try:
            return self._render(
                chat,
                tools=tools,
                add_generation_prompt=not continues and options.add_generation_prompt is not False,
                continue_final_message=continues,
                **escape(self._kwargs | options.template_kwargs),
            )
        except Exception as error:  # a template is a program, and may fail in any way
            reason = self.unwedged(str(error))[:300]
            raise InvalidRequest(
                f"messages: the chat template refused: {reason}", "messages"
            ) from None

    def _render(self, chat: list[dict[str, Any]], /, **arguments: Any) -> str:
        if content := self._content:
            chat = [
                each
                if isinstance(parts := each["content"], str)
                else each | {"content": content(parts)}
                for each in chat
            ]
        return str(
            self._tokenizer.transformers.apply_chat_template(
                chat, chat_template=self.source, tokenize=False, **arguments
            )
        )

    def _check_syntax(self) -> None:
        try:
            self._render([{"role": "user", "content": ""}])
        except TemplateSyntaxError as error:
            raise StartupError(f"the chat template is not valid Jinja: {error}") from error
        except Exception:  # it wants another chat than this, or there is none
            pass


def _with_media(
    text: str, placeholders: Mapping[str, str], messages: Sequence[Message], texts: Sequence[str]
) -> str:
    """Kind by kind, since a template may write a message's images before its videos."""
    media = (part for message in messages for part in message.parts if not isinstance(part, str))
    waiting = {placeholder: deque[str]() for placeholder in placeholders.values()}
    for part, media_text in zip(media, texts, strict=True):
        waiting[placeholders["video" if isinstance(part, Video) else "image"]].append(media_text)
    pattern = re.compile(any_of(waiting))
    found = Counter(pattern.findall(text))
    if any(found[placeholder] != len(queue) for placeholder, queue in waiting.items()):
        raise InvalidRequest(
            "messages: the chat template has no place for some of the media; "
            "put them in a user's message",
            "messages",
        )
    return pattern.sub(lambda match: waiting[match[0]].popleft(), text)


def _shipped(model: Model, tokenizer: Tokenizer) -> str | None:
    processors = model.checkpoint.read_json("chat_template.json").get("chat_template")
    source = processors or tokenizer.transformers.chat_template
    if isinstance(source, dict):
        source = source.get("default")
    return str(source) if source else None


def _read(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read --chat-template: {error}") from error


def _on_day(source: str, day: str | None) -> str:
    """Shadows transformers' `strftime_now` with a macro, since a template is given no functions."""
    if day is None:
        if "strftime_now" in source:
            log.info("Prompts hold the date, so answers change daily without --chat-template-date")
        return source
    try:
        pinned = date.fromisoformat(day)
    except ValueError:
        raise StartupError(f"--chat-template-date must be like 2025-01-31, not {day!r}") from None
    codes = [f"%{flag}{code}" for flag in ("", "-") for code in "aAbBcdDeFGhHIjmMpRSTuUVwWxXyY"]
    values = [("%%", "\0"), *((code, pinned.strftime(code)) for code in codes), ("\0", "%")]
    return (
        "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
        f"{{% for code, value in {json.dumps(values)} %}}"
        "{% set now.text = now.text.replace(code, value) %}{% endfor %}{{ now.text }}"
        f"{{% endmacro %}}\n{source}"
    )
