"""Structured output and tool calls. The model is noise, so all form comes from the grammar."""

import json
import re
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.api.gateways import prompt_of, sdk_for, second_gateway, token
from tests.support.client import eventually
from tests.support.requests import chat, image_part, letters, picture, user

ASK = [{"role": "user", "content": "Go."}]


class Point(BaseModel):
    x: int = Field(ge=0, le=999)
    y: int = Field(ge=0, le=999)


class Click(BaseModel):
    button: Literal["left", "right"]
    at: Point


class Write(BaseModel):
    text: str = Field(max_length=6)


TOOLS = [openai.pydantic_function_tool(Click), openai.pydantic_function_tool(Write)]


def named(name):
    return {"type": "function", "function": {"name": name}}


def test_the_sdk_parses_a_reply_into_a_pydantic_model(sdk):
    messages = [user(picture(1), "Where?")]
    reply = sdk.chat.completions.parse(model="tiny", messages=messages, response_format=Click, n=4)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Click] * 4


def test_json_object_gives_an_object(api):
    brisk = {token(api, "}"): 9, token(api, '"'): 7}
    body = {"messages": ASK, "response_format": {"type": "json_object"}, "logit_bias": brisk}
    for choice in api.ask({**body, "n": 4, "seed": 0}).choices.values():
        assert isinstance(json.loads(choice["text"]), dict)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r" [0-9]{3}/[a-c]é"}, r" [0-9]{3}/[a-c]é"),
        ({"choice": ["yes", 'n"o', "🙂"]}, 'yes|n"o|🙂'),
        ({"grammar": 'root ::= "(" ("a" | "b") ")"'}, r"\([ab]\)"),
        ({"grammar": 'start: "x" /[0-9]/'}, "x[0-9]"),
        (
            {"json": json.dumps(Point.model_json_schema() | {"additionalProperties": False})},
            r'{"x": \d+, "y": \d+}',
        ),
        ({"json": {"const": {"a": [1, 2]}}, "disable_any_whitespace": True}, r'{"a":\[1,2\]}'),
    ],
)
def test_vllms_forms_hold_whatever_the_bias(api, form, pattern):
    body = {"messages": ASK, "structured_outputs": form, "logit_bias": {token(api, "Z"): 100}}
    for choice in api.ask({**body, "n": 3, "seed": 1}).choices.values():
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_min_tokens_yields_to_a_grammar_that_has_ended(api):
    end = {token(api, "<end_of_utterance>"): 100}
    body = {"messages": ASK, "structured_outputs": {"regex": "[0-9]{1,4}"}, "logit_bias": end}
    assert [len(api.ask({**body, "min_tokens": n}).text) for n in (0, 3, 9)] == [1, 3, 4]


def test_masks_and_biases_keep_every_bit_in_a_batch(api):
    sampled = {"temperature": 1, "max_tokens": 30, "ignore_eos": False}
    extras = [
        {},
        {"structured_outputs": {"regex": "[a-z ]{40}"}},
        {"structured_outputs": {"regex": "[0-9]{40}"}, "frequency_penalty": 1},
        {"logit_bias": {70: 2.5, 80: -1}, "min_tokens": 30, "repetition_penalty": 1.3},
    ]
    bodies = [chat(letters(i, 9), seed=i, **sampled, **extras[i % 4]) for i in range(8)]
    assert [r.bits for r in api.ask_together(bodies)] == [api.cold(body).bits for body in bodies]


def test_others_are_served_while_a_worker_compiles_a_grammar(new_fleet, new_gate, background, cold):
    gate = new_gate().shut()
    fleet = new_fleet("pd", hooks={"pd": gate.at_grammars})
    held = background(fleet.ask, {"messages": ASK, "structured_outputs": {"choice": ["yes"]}})
    eventually(gate.is_holding)
    assert fleet.ask(chat("Hello")).bits == cold(chat("Hello")).bits
    assert not held.done()
    gate.open()
    assert held.result().text == "yes"


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


@pytest.mark.parametrize("stack", ["api", "agent"])
@pytest.mark.parametrize("tool_choice", ["required", named("Write")], ids=["required", "named"])
def test_a_demanded_call_is_valid_whole_and_streamed(request, stack, tool_choice):
    client = request.getfixturevalue(stack)
    sdk = sdk_for(client)
    asked = {"model": "tiny", "messages": ASK, "tools": TOOLS, "tool_choice": tool_choice}
    asked |= {"seed": 2, "n": 3, "max_tokens": 900, "extra_body": {"top_k": 0}}
    asked["logit_bias"] = {str(token(client, "<end_of_utterance>")): 3}
    whole = sdk.chat.completions.parse(**asked)
    with sdk.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()

    for choice, twin in zip(whole.choices, streamed.choices, strict=True):
        assert choice.finish_reason == twin.finish_reason == "tool_calls"
        assert choice.message.content is None and not twin.message.content
        assert calls_of(choice.message) == calls_of(twin.message)
        for call in choice.message.tool_calls:
            assert type(call.function.parsed_arguments).__name__ == call.function.name
        if tool_choice != "required":
            assert [name for name, _ in calls_of(choice.message)] == ["Write"]


