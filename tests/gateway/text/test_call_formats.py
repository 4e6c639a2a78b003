"""Qwen3.5's and Gemma 4's calls: what the grammar allows is read as JSON that fits the schema."""

import json
import uuid
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field

from epd.errors import InvalidRequest
from epd.plan import Sampling, Ticket
from epd_gateway.budget import MemoryBudget
from epd_gateway.request import ChatOptions, Function, Message, Options, Request, ToolCall
from epd_gateway.text.calls.gemma_calls import GEMMA
from epd_gateway.text.calls.grammar import call_source
from epd_gateway.text.calls.json_calls import BARE, TAGGED
from epd_gateway.text.calls.parser import CallParser
from epd_gateway.text.calls.rules import Rules
from epd_gateway.text.calls.xml_calls import XML
from epd_gateway.text.chat import ChatTemplate
from epd_gateway.text.compiler import Compiler
from epd_gateway.text.schemas import Schemas
from tests.support.thinkers import GEMMA_TEMPLATE, XML_TEMPLATE

both = pytest.mark.parametrize("format", [XML, GEMMA], ids=["xml", "gemma"])
TEMPLATES = {XML: XML_TEMPLATE, GEMMA: GEMMA_TEMPLATE}


class Tree(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    label: Annotated[str, Field(max_length=2)]
    children: Annotated[list["Tree"], Field(max_length=1)] = []


class Order(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    code: Annotated[str, Field(pattern=r"^\d{2}/[a-c]$|^none$")]
    size: Literal["S", "L", 3]
    count: Annotated[int, Field(ge=-5, le=40)]
    note: Annotated[str, Field(min_length=1, max_length=5)] | None = None
    gift: bool = False
    at: tuple[Annotated[float, Field(ge=0, le=1, multiple_of=0.25)], bool] | None = None
    tree: Tree | None = None
    id: uuid.UUID | None = None
    odd: Literal[1] = Field(1, alias="xml:lang")


def read(format, function, text, size=1):
    parser, said, calls = CallParser(format, [Function(name="f2"), function]), "", {}
    for start in range(0, len(text), size):
        piece, deltas = parser.push(text[start : start + size])
        said += piece
        for delta in deltas:
            calls[delta.index] = calls.get(delta.index, "") + delta.arguments
    return said + parser.finish(), list(calls.values())


def typed(**kinds):
    properties = {name: {"type": kind} for name, kind in kinds.items()}
    return Function(name="f", parameters={"properties": properties})


TEXTS = st.lists(st.sampled_from([*'a1 \n"\\{},:<é', "</parameter>", "<|", "null"])).map("".join)
TEXTS = TEXTS.filter(lambda text: "\n</parameter>" not in f"\n{text}")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@both
@given(text=TEXTS, value=VALUES, size=st.integers(1, 40))
def test_calls_are_read_back_wherever_the_text_is_cut(format, text, value, size):
    arguments = {"text": text, "list": [value], "n": 7}
    calls = [format.spell(ToolCall("", "f", each)) for each in (arguments, {})]
    function = typed(text="string", list="array", n="integer")
    said, found = read(format, function, "Well.\n\n" + format.separator.join(calls), size)
    assert (said, list(map(json.loads, found))) == ("Well.", [arguments, {}])


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        ("string", "007", "007"),
        ("string", "null", "null"),
        ("string", '"a"', '"a"'),
        ("string", " a\n", " a\n"),
        (["string", "null"], "None", None),
        (["string", "null"], "None at all", "None at all"),
        (["string", "integer"], "12", 12),
        (["string", "integer"], "1.5", "1.5"),
        ("number", "12", 12),
        ("boolean", "True", True),
        ("integer", "many", "many"),
        ("number", "NaN", "NaN"),
        (None, "[1]", [1]),
        (None, "one", "one"),
    ],
)
def test_an_xml_value_has_the_type_that_its_schema_gives(kind, written, value):
    _, (arguments,) = read(XML, typed(a=kind), XML.spell(ToolCall("", "f", {"a": written})))
    assert json.loads(arguments) == {"a": value}


