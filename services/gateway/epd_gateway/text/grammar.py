"""What a request demands of its output's form, as the text of a grammar."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from epd.errors import InvalidRequest
from epd_gateway.request import Options, StructuredOutputs
from epd_gateway.text.schemas import Schemas

# With free whitespace, a model that is unsure writes blanks until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance cannot tell that the branches of a `oneOf` are apart if they are references.
_GUIDANCE = _SPACING | {"coerce_one_of": True}


@dataclass(frozen=True)
class GrammarSource:
    kind: Literal["lark", "grammar", "regex", "choice"]  # llguidance's names
    text: str
    param: str


def json_rule(schema: Mapping[str, Any], **options: object) -> str:
    """A Lark expression for JSON that is valid under `schema`."""
    return "%json " + json.dumps({**schema, "x-guidance": _GUIDANCE | options})


def format_rule(options: Options, schemas: Schemas) -> str | None:
    """The Lark expression for `response_format`, unless that is plain text."""
    wanted = options.response_format
    if wanted.type == "text":
        return None
    if not (given := wanted.json_schema):
        return json_rule({"type": "object"})
    return json_rule(schemas.read(given.schema_, given.strict, "response_format").schema)


def output_source(options: Options, schemas: Schemas) -> GrammarSource:
    """For options that demand a form."""
    rule = format_rule(options, schemas)
    if rule and options.structured_outputs:
        raise InvalidRequest(
            "give either response_format or structured_outputs", "structured_outputs"
        )
    if options.structured_outputs:
        return _structured_source(options.structured_outputs, schemas)
    return GrammarSource("lark", f"start: {rule}", "response_format")


def _structured_source(wanted: StructuredOutputs, schemas: Schemas) -> GrammarSource:
    if wanted.regex is not None:
        return GrammarSource("regex", wanted.regex, "structured_outputs.regex")
    if wanted.choice is not None:
        choices = json.dumps(wanted.choice)
        return GrammarSource("choice", choices, "structured_outputs.choice")
    if wanted.grammar is not None:
        return GrammarSource("grammar", wanted.grammar, "structured_outputs.grammar")
    spacing: dict[str, object] = {}
    if wanted.disable_any_whitespace or wanted.whitespace_pattern is not None:
        spacing = {"item_separator": ",", "key_separator": ":"}
    if wanted.whitespace_pattern:
        spacing["whitespace_pattern"] = wanted.whitespace_pattern
    param = "structured_outputs.json"
    given = {"type": "object"} if wanted.json_ is None else wanted.json_
    rule = json_rule(schemas.read(given, True, param).schema, **spacing)
    return GrammarSource("lark", f"start: {rule}", param)
