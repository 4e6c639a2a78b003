"""Templates of every habit lose nothing, and calls are held to their format and read back."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend

from epd.errors import InvalidRequest, StartupError
from epd.models.checkpoint import Checkpoint
from epd.models.registry import open_model
from epd.plan import Sampling, Ticket
from epd_decode.grammar import Grammars
from epd_gateway.request import ChatOptions, Function, Image, Message, Options, Request, ToolCall
from epd_gateway.text.calls.grammar import call_source
from epd_gateway.text.calls.json_calls import BARE, TAGGED
from epd_gateway.text.calls.parser import CallParser
from epd_gateway.text.calls.rules import Rules
from epd_gateway.text.chat import ChatTemplate
from epd_gateway.text.schemas import Schemas
from epd_gateway.text.tokenizer import Tokenizer

IMAGE = Image(b"", "low", "")
NUMBER = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [
    {"function": {"name": "look", "description": "about-look"}},
    {"function": {"name": "count", "parameters": NUMBER, "strict": True}},
]

PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
CALL = """{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}"""


def each_message(body, head=""):
    return head + "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"


def parts_for_users(otherwise):
    return "{% if m.role == 'user' %}" + PARTS + "{% else %}" + otherwise + "{% endif %}"


TEMPLATES = {
    "parts only": (each_message(PARTS), None),
    "adds strings": (each_message(parts_for_users("{{ m.content + '.' }}")), None),
    "prints strings": (each_message(parts_for_users("{{ m.content }}")), None),
    "no system": (each_message("{% if m.role != 'system' %}" + PARTS + "{% endif %}"), None),
    "system only first": (
        each_message("{% if m.role != 'system' or loop.first %}" + PARTS + "{% endif %}"),
        None,
    ),
    "tagged calls": (
        each_message(
            parts_for_users("{{ m.content + '' }}")
            + "{% for c in m.tool_calls %}<tool_call>\n"
            + CALL.replace("KEY", "arguments")
            + "\n</tool_call>{% endfor %}",
            "{{ tools | tojson }}",
        ),
        TAGGED,
    ),
    "only the text of a result's parts": (
        each_message(
            parts_for_users("{% for p in m.content %}{{ p.text }}{% endfor %}")
            + "{% for c in m.tool_calls %}<tool_call>\n"
            + CALL.replace("KEY", "arguments")
            + "\n</tool_call>{% endfor %}",
            "{{ tools | tojson }}",
        ),
        TAGGED,
    ),
    "one bare call, in place of the text": (
        each_message(
            "{% if 'tool_calls' in m %}{% set c = m.tool_calls[0] %}"
            + CALL.replace("KEY", "parameters")
            + "{% else %}"
            + parts_for_users("{{ m.content | tojson }}")
            + "{% endif %}",
            "{{ tools | tojson }}",
        ),
        BARE,
    ),
}


@pytest.fixture(scope="module")
def model(tiny_vlm):
    return open_model(str(tiny_vlm))


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(model.checkpoint)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_loses_nothing_of_an_agents_chat(model, tokenizer, name):
    source, format = TEMPLATES[name]
    template = ChatTemplate(model, tokenizer, source)
    calls = (ToolCall("a", "look", {"at": "<image>w4"}), ToolCall("b", "look", {"at": "w5"}))
    messages = [
        Message("system", ("w0",)),
        Message("system", ("w1",)),
        Message("user", (IMAGE, "w2")),
        Message("assistant", ("w3",), tool_calls=calls),
        Message("tool", ("w6", IMAGE), tool_call_id="a"),
        Message("tool", ("w7",), tool_call_id="b"),
        Message("system", ("w8",)),
        Message("user", ("w9",)),
    ]
    tokens = template.encode(messages, ["(first)", "(second)"], ChatOptions(tools=TOOLS))
    text = tokenizer.decode(tokens)

    assert template.dialect.call_format == (format or TAGGED)
    places = [text.index(f"w{number}") for number in range(10)]
    assert places == sorted(places)
    assert text.index("(first)") < places[2] and places[6] < text.index("(second)") < places[8]
    assert "about-look" in text and "'text'" not in text
    assert tokenizer.special["<image>"] not in tokens


def test_media_that_a_template_would_drop_are_refused(model, tokenizer):
    template = ChatTemplate(model, tokenizer, TEMPLATES["adds strings"][0])
    with pytest.raises(InvalidRequest, match="no place"):
        template.encode([Message("system", (IMAGE,))], ["x"], ChatOptions())


def test_a_template_that_wants_roles_to_alternate_gets_tools_too(model, tokenizer):
    check = "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('') }}{% endif %}"
    template = ChatTemplate(model, tokenizer, each_message(check + PARTS))
    messages = [
        Message("user", ("w0",)),
        Message("assistant", (), tool_calls=(ToolCall("a", "look", {}),)),
        Message("tool", ("w1",)),
        Message("user", ("w2",)),
    ]
    text = tokenizer.decode(template.encode(messages, [], ChatOptions(tools=TOOLS)))
    assert text.index("about-look") < text.index("w0") < text.index("w1") < text.index("w2")


def test_a_templates_date_can_be_pinned(model, tokenizer):
    source = "\n {{ strftime_now('%d %b %Y, %-m%%d') if strftime_now is defined }}"

    def prompt(day):
        template = ChatTemplate(model, tokenizer, source, day)
        return tokenizer.decode(template.encode([Message("user", ("a",))], [], ChatOptions()))

    assert prompt("2001-02-03") == "\n 03 Feb 2001, 2%d" != prompt(None)
    with pytest.raises(StartupError, match="--chat-template-date"):
        prompt("yesterday")


@pytest.mark.parametrize("flag", ["missing.jinja", "{% for %}"])
def test_an_unusable_template_stops_the_start(model, tokenizer, flag):
    with pytest.raises(StartupError, match=r"chat.template"):
        ChatTemplate(model, tokenizer, flag)


TRICKY = {"a": '}"\\', "b": [{"c": "</tool_call>"}]}


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (TAGGED, "Well.\n{0}\n{0}", "Well.", 2),
        (TAGGED, "<{0}", "<", 1),
        (TAGGED, " a <tool_call> b \n<tool_", " a <tool_call> b \n<tool_", 0),
        (BARE, "{0}", "", 1),
        (BARE, "Like {0}", None, 0),
    ],
)
@given(size=st.integers(1, 80))
def test_calls_are_read_wherever_the_text_is_cut(format, text, content, calls, size):
    text = text.format(format.spell(ToolCall("", "look", TRICKY)))
    functions = [Function(name="look"), Function(name="looks")]
    parser, said, arguments = CallParser(format, functions), "", {}
    for start in range(0, len(text), size):
        piece, deltas = parser.push(text[start : start + size])
        said += piece
        for delta in deltas:
            assert delta.name == (None if delta.index in arguments else "look")
            arguments[delta.index] = arguments.get(delta.index, "") + delta.arguments
    assert said + parser.finish() == (text if content is None else content)
    assert [json.loads(value) for value in arguments.values()] == [TRICKY] * calls
    assert parser.ended_with_calls == bool(calls)


@pytest.fixture(scope="module")
def with_tags(model, tmp_path_factory):
    folder = shutil.copytree(model.checkpoint.folder, tmp_path_factory.mktemp("tags") / "model")
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["<tool_call>", "</tool_call>"])
    backend.save(str(folder / "tokenizer.json"))
    return replace(model, checkpoint=Checkpoint(folder))


@pytest.mark.parametrize("kind", ["tags as text", "tags as tokens", "bare"])
async def test_the_grammar_of_auto_allows_any_text_and_only_good_calls(model, with_tags, kind):
    model = with_tags if kind == "tags as tokens" else model
    format = BARE if kind == "bare" else TAGGED
    tokenizer, grammars = Tokenizer(model.checkpoint), Grammars(model)
    end = tokenizer.special["<end_of_utterance>"]
    request = Request((), Options(), chat=ChatOptions(tools=TOOLS))
    rules = Rules(tokenizer.added, 1 << 20)
    grammar = call_source(request, format, rules, Schemas(1 << 20), [end]).text
    sampling = Sampling(max_tokens=1, grammar=grammar, stop_token_ids=(end,))

    async def allows(text):
        """Each mask is also asked for twice, and rebuilt from the tokens as a resumption does."""
        tokens, running = (
            [*tokenizer.encode(text), end],
            await grammars.compile(Ticket(), sampling, []),
        )
        for count, token in enumerate(tokens):
            mask = running.allowed(tokens[:count], 0)
            for matcher in (running, await grammars.compile(Ticket(), sampling, tokens[:count])):
                assert np.array_equal(matcher.allowed(tokens[:count], 0), mask)
            if not np.unpackbits(mask, bitorder="little")[token]:
                return False
        return True

    def call(name, **arguments):
        return format.spell(ToolCall("", name, arguments))

    for text in ("", "a {b} <box>1<box><box> é\n", call("count", n=1), call("look", any=[1])):
        assert await allows(text), text
    for text in (call("count", n="1"), call("other"), call("look")[:-1], call("look") + "more"):
        assert not await allows(text), text
    assert await allows(f"So <box>.\n{call('look')}\n{call('look')}")
