"""Finds out, by rendering small chats, what a chat template can be given without losing it."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from epd_gateway.request import Image, Media, Message, ToolCall, Video
from epd_gateway.text.calls.format import CallFormat
from epd_gateway.text.calls.gemma_calls import GEMMA
from epd_gateway.text.calls.json_calls import BARE, TAGGED
from epd_gateway.text.calls.plain import as_plain_chat
from epd_gateway.text.calls.xml_calls import XML

Json = dict[str, Any]
Render = Callable[..., str]

_MARK = "a1b2c3"
_CALL = ToolCall("c0123456d", "probe", {"value": 1})
_TOOLS = [{"name": "probe", "description": "d4e5f6", "parameters": {"type": "object"}}]
_IMAGE = Image(b"", "low", "")
_FORMATS = (TAGGED, BARE, XML, GEMMA)


class Dialect:
    """Templates differ in the roles that they show, and in taking a string or a list of parts."""

    def __init__(self, render: Render, sees_media: bool) -> None:
        self._render = render
        self._takes_parts: dict[str, bool] = {}
        self._sees_media = sees_media
        question = [Message("user", ("a",))]
        self._learn("user", [])
        self._learn("assistant", question)
        self._has_system = self._learn("system", [], question)
        history = [*question, Message("assistant", ("b",))]
        late = self._try([*history, Message("system", (_MARK,)), *question])
        self._has_late_system = _MARK in late
        self._alternates = bool(self._try(question)) and not self._try(question * 2)

        asked, answered = self._try(question, prompt=True), self._try(history)
        self.layout = asked + answered
        self.supplies_space = bool(asked) and answered.startswith(f"{asked} b")
        """Whether the template puts a space before a reply, which the reply then must not keep."""

        called = [*question, Message("assistant", (), tool_calls=(_CALL,))]
        text = self._try(called, _TOOLS)
        self._own_format: CallFormat | None = None
        if "d4e5f6" in text and self._learn("tool", called):
            self._own_format = next((f for f in _FORMATS if f.spell(_CALL) in text), None)
        self.call_format = self._own_format or TAGGED
        unpaired = [*called, Message("tool", (_MARK,))]
        self._pairs_by_id = self._own_format is not None and _MARK not in self._try(unpaired)
        self._results_show_media = self._own_format is not None and self._shows_media(called)
        busy = Message("assistant", (_MARK,), tool_calls=(_CALL, _CALL))
        text = self._try([*question, busy], _TOOLS)
        self._calls_stand_alone = _MARK not in text
        thinks = replace(busy, parts=(), reasoning=_MARK)
        text_follows = 0 <= text.find(self.call_format.header(_CALL.name)) < text.find(_MARK)
        thinks_before_calls = _MARK in self._try([*question, thinks], _TOOLS)
        self._text_ends_the_turn = text_follows and thinks_before_calls
        answer = Message("assistant", ("b",), reasoning=_MARK)
        self._knows_reasoning = thinks_before_calls or _MARK in self._try([*question, answer])

    def translate(
        self, messages: Sequence[Message], tools: Sequence[Json]
    ) -> tuple[list[Json], list[Json] | None]:
        """The template's `messages` and `tools`."""
        messages = _with_one_system_first(list(map(self._with_thought_placed, messages)))
        if self._own_format is None:
            messages, tools = as_plain_chat(messages, tools), ()
        else:
            if self._pairs_by_id:
                messages = list(_with_call_ids(messages))
            if self._own_format.needs_mapping:
                messages = list(map(_with_mappings, messages))
            if self._calls_stand_alone:
                messages = list(_with_calls_apart(messages))
            if not self._results_show_media:
                messages = list(_with_tool_media_moved(messages))
            if self._text_ends_the_turn:
                messages = _with_remarks_as_reasoning(messages)
        shown = [
            replace(message, role="user")
            if message.role == "system" and not (self._has_late_system if i else self._has_system)
            else message
            for i, message in enumerate(messages)
        ]
        if self._alternates:
            shown = list(_with_users_joined(shown))
        return [self._message(message) for message in shown], _tools(tools)

    def _with_thought_placed(self, message: Message) -> Message:
        if message.reasoning and message.reasoning_is_content and not self._knows_reasoning:
            return replace(message, parts=(message.reasoning, *message.parts), reasoning=None)
        return message

    def _learn(self, role: str, before: list[Message], after: Sequence[Message] = ()) -> bool:
        """Returns whether the template shows such a message at all."""
        for takes_parts in (True, False) if self._sees_media else (False, True):
            self._takes_parts[role] = takes_parts
            text = self._try([*before, Message(role, (_MARK,), tool_call_id=_CALL.id), *after])
            # A template that expects a string may print a list as Python or JSON does.
            listed = takes_parts and (f"'{_MARK}'}}" in text or f'"text": "{_MARK}"' in text)
            if _MARK in text and not listed:
                return True
        self._takes_parts[role] = self._takes_parts.get("user", False)
        return False

    def _shows_media(self, called: list[Message]) -> bool:
        """In a tool's result."""
        without, with_image = (
            self._try([*called, Message("tool", parts, tool_call_id=_CALL.id)])
            for parts in (("a",), ("a", _IMAGE))
        )
        return len(with_image) > len(without)

    def _try(
        self, messages: Sequence[Message], tools: Sequence[Json] = (), prompt: bool = False
    ) -> str:
        chat = [self._message(message) for message in messages]
        try:
            return self._render(chat, tools=_tools(tools), add_generation_prompt=prompt)
        except Exception:  # a template is a program, and may fail in any way
            return ""

    def _message(self, message: Message) -> Json:
        fields: Json = {"role": message.role, "content": self._content(message)}
        extras = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_call_id": message.tool_call_id,
            "tool_calls": [_call(call) for call in message.tool_calls],
        }
        return fields | {name: value for name, value in extras.items() if value}

    def _content(self, message: Message) -> str | list[Json]:
        if not self._takes_parts[message.role]:
            # Media in such a message leave no placeholder, and the caller counts those.
            return "\n".join(part for part in message.parts if isinstance(part, str))
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "video" if isinstance(part, Video) else "image"}
            for part in message.parts or ("",)
        ]


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tools(tools: Sequence[Json]) -> list[Json] | None:
    return [{"type": "function", "function": tool} for tool in tools] or None


