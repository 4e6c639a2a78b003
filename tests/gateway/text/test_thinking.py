"""Where thinking begins and ends, what may be written meanwhile, and what the client sees."""

from dataclasses import replace

import numpy as np
import pytest

from epd import wire
from epd.errors import InvalidRequest, StartupError
from epd.models.checkpoint import Checkpoint
from epd.plan import Sampling, Ticket
from epd.thinking import Thinking
from epd.v1 import decode_pb2
from epd_gateway.media.settings import MediaSettings
from epd_gateway.output import Token
from epd_gateway.planning.planner import Planner
from epd_gateway.request import ChatOptions, Message, Options, Request, ToolCall
from epd_gateway.settings import GatewaySettings, LimitSettings
from epd_gateway.text.chat import ChatTemplate
from epd_gateway.text.reasoning import Reasoning
from epd_gateway.text.tokenizer import Tokenizer
from tests.support.checkpoints import TEXT_TEMPLATE
from tests.support.thinkers import GEMMA_TEMPLATE, SPECIALS, TAGS, XML_TEMPLATE

ASK = (Message("user", ("Go.",)),)
MAY_THINK = TEXT_TEMPLATE + "{# <think> #}"
TOOLS = [{"function": {"name": "f"}}]


@pytest.fixture
def planner(thinker):
    def make(template, family=None, parser=None):
        settings = GatewaySettings(chat_template=template, reasoning_parser=parser)
        model = replace(thinker, reasoning=family)
        return Planner(model, 2048, MediaSettings(), LimitSettings(), settings)

    return make


def thinking_of(planner, request):
    planner.reasoning.check(request.chat)
    prompt = planner.template.encode(request.prompt, [], request.chat)
    return planner.reasoning.thinking(request, prompt)


def reply(planner, text, messages=ASK, options=None, **chat):
    """The reasoning, its count of tokens, the content and the calls' arguments."""
    request = Request(messages, Options(**options or {}), chat=ChatOptions(**chat))
    writer, deltas = planner.writer(0, request, thinking_of(planner, request)), []
    for token in planner.tokenizer.encode(f"{text}<|im_end|>"):
        ends = token == planner.tokenizer.special["<|im_end|>"]
        reason = decode_pb2.FINISH_REASON_STOP if ends else 0
        deltas.append(writer.write(Token(len(deltas), token, reason)))
        if deltas[-1].finish_reason:
            break
    thought = [delta.reasoning for delta in deltas if delta.reasoning is not None]
    arguments = "".join(call.arguments for delta in deltas for call in delta.tool_calls)
    return "".join(thought), len(thought), "".join(delta.text for delta in deltas), arguments


@pytest.mark.parametrize(
    ("template", "family", "parser", "text", "reasoning", "content"),
    [
        (XML_TEMPLATE, "think", None, "1\n\n2\n</think>\n\n3", "1\n\n2", "3"),
        (XML_TEMPLATE, "think", None, "Cut off", "Cut off", ""),
        (XML_TEMPLATE, None, "deepseek_r1", "1</think>2</think>", "1", "2</think>"),
        (XML_TEMPLATE, None, None, "1</think>2", "", "1</think>2"),
        (XML_TEMPLATE, "think", "none", "1</think>2", "", "1</think>2"),
        (MAY_THINK, "think", None, "<think>\né\n</think>\n\n2", "é", "2"),
        (MAY_THINK, "think", None, "No <think>", "", "No <think>"),
        (TEXT_TEMPLATE, "think", None, "<think>1</think>", "", "<think>1</think>"),
        (GEMMA_TEMPLATE, "gemma4", None, "<|channel>thought\n1\n<channel|>2", "1", "2"),
        (GEMMA_TEMPLATE, "gemma4", None, "thought\n2", "", "thought\n2"),
        (GEMMA_TEMPLATE, "gemma4", "none", "<|channel>1<channel|>", "", "<|channel>1<channel|>"),
    ],
    ids=lambda value: str(value)[-12:],
)
def test_a_reply_is_split(planner, template, family, parser, text, reasoning, content):
    switch = {"chat_template_kwargs": {"enable_thinking": True}}
    found = reply(planner(template, family, parser), text, **switch)
    assert (found[0], found[2]) == (reasoning, content)


def test_stop_strings_and_calls_count_only_in_the_answer(planner):
    gemma = planner(GEMMA_TEMPLATE, "gemma4")
    call = '<|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|>'
    text = f"<|channel>thought\n1!<channel|>2{call}"
    asked = {"tools": TOOLS, "reasoning_effort": "high", "options": {"stop": "!"}}
    assert reply(gemma, text, **asked) == ("1!", 2, "2", '{"a": "b"}')
    assert reply(gemma, text.replace("2", "2!"), include_reasoning=False, **asked) == (
        "",
        2,
        "2",
        "",
    )
    qwen, call = planner(XML_TEMPLATE, "think"), "<tool_call>\n<function=f>\n</function>"
    assert reply(qwen, f"{call}</think>", tools=TOOLS)[::3] == (call, "")
    assert reply(qwen, "123</think>4!5", options={"stop": "!", "min_tokens": 4})[2] == "4"


def test_a_continued_answer_is_no_thinking_and_a_typed_tag_opens_none(planner):
    qwen = planner(MAY_THINK, "think")
    assert reply(qwen, "1", (Message("user", ("<think>",)),), add_generation_prompt=False)[2] == "1"
    for start, part in (("So", 2), ("<think>So", 0)):
        messages = (*ASK, Message("assistant", (start,)))
        assert reply(qwen, "1", messages, continue_final_message=True)[part] == "1"


