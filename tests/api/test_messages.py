"""Anthropic's SDK on /v1/messages. The model is noise, so all form comes from the grammar."""

import base64

import anthropic
import httpx
import pytest

from tests.api.gateways import KEY, anthropic_for
from tests.api.test_structure import ASK, Click
from tests.support.requests import file_of, letters, picture, user

CLICK = {"name": "click", "input_schema": Click.model_json_schema(), "strict": True}
CLICK["input_schema"]["$defs"]["Point"]["additionalProperties"] = False
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def messages(api):
    return anthropic_for(api).messages


def image_block(seed):
    data = base64.b64encode(file_of(picture(seed))).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def seeing(seed, question="What?"):
    return [{"role": "user", "content": [image_block(seed), {"type": "text", "text": question}]}]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_picture_is_answered_whole_and_streamed_and_counted(api, messages):
    chat = {"model": "tiny", "system": "Be brief.", "messages": seeing(1)}
    asked = chat | {"max_tokens": 8, "extra_body": GREEDY}
    whole = messages.create(**asked)
    with messages.stream(**asked) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()

    twin = api.ask(chat | GREEDY | {"messages": [user(picture(1), "What?")], "max_tokens": 8})
    assert whole.content[0].text == text == twin.text
    assert whole.id == f"msg_{whole._request_id}"
    for message in (whole, streamed):
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 8)
        assert prompt_tokens(message) == twin.usage["prompt_tokens"]
    assert streamed.usage.cache_read_input_tokens > 0
    assert messages.count_tokens(**chat).input_tokens == twin.usage["prompt_tokens"]


def test_a_tool_loop_goes_on_from_a_result_with_a_picture(messages):
    asked = {"model": "tiny", "tools": [CLICK], "extra_body": {"seed": 3, "cache_salt": "loop"}}
    history = seeing(3, "Click it.")
    forced = asked | {"max_tokens": 200, "tool_choice": {"type": "tool", "name": "click"}}
    first = messages.create(**forced, messages=history)
    with messages.stream(**forced, messages=history) as stream:
        streamed = stream.get_final_message()
    (call,) = first.content
    assert first.stop_reason == streamed.stop_reason == "tool_use"
    assert Click(**call.input) == Click(**streamed.content[0].input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [image_block(4)]}
    history += [first.to_param(), {"role": "user", "content": [result]}]
    second = messages.create(**asked, messages=history, max_tokens=1)
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) - 1
    assert prompt_tokens(second) > prompt_tokens(first) + first.usage.output_tokens


def test_a_reply_keeps_to_a_schema(messages):
    form = {
        "type": "json_schema",
        "schema": CLICK["input_schema"] | {"additionalProperties": False},
    }
    reply = messages.create(
        model="tiny", max_tokens=200, messages=ASK, output_config={"format": form}
    )
    assert reply.stop_reason == "end_turn" and Click.model_validate_json(reply.content[0].text)


def test_a_stop_sequence_is_named(messages):
    says = {"structured_outputs": {"choice": ["one, two"]}}
    reply = messages.create(
        model="tiny", max_tokens=20, messages=ASK, stop_sequences=[","], extra_body=says
    )
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ",")
    assert reply.content[0].text == "one"


def test_a_last_message_of_the_assistants_is_continued(api, messages):
    begun = [*ASK, {"role": "assistant", "content": "It is"}]
    extra = {"return_token_ids": True}
    reply = messages.create(model="tiny", max_tokens=1, messages=begun, extra_body=extra)
    prompt = api.http.post("/detokenize", json={"tokens": reply.prompt_token_ids}).json()["prompt"]
    assert prompt.endswith("It is")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": KEY}, 200),
        ({"authorization": f"Bearer {KEY}"}, 200),
        ({"x-api-key": "other", "authorization": f"Bearer {KEY}"}, 200),
        ({"x-api-key": KEY, "authorization": "Bearer other"}, 200),
        ({"x-api-key": f"Bearer {KEY}"}, 401),
        ({"x-api-key": KEY[:-1]}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_the_key_may_be_in_either_header(api, headers, status):
    url, body = f"{api.url}/v1/messages/count_tokens", {"messages": ASK}
    assert httpx.post(url, json=body, headers=headers, trust_env=False).status_code == status


def test_the_sdk_lists_the_model(api):
    assert [model.id for model in anthropic_for(api).models.list()] == ["tiny"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"messages": [{"role": "user", "content": letters(0, 3000)}]}, "prompt is too long"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking.budget_tokens needs"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type: 'web"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_errors_are_in_this_apis_words(messages, change, words, stream):
    asked = {"model": "tiny", "max_tokens": 1, "messages": ASK, "stream": stream}
    with pytest.raises(anthropic.BadRequestError) as refusal:
        messages.create(**asked | change)
    assert refusal.value.body["error"]["message"].startswith(words)
    assert refusal.value.request_id
