"""Turns a chat into token ids, so that nothing typed in a message can act as a marker.

Messages cannot be tokenised one by one, since the joined text has other ids. So the markers in
them are broken up, the template is rendered, and they are mended only to be spelt out as text.
"""

import inspect
import operator
import re
import secrets
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from epd.errors import InvalidRequest, StartupError
from epd.models.family import Model
from epd_gateway.request import ChatOptions, Message, Video
from epd_gateway.text.dialect import Dialect
from epd_gateway.text.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(self, model: Model, tokenizer: Tokenizer, override: str | None = None) -> None:
        """`override` is a template, or the name of its file."""
        self._vision = model.vision
        self._tokenizer = tokenizer
        self._source = _read(override) if override else _shipped(model, tokenizer)
        self._check_syntax()
        self._wedge = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
        self._specials = re.compile(f"({_any_of(tokenizer.special)})")
        arguments = inspect.signature(tokenizer.transformers.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}
        self.dialect = Dialect(self._render, sees_media=self._vision is not None)

        layout = f"{self._source}{self.dialect.layout}"
        markers = {token for token in tokenizer.special if token in layout}
        markers |= set(self._vision.markers if self._vision else ())
        if format := self.dialect.call_format:  # which a reply holds, and the next turn replays
            markers -= {format.opening_tag, format.closing_tag}
        # The start of a marker at the end of a part could be completed by the next part.
        starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._markers = re.compile(rf"{_any_of(markers)}|(?:{_any_of(starts)})(?=\s*\Z)")

    def encode(
        self, messages: Sequence[Message], media_texts: Sequence[str], options: ChatOptions
    ) -> list[int]:
        """`media_texts` take the places of the messages' media, in order."""
        text = self._prompt(messages, options)
        if self._vision:
            text = _with_media(text, self._vision.placeholders, messages, media_texts)

        if self._wedge not in text:
            return self._tokenizer.encode(text)
        tokens: list[int] = []
        for index, run in enumerate(self._specials.split(text)):
            if index % 2:
                tokens.append(self._tokenizer.special[run])
            elif run:
                tokens += self._tokenizer.encode_literally(run.replace(self._wedge, ""))
        return tokens

    def history_len(self, tokens: Sequence[int], options: ChatOptions) -> int:
        """How many of a chat's `tokens` come before its generation prompt, or 0 if unknown."""
        if options.continue_final_message or options.add_generation_prompt is False:
            return 0
        probe, kwargs = [Message("user", ("a",))], options.chat_template_kwargs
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
        if not self._source:
            raise InvalidRequest(
                "this model has no chat template; use /v1/completions or --chat-template",
                "messages",
            )
        if taken := self._reserved.intersection(options.chat_template_kwargs):
            raise InvalidRequest(
                f"chat_template_kwargs must not set {min(taken)}", "chat_template_kwargs"
            )
        chat, tools = self.dialect.translate(messages, [tool.function for tool in options.tools])
        continues = options.continue_final_message
        try:
            return self._render(
                self._escaped(chat),
                tools=self._escaped(tools),
                add_generation_prompt=not continues and options.add_generation_prompt is not False,
                continue_final_message=continues,
                **self._escaped(options.chat_template_kwargs),
            )
        except Exception as error:  # a template is a program, and may fail in any way
            reason = str(error).replace(self._wedge, "")[:300]
            raise InvalidRequest(
                f"messages: the chat template refused: {reason}", "messages"
            ) from None

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._markers.sub(lambda m: m[0][0] + self._wedge + m[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _render(self, chat: list[dict[str, Any]], /, **arguments: Any) -> str:
        return str(
            self._tokenizer.transformers.apply_chat_template(
                chat, chat_template=self._source, tokenize=False, **arguments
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
    pattern = re.compile(_any_of(waiting))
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
    return model.vision.chat_template(source) if model.vision else source


def _read(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read --chat-template: {error}") from error


def _any_of(strings: Iterable[str]) -> str:
    """A pattern for the longest of `strings` that matches."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"
