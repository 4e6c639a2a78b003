"""Tool calls: how a model spells them, and the grammar that holds it to that."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from epd.errors import InvalidRequest
from epd_gateway.request import Function, Media, Message, Request, ToolCall
from epd_gateway.text.grammar import GrammarSource, format_rule, json_rule
from epd_gateway.text.tokenizer import Tokenizer

_NO_ARGUMENTS: dict[str, object] = {"properties": {}}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}


@dataclass(frozen=True)
class CallFormat:
    """A call is `header(name)`, a JSON object of arguments, and `footer`."""

    opening_tag: str  # empty where a call is the whole reply
    closing_tag: str
    arguments_key: str

    def header(self, name: str) -> str:
        start = f"{self.opening_tag}\n" if self.opening_tag else ""
        return f'{start}{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    @property
    def footer(self) -> str:
        return f"}}\n{self.closing_tag}" if self.closing_tag else "}"

    def spell(self, call: ToolCall) -> str:
        return self.header(call.name) + json.dumps(call.arguments, ensure_ascii=False) + self.footer


TAGGED = CallFormat("<tool_call>", "</tool_call>", "arguments")
"""Qwen's and Hermes', and ours for a template that has no format."""
BARE = CallFormat("", "", "parameters")
"""Llama 3's."""


def call_source(
    request: Request, format: CallFormat, tokenizer: Tokenizer, end_tokens: Sequence[int]
) -> GrammarSource:
    """The grammar of a reply that may or must call tools."""
    chat = request.chat
    free = chat.tool_choice.type == "auto"
    if request.options.structured_outputs:
        raise InvalidRequest(
            "structured_outputs cannot be combined with tools; use response_format",
            "structured_outputs",
        )
    calls = " | ".join(
        f"{json.dumps(format.header(function.name).removeprefix(format.opening_tag))} "
        + _arguments_rule(function, free)
        for function in chat.callable
    )
    tags = [_tag_rule(tag, tokenizer) for tag in (format.opening_tag, format.closing_tag)]
    footer = json.dumps(format.footer.removesuffix(format.closing_tag))
    several = (
        format.opening_tag and chat.parallel_tool_calls and chat.tool_choice.type != "function"
    )
    rules = [
        f"call: ({calls}) {footer} {tags[1]}",
        f'calls: call ("\\n" {tags[0]} call)*' if several else "calls: call",
    ]
    if not free:
        start = f"{tags[0]} calls"
    elif answer := format_rule(request.options):
        start = f"{tags[0]} calls | {answer}"
    else:
        start, more = _free_text_rules(format, tokenizer, end_tokens)
        rules += more
    return GrammarSource("lark", "\n".join([f"start: {start}", *rules]), "tools")


def _arguments_rule(function: Function, free: bool) -> str:
    # A schema also fixes the order of its properties. A model that knows its tools, and was not
    # asked to be strict, does better without that.
    if free and not function.strict:
        return json_rule({"type": "object"})
    schema = {**(function.parameters or _NO_ARGUMENTS), "type": "object"}
    if "properties" in schema and not _COMBINERS.intersection(schema):
        schema.setdefault("additionalProperties", False)  # a function takes no invented argument
    return json_rule(schema, lenient=not function.strict, coerce_one_of=not function.strict)


def _tag_rule(tag: str, tokenizer: Tokenizer) -> str:
    if tag in tokenizer.added:
        return f"<[{tokenizer.added[tag]}]>"
    return json.dumps(tag) if tag else ""


def _free_text_rules(
    format: CallFormat, tokenizer: Tokenizer, end_tokens: Sequence[int]
) -> tuple[str, list[str]]:
    """Any text, which calls may follow. To llguidance, added tokens are not text."""
    tag = format.opening_tag
    others = {id_ for text, id_ in tokenizer.added.items() if text != tag} - set(end_tokens)
    marker = f"<[{','.join(map(str, sorted(others)))}]>" if others else '""'
    rules = [f"text: (TEXT? {marker})*", "TEXT: /(.|\\n)+/", "ANSWER: /[^{](.|\\n)*/"]
    if not tag:  # Llama may put a marker before a call
        return f"{marker}? (calls | ANSWER ({marker} TEXT?)*)?", rules
    if tag in tokenizer.added:
        return f"text TEXT? ({_tag_rule(tag, tokenizer)} calls)?", rules
    return "text (TEXT? | opened calls)", [*rules, f"opened[lazy]: TEXT? {json.dumps(tag)}"]


def as_plain_chat(messages: Sequence[Message], tools: Sequence[Function]) -> list[Message]:
    """Writes tools, calls and results into ordinary messages, for a template that has no tools."""
    plain = list(_plain_messages(messages))
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool.description_json(), ensure_ascii=False) for tool in tools)
    example = f"{TAGGED.header('NAME')}ARGUMENTS{TAGGED.footer}"
    guide = f"You can call these tools:\n{listing}\n\nWrite a call like this:\n{example}"
    if plain[0].role == "system":
        return [replace(plain[0], parts=_joined([*plain[0].parts, f"\n\n{guide}"])), *plain[1:]]
    return [Message("system", (guide,)), *plain]


def _plain_messages(messages: Sequence[Message]) -> Iterator[Message]:
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            parts = [
                part
                for result in run
                for part in ("\n", "<tool_response>\n", *result.parts, "\n</tool_response>")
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
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    return tuple(joined)
