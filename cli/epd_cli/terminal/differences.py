"""Where two results of one request part, and what differed in their causes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from epd_cli.terminal.gateway import Json

Tokens = tuple[int, ...]

_CONTEXT_TOKENS = 8
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True)
class OtherToken:
    """The first token that differs. `was` or `now` is empty if that answer has ended."""

    choice: int
    position: int
    before: Tokens  # the last few that both have
    was: Tokens
    now: Tokens

    def describe(self, texts: Mapping[Tokens, str]) -> str:
        def shown(token: Tokens) -> str:
            return f"{token[0]} {texts[token]!r}" if token else "the end"

        after = f", after {texts[self.before]!r}," if self.before else ""
        where = f"token {self.position} of choice {self.choice}{after}"
        return f"{where} was {shown(self.was)} and is {shown(self.now)}"


def reply_of(result: Json) -> Json:
    return dict(result["response"]["body"])


def first_difference(old: Json, new: Json) -> OtherToken | str | None:
    """Tokens come first, then logprobs, then text. Older results have only the last two."""
    tokens = (result.get("replay", {}).get("token_ids", []) for result in (old, new))
    for choice, (was, now) in enumerate(zip(*tokens, strict=False)):
        if was is not None and now is not None and (at := _parting(was, now)) is not None:
            before = tuple(was[max(at - _CONTEXT_TOKENS, 0) : at])
            return OtherToken(choice, at, before, tuple(was[at : at + 1]), tuple(now[at : at + 1]))
    return next(_other_values("", _answer(old), _answer(new)), None)


def has_other_prompt(old: Json, new: Json) -> bool:
    return "replay" in old and bool(old["replay"]["prompt"] != new["replay"]["prompt"])


def fingerprint_change(old: Json, new: Json) -> tuple[str, ...]:
    """A heading, and a line for each part that changed."""
    was, now = (reply_of(result).get("system_fingerprint") for result in (old, new))
    if was is None:
        return ("The results are older than system_fingerprint, so the cause is unknown",)
    if was == now:
        return (f"system_fingerprint is {now}, as it was",)
    heading = f"system_fingerprint was {was} and is {now}"
    parts_was, parts_now = (result.get("replay", {}).get("parts") for result in (old, new))
    if not parts_was or not parts_now:
        return (f"{heading}. Its parts are unknown, since /cluster did not list them",)
    changes = (
        f"  {name}: was {parts_was.get(name, 'absent')}, is {parts_now.get(name, 'absent')}"
        for name in sorted({*parts_was, *parts_now})
        if parts_was.get(name) != parts_now.get(name)
    )
    return (heading, *changes)


def _answer(result: Json) -> Json:
    """The logprobs come before the text, since they name a token."""
    reply = reply_of(result)
    first = ("prompt_logprobs", "logprobs")
    choices = [{name: each.get(name) for name in first} | each for each in reply["choices"]]
    return {"prompt_logprobs": reply.get("prompt_logprobs"), "choices": choices}


def _other_values(path: str, was: Any, now: Any) -> Iterator[str]:
    """A field that the old reply lacks is no difference, nor is a tool call's random id."""
    if isinstance(was, dict) and isinstance(now, dict):
        for name in was:
            if name != "id":
                yield from _other_values(f"{path}.{name}".lstrip("."), was[name], now.get(name))
    elif isinstance(was, list) and isinstance(now, list):
        for index, pair in enumerate(zip_longest(was, now)):
            yield from _other_values(f"{path}[{index}]", *pair)
    elif isinstance(was, str) and isinstance(now, str):
        if (at := _parting(was, now)) is not None:
            was, now = (text[at : at + _SHOWN_CHARACTERS] for text in (was, now))
            yield f"{path}, from character {at}, was {was!r} and is {now!r}"
    elif was != now:
        was, now = (json.dumps(value)[:_SHOWN_CHARACTERS] for value in (was, now))
        yield f"{path} was {was} and is {now}"


def _parting(was: Sequence[Any], now: Sequence[Any]) -> int | None:
    return next((at for at, (a, b) in enumerate(zip_longest(was, now)) if a != b), None)