@both
def test_a_string_streams_before_it_ends(format):
    text = format.spell(ToolCall("", "f", {"a": "Once upon a time"}))
    assert read(format, typed(a="string"), text.partition(" a time")[0])[1] == ['{"a": "Once upon']


@pytest.fixture
def matcher(words, grammars):
    def compile(format, parameters, strict=True, tool_choice="required", max_bytes=1 << 20):
        tools = [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]
        request = Request((), Options(), chat=ChatOptions(tools=tools, tool_choice=tool_choice))
        ends = (words.special["<|im_end|>"],)
        rules, schemas = Rules(words.added, max_bytes), Schemas(max_bytes)
        grammar = call_source(request, format, rules, schemas, ends).text
        return grammars.compile(
            Ticket(), Sampling(max_tokens=1, grammar=grammar, stop_token_ids=ends), []
        )

    return compile


def bits(matcher, tokens):
    return np.unpackbits(matcher.allowed(tokens, 0), bitorder="little")


def allows(matcher, words, text):
    tokens = words.encode(f"{text}<|im_end|>")
    return all(bits(matcher, tokens[:count])[token] for count, token in enumerate(tokens))


@both
async def test_whatever_a_strict_grammar_allows_is_valid(format, matcher, words):
    schema, end, seen = Order.model_json_schema(), words.special["<|im_end|>"], set()
    for seed in range(25):
        rng, tokens, running = np.random.default_rng(seed), [], await matcher(format, schema)
        while not (mask := bits(running, tokens))[end]:
            tokens.append(int(rng.choice(mask.nonzero()[0])))
        _, (arguments,) = read(format, Function(name="f", parameters=schema), words.decode(tokens))
        Order.model_validate_json(arguments)
        seen |= {name for name, value in json.loads(arguments).items() if value is not None}
    assert seen == set(schema["properties"])


@both
async def test_a_strict_grammar_allows_what_is_valid_and_no_more(format, matcher, words):
    async def takes(**changes):
        arguments = {"code": "12/a", "size": "S", "count": 3} | changes
        call = ToolCall("", "f", {k: v for k, v in arguments.items() if v != ...})
        return allows(await matcher(format, Order.model_json_schema()), words, format.spell(call))

    tree = {"label": "", "children": [{"label": '"\n'}]}
    for good in (
        {},
        {"code": "none", "size": 3},
        {"note": None},
        {"at": [0.25, True], "tree": tree},
    ):
        assert await takes(**good), good
    for bad in ({"code": "12/ab"}, {"size": "M"}, {"count": 41}, {"count": ...}, {"more": 1}):
        assert not await takes(**bad), bad


@both
async def test_auto_allows_text_and_any_well_formed_calls(format, matcher, words):
    async def takes(text):
        return allows(await matcher(format, {}, strict=False, tool_choice="auto"), words, text)

    call = format.spell(ToolCall("", "f", {"a b": "x\n<y", "c": [{"d": None}, -1.5e3], "e": ""}))
    for good in ("", "Just <text>.", call, f"So:\n\n{call}{format.separator}{call}"):
        assert await takes(good), good
    for bad in (call.replace("f", "g"), call.removesuffix(format.closing_tag), f"{call}more"):
        assert not await takes(bad), bad


@both
@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^(?!-)[a-z]+$"}, "pattern"),
        ({"type": "string", "maxLength": "9"}, "maxLength"),
        ({"type": "colour"}, "colour"),
        ({"$ref": "#/$defs/missing"}, "nowhere"),
        ({"$ref": "#/properties/a"}, "circle"),
        ({"anyOf": 5}, "list"),
    ],
)
async def test_what_cannot_be_enforced_is_refused_only_if_strict(format, matcher, schema, reason):
    parameters = {"properties": {"a": schema}, "required": ["a"]}
    with pytest.raises(InvalidRequest, match=f"schema of f cannot be enforced: .*{reason}"):
        await matcher(format, parameters)
    assert bits(await matcher(format, parameters, strict=False), []).sum() == 1


