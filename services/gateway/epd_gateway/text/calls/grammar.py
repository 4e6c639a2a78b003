"""The grammar of a reply that may or must call tools."""

from collections.abc import Sequence

from epd.errors import InvalidRequest
from epd_gateway.request import Function, Request
from epd_gateway.text.calls.format import CallFormat
from epd_gateway.text.calls.rules import Rules, literal
from epd_gateway.text.grammar import GrammarSource, format_rule
from epd_gateway.text.schemas import Schemas, Unenforceable

_NO_ARGUMENTS: dict[str, object] = {"properties": {}}
_ANY_ARGUMENTS: dict[str, object] = {"type": "object"}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}


def call_source(
    request: Request, format: CallFormat, rules: Rules, schemas: Schemas, end_tokens: Sequence[int]
) -> GrammarSource:
    chat = request.chat
    free = chat.tool_choice.is_free
    if request.options.structured_outputs:
        raise InvalidRequest(
            "structured_outputs cannot be combined with tools; use response_format",
            "structured_outputs",
        )
    calls = " | ".join(
        f"{literal(format.header(function.name).removeprefix(format.opening_tag))} "
        + _arguments_rule(function, free, format, rules, schemas)
        for function in chat.callable
    )
    opening, closing = rules.tag(format.opening_tag), rules.tag(format.closing_tag)
    footer = literal(format.footer.removesuffix(format.closing_tag))
    rules.define("call", f"({calls}) {footer} {closing}")
    several = opening and chat.parallel_tool_calls and chat.tool_choice.type != "function"
    rules.define(
        "calls", f"call ({literal(format.separator)} {opening} call)*" if several else "call"
    )
    if not free:
        start = f"{opening} calls"
    elif answer := format_rule(request.options, schemas):
        start = f"{opening} calls | {answer}"
    else:
        start = _free_text_rule(format.opening_tag, rules, end_tokens)
    return GrammarSource("lark", "\n".join([f"start: {start}", *rules.lines]), "tools")


def _arguments_rule(
    function: Function, free: bool, format: CallFormat, rules: Rules, schemas: Schemas
) -> str:
    # A schema also fixes the order of its properties. A model that knows its tools, and was not
    # asked to be strict, does better without that.
    if free and not function.strict:
        return format.arguments_rule(_ANY_ARGUMENTS, True, rules)
    schema = {**(function.parameters or _NO_ARGUMENTS), "type": "object"}
    if "properties" in schema and not _COMBINERS.intersection(schema):
        schema.setdefault("additionalProperties", False)  # a function takes no invented argument
    enforceable = schemas.read(schema, function.strict, "tools", function.name)
    try:
        with rules.all_or_none():
            return format.arguments_rule(enforceable.schema, function.strict, rules)
    except Unenforceable as error:
        if function.strict:
            raise enforceable.refusal(error) from None
    return format.arguments_rule(_ANY_ARGUMENTS, True, rules)


def _free_text_rule(tag: str, rules: Rules, end_tokens: Sequence[int]) -> str:
    """Any text, which calls may follow."""
    others = {id_ for text, id_ in rules.added_tokens.items() if text != tag} - set(end_tokens)
    marker = f"<[{','.join(map(str, sorted(others)))}]>" if others else '""'
    rules.define("text", f"(TEXT? {marker})*")
    rules.define("TEXT", r"/(.|\n)+/")
    if not tag:  # Llama may put a marker before a call
        rules.define("ANSWER", r"/[^{](.|\n)*/")
        return f"{marker}? (calls | ANSWER ({marker} TEXT?)*)?"
    if tag in rules.added_tokens:
        return f"text TEXT? ({rules.tag(tag)} calls)?"
    rules.define("opened[lazy]", f"TEXT? {literal(tag)}")
    return "text (TEXT? | opened calls)"