def test_a_call_has_no_argument_that_its_tool_lacks(api, sdk):
    parameters = {"properties": {"n": {"const": 1}}, "required": ["n"]}
    reply = sdk.chat.completions.create(
        model="tiny",
        messages=ASK,
        tools=[{"type": "function", "function": {"name": "f", "parameters": parameters}}],
        tool_choice=named("f"),
        logit_bias={str(token(api, ",")): 100},
        max_tokens=80,
    )
    assert calls_of(reply.choices[0].message) == [("f", '{"n": 1}')]


def test_parallel_calls_can_be_forbidden(api, sdk):
    asked = {"model": "tiny", "messages": ASK, "tools": TOOLS, "tool_choice": "required"}
    asked |= {"logit_bias": {str(token(api, "<end_of_utterance>")): -100}, "max_tokens": 300}
    several = sdk.chat.completions.create(**asked, seed=0).choices[0]
    one = sdk.chat.completions.create(**asked, parallel_tool_calls=False).choices[0]
    assert len({call.id for call in several.message.tool_calls}) > 1
    assert (several.finish_reason, one.finish_reason) == ("length", "tool_calls")
    assert len(one.message.tool_calls) == 1


def test_auto_works_on_a_template_without_tools(api, sdk):
    asked = {"model": "tiny", "messages": ASK, "tools": TOOLS, "max_tokens": 3}
    talk = sdk.chat.completions.create(**asked, logit_bias={str(token(api, "z")): 100})
    assert talk.choices[0].message.content == "zzz"
    never = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 5}}}
    asked |= {"response_format": never, "max_tokens": 200, "parallel_tool_calls": False}
    call = sdk.chat.completions.create(**asked, logit_bias={str(token(api, "5")): -100}, seed=0)
    assert call.choices[0].finish_reason == "tool_calls"


def test_auto_lets_the_model_talk_or_call(agent):
    def ask(bias, **options):
        bias = {str(token(agent, text)): value for text, value in bias.items()}
        asked = {"model": "tiny", "messages": ASK, "tools": TOOLS, "logit_bias": bias}
        return sdk_for(agent).chat.completions.create(**asked, **options).choices[0]

    talk = ask({"z": 100}, max_tokens=3)
    assert (talk.message.content, talk.message.tool_calls) == ("zzz", None)
    call = ask({"<tool_call>": 100, "<end_of_utterance>": 50}, max_tokens=200)
    assert (call.finish_reason, len(call.message.tool_calls)) == ("tool_calls", 1)
    assert ask({"<tool_call>": 100}, tool_choice="none", max_tokens=1).message.tool_calls is None

    shaped = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 5}}}
    assert ask({"<tool_call>": -100}, response_format=shaped).message.content == "5"


@pytest.mark.parametrize("template", ["with tools", "without tools"])
def test_an_agent_keeps_its_last_three_screenshots_for_twenty_turns(agent, template):
    client = agent if template == "with tools" else second_gateway(agent, chat_template=None)
    sdk, results = sdk_for(client), []
    tools = [{"type": "function", "function": {"name": "look", "description": "Take a shot."}}]
    messages = [{"role": "system", "content": "Use the screen."}, *ASK]
    for turn in range(20):
        reply = sdk.chat.completions.create(
            model="tiny",
            messages=messages,
            tools=tools,
            tool_choice=named("look"),
            max_tokens=80,
            extra_body={"return_stats": True, "cache_salt": template},
        )
        assert reply.stats["units_encoded"] == min(turn, 1)
        assert len(reply.stats["media_sizes"]) == min(turn, 3)
        (call,) = reply.choices[0].message.tool_calls
        shot = user(f"#{turn}", image_part(picture(900 + turn), "low"))["content"]
        results.append({"role": "tool", "tool_call_id": call.id, "content": shot})
        messages += [reply.choices[0].message.model_dump(), results[-1]]
        if turn >= 3:
            results[-4]["content"] = f"#{turn - 3}"

    prompt = prompt_of(client, {"messages": messages, "tools": tools})
    assert "Take a shot." in prompt and "Use the screen." in prompt
    assert prompt.count('<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>') == 20
    assert re.findall(r"#(\d+)", prompt) == [str(turn) for turn in range(20)]