@both
async def test_a_tool_may_have_hundreds_of_optional_parameters(format, words):
    parameters = {"properties": {f"p{n}": {"type": "boolean"} for n in range(500)}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    request = Request((), Options(), chat=ChatOptions(tools=tools, tool_choice="required"))

    def build(schemas):
        return call_source(request, format, Rules(words.added, 1 << 20), schemas, [0])

    assert "p499" in await Compiler(1 << 20, MemoryBudget(4 << 30)).compile(b"", build)


@both
async def test_references_cannot_blow_a_grammar_up(format, matcher):
    properties = {f"p{n}": {"anyOf": [{"$ref": "#/$defs/big"}]} for n in range(99)}
    parameters = {"properties": properties, "$defs": {"big": {"enum": list(range(999))}}}
    with pytest.raises(InvalidRequest, match="--max-grammar-bytes"):
        await matcher(format, parameters, max_bytes=20_000)


@both
def test_a_template_shows_its_format_and_loses_no_arguments(thinker, words, format):
    template = ChatTemplate(thinker, words, TEMPLATES[format])
    whole, cut_off = ToolCall("a", "f", {"at": [1, "x"]}), ToolCall("b", "f", '{"at": "w1')
    messages = [
        Message("user", ("Go.",)),
        Message("assistant", ("w0",), tool_calls=(whole, cut_off)),
        Message("tool", ("w2",), tool_call_id="b"),
    ]
    text = words.decode(template.encode(messages, [], ChatOptions()))
    assert template.dialect.call_format is format and format.spell(whole) in text
    assert text.index("w0") < text.index("w1") < text.index("w2")


@both
def test_a_thought_and_a_call_without_an_id_reach_the_template(thinker, words, format):
    template, call = ChatTemplate(thinker, words, TEMPLATES[format]), ToolCall("", "f", {})
    answer = Message("assistant", (), reasoning="w0", tool_calls=(call, call))

    def prompt(answer):
        results = [Message("tool", (text,)) for text in ("w1", "w2")]
        messages = [Message("user", ("Go.",)), answer, *results]
        return words.decode(template.encode(messages, [], ChatOptions()))

    text = prompt(replace(answer, reasoning_is_content=True))
    assert text == prompt(answer) and text.index("w0") < text.index("w1") < text.index("w2")
    assert text.count("w1") == 1


PIECES = [*'a1 \n"\\{}[],:<>é', "</parameter>", "\n</parameter>\n", "<parameter=a>\n", '<|"|>']
PIECES += ["<parameter=", "</function>", "None", "1e999", "[" * 300, "\ud7ff", "\x00"]
ODD = {"properties": {"a": {"type": ["string", "array"]}}, "additionalProperties": {"$ref": "#"}}


@pytest.mark.parametrize("format", [TAGGED, BARE, XML, GEMMA], ids=["json", "bare", "xml", "gemma"])
@given(data=st.data(), parameters=st.sampled_from([None, ODD, {"$ref": "#"}, {"anyOf": [1]}]))
def test_any_text_is_read_alike_wherever_it_is_cut(format, data, parameters):
    own = [format.header("f"), format.header("f2")[:-2], format.footer, format.opening_tag]
    pieces = st.sampled_from(own) | st.sampled_from(PIECES) | st.text(max_size=3)
    text = data.draw(st.sampled_from(["", own[0]])) + "".join(data.draw(st.lists(pieces)))
    function = Function(name="f", parameters=parameters)
    said, calls = read(format, function, text, data.draw(st.integers(1, 9)))
    assert (said, calls) == read(format, function, text, len(text) + 1)
    assert calls or said == text
