"""What pydantic and Zod write for ordinary types holds, in every notation of arguments."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, grammar_from
from pydantic import BaseModel, Field

from epd.errors import InvalidRequest
from epd_gateway.budget import MemoryBudget
from epd_gateway.request import ChatOptions, Message, Options, Request, ToolCall
from epd_gateway.text.calls.gemma_calls import GEMMA
from epd_gateway.text.calls.grammar import call_source
from epd_gateway.text.calls.json_calls import TAGGED
from epd_gateway.text.calls.rules import Rules
from epd_gateway.text.calls.xml_calls import XML
from epd_gateway.text.compiler import Compiler
from epd_gateway.text.grammar import output_source
from epd_gateway.text.schemas import Schemas

every_format = pytest.mark.parametrize("format", [TAGGED, XML, GEMMA], ids=["json", "xml", "gemma"])
MAX_BYTES = 1 << 20
ID = "0f8fad5b-d9cb-469f-a165-70867728950e"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Pack(BaseModel):
    kind: Literal["pack"]
    leader: Annotated["Pack | Dog", Field(discriminator="kind")]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


def of(kind):
    return pydantic.create_model("Arguments", v=(kind, ...)).model_json_schema()


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


def text(**keywords):
    return holding({"type": "string", **keywords})


NUMBER, STRING = {"type": "number"}, {"type": "string"}
DOG = {"kind": "dog"}
ORDINARY = {  # a schema, values that it takes, and values that it does not
    "union": (of(int | list[int] | None), [1, [1], None], [1.5]),
    "discriminated": (
        of(Annotated[Cat | Dog, Field(discriminator="kind")]),
        [{"kind": "cat", "lives": 9}, DOG],
        [{"kind": "cat", "lives": 10}, {"kind": "cow"}, {}],
    ),
    "recursive": (
        of(Pack),
        [{"kind": "pack", "leader": {"kind": "pack", "leader": DOG}}],
        [{"kind": "pack", "leader": {"kind": "pack"}}],
    ),
    "enum": (of(Colour), ["red"], ["green"]),
    "date": (of(datetime.date), ["2024-02-29", "2025-12-31"], ["2025-02-31", "today"]),
    "datetime": (of(datetime.datetime), ["2025-01-31T09:30:00Z"], ["2025-01-31"]),
    "timedelta": (of(datetime.timedelta), ["P3DT4H", "PT5S"], ["P", "3 days"]),
    "uuid": (of(uuid.UUID), [ID], [ID[1:]]),
    "uuid4": (of(pydantic.UUID4), [ID], [ID.replace("-4", "-1")]),
    "url": (of(pydantic.HttpUrl), ["https://example.org/a?b=1"], ["a b"]),
    "path": (of(pathlib.Path), ["a b/c.txt"], []),
    "address": (of(ipaddress.IPv4Address), ["10.0.0.1"], ["10.0.0.256"]),
    "any address": (of(pydantic.IPvAnyAddress), ["10.0.0.1", "fe80::1"], ["here"]),
    "decimal": (of(decimal.Decimal), [1.25], []),
    "decimal of pydantic 2.12": (
        holding({"anyOf": [NUMBER, STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}),
        [1.25],
        ["."],
    ),
    "tuple": (of(tuple[int, str]), [[1, "a"]], [[1], ["a", 1], [1, "a", 2]]),
    "dictionary": (of(dict[str, int]), [{"a": 1}, {}], [{"a": "b"}]),
    "enum's dictionary": (of(dict[Colour, int]), [{"red": 1}], [{"green": 1}, {"red": "a"}]),
    "Zod's tuple": (
        holding({"type": "array", "items": [STRING], "additionalItems": NUMBER, "minItems": 1}),
        [["a"], ["a", 1, 2]],
        [[1], ["a", "b"]],
    ),
    "Zod's record": (
        holding({"type": "object", "propertyNames": STRING, "additionalProperties": NUMBER}),
        [{"a": 1}],
        [{"a": "b"}],
    ),
    "Zod's optional": (holding({"anyOf": [{"not": {}}, NUMBER]}), [1], ["a"]),
    "Zod's intersection": (
        holding({"allOf": [holding(NUMBER), {"properties": {"w": STRING}, "required": ["w"]}]}),
        [{"v": 1, "w": "a"}],
        [{"v": 1}, {"w": "a"}],
    ),
    "Zod's shared type": (
        holding(
            {"prefixItems": [NUMBER, {"$ref": "#/properties/v/prefixItems/0"}]} | {"type": "array"}
        ),
        [[1, 2]],
        [[1, "a"]],
    ),
    "Zod's e-mail": (
        text(format="email", pattern=r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@([a-z]+\.)+[a-z]{2,}$"),
        ["a.b@example.org"],
        [".a@example.org", "a..b@example.org", "a@example.o"],
    ),
    "Zod's own format": (text(format="starts_with", pattern="^ab.*"), ["abc"], ["cab"]),
    "Zod's bigint": (holding({"type": "integer", "format": "int64"}), [7], [7.5]),
}


@pytest.fixture
def takes(words, grammars):
    def takes(grammar, reply):
        matcher = LLMatcher(grammars._tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(words.encode(reply)) and matcher.is_accepting()

    return takes


@pytest.fixture(scope="session")
def calls(words):
    def calls(format, schema, strict=True):
        tools = [{"name": "other"}, {"name": "f", "parameters": schema, "strict": strict}]
        chat = ChatOptions(tools=[{"function": tool} for tool in tools], tool_choice="required")
        request = Request((Message("user", ()),), Options(), chat=chat)
        return lambda schemas: call_source(
            request, format, Rules(words.added, MAX_BYTES), schemas, [0]
        )

    return calls


def reply(schema, **strictness):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema, **strictness}}
    return lambda schemas: output_source(Options(response_format=wanted), schemas)


def built(build):
    return grammar_from("lark", build(Schemas(MAX_BYTES)).text)


def compiled(build):
    return Compiler(MAX_BYTES, MemoryBudget(4 << 30)).compile(b"", build)


def call(format, value):
    return format.spell(ToolCall("", "f", {"v": value}))


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_type_holds_in_a_reply_and_in_every_format_of_call(name, calls, takes):
    schema, good, bad = ORDINARY[name]
    expected = [True] * len(good) + [False] * len(bad)
    grammar = built(reply(schema))
    assert [takes(grammar, json.dumps({"v": value})) for value in good + bad] == expected
    for format in (TAGGED, XML, GEMMA):
        grammar = built(calls(format, schema))
        assert [takes(grammar, call(format, value)) for value in good + bad] == expected, format


def test_a_dictionarys_keys_follow_their_type(takes):
    grammar = built(reply(of(dict[uuid.UUID, int])))
    assert [takes(grammar, json.dumps({"v": {key: 1}})) for key in (ID, "a")] == [True, False]


def test_a_reference_by_anchor_is_followed(takes):
    schema = holding({"$ref": "#n"}) | {"$defs": {"n": {"$anchor": "n", **NUMBER}}}
    grammar = built(reply(schema))
    assert [takes(grammar, json.dumps({"v": value})) for value in (1, "a")] == [True, False]


BEYOND = {  # a schema, the reason, a value that a loose one takes, and one that it does not
    "lookahead": (text(pattern="^(?!-)[a-z-]+$"), "looks around", "-a", "A"),
    "set": (of(set[int]), "uniqueItems", [1, 2], ["a"]),
    "closed": (holding(NUMBER | {"unevaluatedProperties": False}), "unevaluated", 1, ...),
    "JavaScript's class": (text(pattern="^[^]+$"), "character class", "a b", ...),
    "no value": (holding({"type": "integer", "minimum": 5, "maximum": 1}), "minimum", 3, "a"),
    "unknown type": (holding({"type": "colour"}), "colour", [1], ...),
}


@every_format
@pytest.mark.parametrize("name", BEYOND)
async def test_a_strict_tool_is_refused_by_place_and_a_loose_one_follows_the_rest(
    name, format, calls, takes
):
    schema, reason, good, bad = BEYOND[name]
    refusal = rf"tools: the schema of f cannot be enforced: .*{reason}.* \(at #/properties/v\)"
    with pytest.raises(InvalidRequest, match=refusal):
        await compiled(calls(format, schema))
    grammar = await compiled(calls(format, schema, strict=False))
    assert takes(grammar, call(format, good))
    assert not takes(grammar, format.spell(ToolCall("", "f", {})))
    assert bad is ... or not takes(grammar, call(format, bad))


async def test_a_reply_is_held_to_all_of_its_schema_unless_that_is_not_strict(takes):
    schema = holding({"$ref": "#/$defs/Tags"}) | {"$defs": {"Tags": of(set[int])}}
    with pytest.raises(InvalidRequest, match=r"uniqueItems .*\(at #/\$defs/Tags/properties/v\)"):
        await compiled(reply(schema))
    grammar = await compiled(reply(schema, strict=False))
    assert [takes(grammar, json.dumps({"v": {"v": [v]}})) for v in (1, "a")] == [True, False]


KEYWORDS = """type enum const $ref $defs allOf anyOf oneOf not properties patternProperties required
additionalProperties propertyNames items prefixItems additionalItems minItems maxItems minLength
maxLength minimum maximum multipleOf pattern format minProperties discriminator propertyName v"""
WORDS = ["object", "array", "string", "integer", "null", "v", "uuid", "", "#", "#/properties/v"]
WORDS += ["#/$defs/v", "#/items/0", "#v", "(", "[", "(?=a", r"\1", "^a|b$", "\n/", '<|"|>']
JSON = st.recursive(
    st.sampled_from([*WORDS, None, True, False, 0, 2, -1, 0.5, 2**70, 1e308]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=4)
    ),
    max_leaves=12,
)
SCHEMAS = st.dictionaries(st.sampled_from(KEYWORDS.split()), JSON, max_size=4)


@example(schema={"propertyNames": {"$ref": "#"}}, strict=False)
@given(schema=SCHEMAS, strict=st.booleans())
def test_any_schema_gives_a_grammar_or_a_refusal(calls, schema, strict):
    for root in (holding(schema), schema | {"type": "object"}):
        builds = [calls(format, root, strict) for format in (TAGGED, XML, GEMMA)]
        for build in (*builds, reply(root, strict=strict)):
            try:
                assert build(Schemas(MAX_BYTES)).text.startswith("start: ")
            except InvalidRequest as error:
                assert strict and "cannot be enforced" in str(error)


@settings(max_examples=10)
@given(schema=SCHEMAS, format=st.sampled_from([TAGGED, XML, GEMMA]))
async def test_no_loose_tool_is_refused(calls, schema, format):
    assert await compiled(calls(format, holding(schema), strict=False))
