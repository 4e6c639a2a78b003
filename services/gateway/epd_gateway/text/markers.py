"""Keeps what is typed in a chat from acting as one of its template's control tokens.

Messages cannot be tokenised one by one, since the joined text has other ids. So the markers in
them are broken up by a wedge, the template is rendered, and they are mended only to be spelt out.
"""

import secrets
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import regex

from epd_gateway.request import Message, ToolCall
from epd_gateway.text.tokenizer import any_of


class Markers:
    def __init__(self, markers: Collection[str], reply_tags: Collection[str]) -> None:
        """`reply_tags` stay tokens where a reply is replayed, or a system message describes one."""
        self.wedge = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
        self._all = _Breaker(markers, self.wedge)
        self._outside_replies = _Breaker(set(markers) - set(reply_tags), self.wedge)

    def escape(self, value: Any) -> Any:
        """Every string in a JSON value."""
        if isinstance(value, str):
            return self._all(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def escape_message(self, message: Message) -> Message:
        broken = self._outside_replies if message.role in ("assistant", "system") else self._all
        parts = (broken(p) if isinstance(p, str) else p for p in message.parts)
        calls = (ToolCall(*self.escape([c.id, c.name, c.arguments])) for c in message.tool_calls)
        return replace(
            message,
            parts=tuple(parts),
            name=self.escape(message.name),
            reasoning=self.escape(message.reasoning),
            tool_calls=tuple(calls),
            tool_call_id=self.escape(message.tool_call_id),
        )


class _Breaker:
    def __init__(self, markers: Collection[str], wedge: str) -> None:
        self._wedge = wedge
        self._whole = regex.compile(any_of(markers))
        self._starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._longest = max(map(len, self._starts), default=0)

    def __call__(self, text: str) -> str:
        # Unlike `re`, this lets go of the GIL, which a long text would keep from the event loop.
        text = self._whole.sub(self._broken, text, concurrent=True)
        # The start of a marker at the end of a part could be completed by the next part.
        end = len(text.rstrip())
        for start in range(max(end - self._longest, 0), end):
            if text[start:end] in self._starts:
                return text[: start + 1] + self._wedge + text[start + 1 :]
        return text

    def _broken(self, match: "regex.Match[str]") -> str:
        return str(match[0][0] + self._wedge + match[0][1:])