def _with_one_system_first(messages: Sequence[Message]) -> Sequence[Message]:
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    parts = [part for message in leading for part in message.parts]
    texts = [part for part in parts if isinstance(part, str)]
    if not leading or len(texts) < len(parts):
        return messages
    return [replace(leading[0], parts=("\n".join(texts),)), *messages[len(leading) :]]


def _with_users_joined(messages: Sequence[Message]) -> Iterator[Message]:
    for are_users, run in itertools.groupby(messages, lambda message: message.role == "user"):
        if are_users:
            first, *others = run
            more = (part for message in others for part in ("\n", *message.parts))
            yield replace(first, parts=(*first.parts, *more))
        else:
            yield from run


def _with_call_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """The template would drop a result without an id, as a function's and Ollama's are."""
    numbers, unanswered = itertools.count(), deque[str]()
    for message in messages:
        if message.tool_calls:
            calls = [replace(c, id=c.id or f"call{next(numbers):05}") for c in message.tool_calls]
            unanswered = deque(call.id for call in calls)
            message = replace(message, tool_calls=tuple(calls))
        elif message.role == "tool" and unanswered:
            in_order = unanswered.popleft()
            message = replace(message, tool_call_id=message.tool_call_id or in_order)
        yield message


def _with_mappings(message: Message) -> Message:
    """The template would drop other arguments, such as those of a call that was cut off."""
    calls = (
        call
        if isinstance(call.arguments, dict)
        else replace(call, arguments={"arguments": call.arguments})
        for call in message.tool_calls
    )
    return replace(message, tool_calls=tuple(calls))


def _with_remarks_as_reasoning(messages: Sequence[Message]) -> list[Message]:
    """Gemma's template takes the text beside a call for the final answer, after the results.

    It would end the turn that the model is to go on with, so in that turn it joins the reasoning.
    """
    moved = list(messages)
    for index in reversed(range(len(moved))):
        if (message := moved[index]).role == "user":
            break
        texts = [part for part in message.parts if isinstance(part, str)]
        if message.tool_calls and len(texts) == len(message.parts):
            reasoning = "\n".join(filter(None, [message.reasoning, *texts]))
            moved[index] = replace(message, parts=(), reasoning=reasoning)
    return moved


def _with_calls_apart(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if any(message.parts) or not message.tool_calls:
            yield replace(message, tool_calls=())
        yield from (Message("assistant", (), tool_calls=(call,)) for call in message.tool_calls)


def _with_tool_media_moved(messages: Sequence[Message]) -> Iterator[Message]:
    """The media of a run of tool results follow it, in a user's message."""
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        media: list[Media] = []
        for message in run:
            yield message
            media += [part for part in message.parts if not isinstance(part, str)]
        if are_results and media:
            yield Message("user", tuple(media))
