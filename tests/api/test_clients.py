"""What ordinary clients send is understood, and what they are told they recognise."""

import base64
import json
from typing import Annotated, Literal

import openai
import pytest
from pydantic import BaseModel, Field

import epd
from epd.errors import InvalidRequest
from tests.api.gateways import KEY, prompt_of, tokens_of
from tests.support.requests import chat, completion, file_of, letters, picture

ASK = [{"role": "user", "content": "Go."}]
ONE = {"properties": {"n": {"const": 1}}, "required": ["n"], "additionalProperties": False}
OPENAIS_WORDS = "This model's maximum context length is 2048 tokens"


@pytest.fixture(scope="module")
def client(grpc_address):
    with epd.Client(grpc_address, KEY) as client:
        yield client


@pytest.mark.parametrize(
    "body",
    [
        chat(letters(0, 3000), stream=True),
        chat("x" * 90_000),
        chat("x", max_tokens=2048),
        chat(*(picture(seed, 192, 192) for seed in range(16)), "x"),
        completion([5] * 2048),
    ],
    ids=["text", "far too much text", "output", "pictures", "tokens"],
)
def test_too_long_a_request_is_refused_as_openai_refuses_it(api, body):
    error = api.refusal(body)
    assert error["code"] == "context_length_exceeded" and OPENAIS_WORDS in error["message"]


def test_grpc_has_openais_words_too(client):
    with pytest.raises(InvalidRequest, match=OPENAIS_WORDS):
        client.chat(letters(0, 3000))


def test_ollamas_pictures_are_seen(api):
    images, asked = [base64.b64encode(file_of(picture(1))).decode()], chat("What?")
    on_message = {**asked, "messages": [{"role": "user", "content": "What?", "images": images}]}
    seen = api.ask(chat(picture(1), "What?")).bits
    assert api.ask({**asked, "images": images}).bits == api.ask(on_message).bits == seen
    assert len(tokens_of(api, {"messages": asked["messages"], "images": images})) == seen[1]
    assert api.refusal({**asked, "images": ["AAAA"]})["param"] == "images[0]"


def test_a_schema_beside_json_object_holds(api):
    form = {"type": "json_object", "schema": {"type": "object", **ONE}}
    assert api.ask({"messages": ASK, "response_format": form}).text == '{"n": 1}'


def test_a_parts_sizing_that_the_model_lacks_is_refused(api):
    asked = chat(picture(1), "What?")
    asked["messages"][0]["content"][0]["max_pixels"] = 4096
    assert "max_pixels is not supported" in api.refusal(asked)["message"]


def test_a_past_thought_is_text_to_a_model_that_does_not_think(api):
    parts = [{"type": "thinking", "thinking": "w1"}, {"type": "output_text", "text": "w2"}]
    prompt = prompt_of(api, {"messages": [*ASK, {"role": "assistant", "content": parts}, *ASK]})
    assert prompt.index("w1") < prompt.index("w2")


def test_functions_are_called_and_answered_in_their_own_shape(api, sdk):
    asked = {"model": "tiny", "functions": [{"name": "count", "parameters": ONE}]}
    asked |= {"messages": ASK, "function_call": {"name": "count"}, "max_tokens": 90}
    (whole,) = sdk.chat.completions.create(**asked).choices
    with sdk.chat.completions.stream(**asked) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert choice.message.function_call.to_dict() == {"name": "count", "arguments": '{"n": 1}'}

    result = {"role": "function", "name": "count", "content": "w1"}
    messages = [*ASK, whole.message.to_dict(), result]
    prompt = prompt_of(api, {"messages": messages, "functions": asked["functions"]})
    assert prompt.index('{"name": "count", "arguments": {"n": 1}}') < prompt.index("w1")


def test_a_seed_of_minus_one_is_random(api, client):
    options = {"temperature": 2, "max_tokens": 24, "ignore_eos": True}
    for seed, answers in ((-1, 3), (-2, 1)):
        rest = {api.ask(chat("Hi", seed=seed, **options)).text for _ in range(2)}
        assert len(rest | {client.chat("Hi", seed=seed, **options).text}) == answers


class Left(BaseModel, extra="forbid"):
    side: Literal["left"] = "left"


class Right(BaseModel, extra="forbid"):
    side: Literal["right"] = "right"


class Turn(BaseModel, extra="forbid"):
    to: Annotated[Left | Right, Field(discriminator="side")]


def test_a_discriminated_union_is_parsed(api, sdk):
    reply = sdk.chat.completions.parse(model="tiny", messages=ASK, response_format=Turn, n=4)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Turn] * 4
    plain = {"messages": ASK, "structured_outputs": {"json": Turn.model_json_schema()}, "n": 4}
    assert all(Turn.model_validate_json(c["text"]) for c in api.ask(plain).choices.values())


def test_a_pattern_that_looks_around_stops_only_a_strict_tool(sdk):
    word = {"type": "string", "pattern": "^(?!-)[a-z]{3}$"}
    function = {"name": "say", "parameters": {"properties": {"w": word}, "required": ["w"]}}

    def ask(strict):
        tools = [{"type": "function", "function": function | {"strict": strict}}]
        return sdk.chat.completions.create(
            model="tiny",
            messages=ASK,
            tools=tools,
            tool_choice="required",
            parallel_tool_calls=False,
        )

    (call,) = ask(strict=False).choices[0].message.tool_calls
    said = json.loads(call.function.arguments)["w"]
    assert len(said) == 3 and said.isalpha() and said.islower()
    with pytest.raises(openai.BadRequestError, match=r"schema of say .*at #/properties/w"):
        ask(strict=True)
