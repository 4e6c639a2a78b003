"""Turns a chat into token ids, so that nothing typed in a message can act as a marker.

Messages cannot be tokenised one by one, since the joined text has other ids. So the markers in
them are broken up, the template is rendered, and they are mended only to be spelt out as text.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

from jinja2 import TemplateError

from epd.errors import InvalidRequest
from epd.models.family import Model
from epd_gateway.request import Message, Video
from epd_gateway.text.tokenizer import Tokenizer

_PROBE = [Message("user", ("a",)), Message("assistant", ("b",))]


class ChatTemplate:
    def __init__(self, model: Model, tokenizer: Tokenizer) -> None:
        self._vision = model.vision
        self._tokenizer = tokenizer
        processors = model.checkpoint.read_json("chat_template.json").get("chat_template")
        self._source = processors or tokenizer.transformers.chat_template
        if isinstance(self._source, dict):
            self._source = self._source.get("default")
        if self._vision:
            self._source = self._vision.chat_template(self._source)
        self._wedge = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
        self._specials = re.compile(f"({_any_of(tokenizer.special)})")

        question, answered = (self._probe(count) for count in (1, 2))
        self.supplies_space = bool(question) and answered.startswith(f"{question} b")
        """Whether the template puts a space before a reply, which the reply then must not keep."""

        layout = f"{self._source}{question}{answered}"
        markers = {token for token in tokenizer.special if token in layout}
        markers |= set(self._vision.markers if self._vision else ())
        # The start of a marker at the end of a part could be completed by the next part.
        starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._markers = re.compile(rf"{_any_of(markers)}|(?:{_any_of(starts)})(?=\s*\Z)")

    def encode(self, messages: Sequence[Message], media_texts: Sequence[str]) -> list[int]:
        """`media_texts` take the places of the messages' media, in order."""
        if not self._source:
            raise InvalidRequest("this model has no chat template; use /v1/completions", "messages")
        try:
            text = self._render([self._escaped(message) for message in messages], prompt=True)
        except (TemplateError, TypeError) as error:
            raise InvalidRequest(f"the chat template refused: {error}", "messages") from error
        if self._vision:
            runs = re.split(_any_of(self._vision.placeholders.values()), text)
            if len(runs) != len(media_texts) + 1:
                raise InvalidRequest("the chat template has no place for the media", "messages")
            text = "".join(run + media for run, media in zip(runs, [*media_texts, ""], strict=True))

        if self._wedge not in text:
            return self._tokenizer.encode(text)
        tokens: list[int] = []
        for index, run in enumerate(self._specials.split(text)):
            if index % 2:
                tokens.append(self._tokenizer.special[run])
            elif run:
                tokens += self._tokenizer.encode_literally(run.replace(self._wedge, ""))
        return tokens

    def _escaped(self, message: Message) -> Message:
        def escape(text: str) -> str:
            return self._markers.sub(lambda m: m[0][0] + self._wedge + m[0][1:], text)

        parts = tuple(escape(part) if isinstance(part, str) else part for part in message.parts)
        return Message(message.role, parts)

    def _probe(self, count: int) -> str:
        try:
            return self._render(_PROBE[:count], prompt=count == 1) if self._source else ""
        except TemplateError:
            return ""

    def _render(self, messages: Sequence[Message], *, prompt: bool) -> str:
        chat = [{"role": message.role, "content": self._content(message)} for message in messages]
        return str(
            self._tokenizer.transformers.apply_chat_template(
                chat, chat_template=self._source, add_generation_prompt=prompt, tokenize=False
            )
        )

    def _content(self, message: Message) -> Any:
        if self._vision is None:
            return "\n".join(part for part in message.parts if isinstance(part, str))
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "video" if isinstance(part, Video) else "image"}
            for part in message.parts or ("",)
        ]


def _any_of(strings: Iterable[str]) -> str:
    """A pattern for the longest of `strings` that matches."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"
