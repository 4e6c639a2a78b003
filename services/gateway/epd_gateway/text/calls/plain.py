"""Tools for a chat template that has none."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from epd_gateway.request import Media, Message
from epd_gateway.text.calls.json_calls import TAGGED

RESULT_TAGS = ("<tool_response>", "</tool_response>")


def as_plain_chat(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Writes tools, calls and results into ordinary messages."""
    plain = list(_plain_messages(messages))
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = f"{TAGGED.header('NAME')}ARGUMENTS{TAGGED.footer}"
    guide = f"You can call these tools:\n{listing}\n\nWrite a call like this:\n{example}"
    if plain[0].role == "system":
        return [replace(plain[0], parts=_joined([*plain[0].parts, f"\n\n{guide}"])), *plain[1:]]
    return [Message("system", (guide,)), *plain]


def _plain_messages(messages: Sequence[Message]) -> Iterator[Message]:
    opening, closing = RESULT_TAGS
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            parts = [
                part
                for result in run
                for part in ("\n", f"{opening}\n", *result.parts, f"\n{closing}")
            ]
            yield Message("user", _joined(parts[1:]))
            continue
        for message in run:
            if message.tool_calls:
                calls = "\n".join(map(TAGGED.spell, message.tool_calls))
                parts = [*message.parts, "\n", calls] if any(message.parts) else [calls]
                message = replace(message, parts=_joined(parts), tool_calls=())
            yield message


def _joined(parts: Sequence[str | Media]) -> tuple[str | Media, ...]:
    joined: list[str | Media] = []
    for are_texts, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        if are_texts:
            joined.append("".join(map(str, run)))
        else:
            joined += run
    return tuple(joined)