@pytest.mark.parametrize(
    ("template", "chat", "budget"),
    [
        (XML_TEMPLATE, {}, None),
        (XML_TEMPLATE, {"reasoning_effort": "none"}, "no thinking"),
        (MAY_THINK, {"reasoning_effort": "none"}, 0),
        (XML_TEMPLATE, {"reasoning_effort": "low"}, 1024),
        (XML_TEMPLATE + "{# reasoning_effort #}", {"reasoning_effort": "low"}, None),
        (XML_TEMPLATE, {"reasoning_effort": "low", "thinking_token_budget": 7}, 7),
        (XML_TEMPLATE, {"reasoning_effort": "low", "thinking_token_budget": -1}, None),
        (XML_TEMPLATE, {"chat_template_kwargs": {"enable_thinking": False}}, "no thinking"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_effort_and_budget(planner, template, chat, budget):
    request = Request(ASK, Options(), chat=ChatOptions(**chat))
    thinking = thinking_of(planner(template, "think"), request)
    assert (thinking.budget if thinking else "no thinking") == budget


def test_without_a_parser_only_what_the_template_can_do_is_taken(words):
    none = ChatOptions(reasoning_effort="none")
    for template in (XML_TEMPLATE, TEXT_TEMPLATE):
        Reasoning(words, template, None, None).check(none)
    with pytest.raises(InvalidRequest, match="--reasoning-parser"):
        Reasoning(words, MAY_THINK, None, None).check(none)


def test_an_unusable_parser_stops_the_start(tiny_llama):
    plain = Tokenizer(Checkpoint(tiny_llama))
    assert not Reasoning(plain, MAY_THINK, "think", None).splits
    for parser, reason in (("qwen3", "needs <think>"), ("other", "must be one of")):
        with pytest.raises(StartupError, match=reason):
            Reasoning(plain, MAY_THINK, None, parser)


@pytest.fixture
def allowed(words, grammars):
    """The tokens that may follow a text: the same step by step and after a resumption."""
    opening, closing = (tuple(words.encode(text)) for text in ("<think>\n", "</think>!"))

    async def after(text, budget=None, **fields):
        thinking, ends = Thinking(opening, closing, budget), (words.special["<|im_end|>"],)
        sampling = Sampling(max_tokens=9, stop_token_ids=ends, thinking=thinking, **fields)
        sampling = wire.sampling_from_proto(wire.sampling_to_proto(sampling))
        tokens, running = words.encode(text), await grammars.compile(Ticket(), sampling, [])
        for count in range(len(tokens) + 1):
            mask = running.allowed([0, *tokens[:count]], 1)
        assert np.array_equal(
            (await grammars.compile(Ticket(), sampling, tokens)).allowed(tokens, 0), mask
        )
        if mask is None:
            return None
        return {words.decode([t]) for t in np.unpackbits(mask, bitorder="little").nonzero()[0]}

    return after


async def test_a_budget_masks_nothing_until_it_closes_the_thinking(allowed, grammars):
    for free in ("", "123", "<think>\n1", "<think>\n12</think>", "<think>1</think>234"):
        assert await allowed(free, budget=2) is None
    assert await allowed("<think>\n12", budget=2) == await allowed("<think>12", 2) == {"</think>"}
    assert await allowed("<think>", budget=0) == {"\n"}
    assert (
        await grammars.compile(Ticket(), Sampling(max_tokens=1, thinking=Thinking((), (1,))), [])
        is None
    )


async def test_a_grammar_starts_after_the_thinking(allowed):
    digits = {"grammar": "start: /[12]{1,2}/"}
    assert await allowed("", **digits) == {"<think>", "1", "2"}
    assert await allowed("1", **digits) == {"1", "2", "<|im_end|>"}
    free = await allowed("<think>\nx", **digits)
    assert {"x", "</think>"} < free and "<|im_end|>" not in free
    assert await allowed("<think>x</think>", **digits) == {"!"}
    assert await allowed("<think>x</think>!", **digits) == {"1", "2"}
    assert await allowed("<think>x</think>!1", min_tokens=5, **digits) == {"1", "2", "<|im_end|>"}
    assert await allowed("<think>x</think>!1", min_tokens=6, **digits) == {"1", "2"}


@pytest.mark.parametrize("source", [XML_TEMPLATE, GEMMA_TEMPLATE, TEXT_TEMPLATE], ids=range(3))
def test_typed_control_tokens_stay_text(thinker, words, source):
    template = ChatTemplate(thinker, words, source)

    def encode(text):
        call = ToolCall("a", "f", {text: text})
        messages = [
            Message("user", (text,)),
            Message("assistant", (), reasoning=text, tool_calls=(call,)),
            Message("tool", (text,), tool_call_id="a"),
        ]
        tools = [{"function": {"name": "f", "description": text}}]
        return template.encode(messages, [], ChatOptions(tools=tools))

    controls = list(filter(words.is_control, encode("x")))
    for typed in [*TAGS, *(token for token in SPECIALS if token in source)]:
        tokens = encode(typed)
        assert list(filter(words.is_control, tokens)) == controls, typed
        assert words.decode(tokens).count(typed) > words.decode(encode("x")).count(typed)


def test_a_replayed_reply_has_the_tokens_that_were_generated(thinker, words):
    template, generated = ChatTemplate(thinker, words), "Hm.\n</think>\n\nYes <tool_call>."
    first = [*template.encode(ASK, [], ChatOptions()), *words.encode(generated)]
    split = Message("assistant", ("Yes <tool_call>.",), reasoning="Hm.")
    for answer in (split, Message("assistant", (f"<think>\n{generated}",))):
        assert template.encode([*ASK, answer, *ASK], [], ChatOptions())[: len(first)] == first
