"""OpenAI's SDK on /v1/responses. The model is noise, so all form comes from the grammar."""

import openai
import pytest

from tests.api.test_structure import TOOLS, Click
from tests.support.requests import image_part, letters, picture

GREEDY = {"model": "tiny", "temperature": 0, "max_output_tokens": 8}


def seeing(seed, question="What?"):
    url = image_part(picture(seed))["image_url"]["url"]
    image = {"type": "input_image", "image_url": url, "detail": "low"}
    return [{"role": "user", "content": [image, {"type": "input_text", "text": question}]}]


def test_a_picture_is_answered_whole_and_streamed_with_a_chats_logprobs(api, sdk):
    asked = GREEDY | {"input": seeing(1), "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole = sdk.responses.create(**asked)
    openai.types.responses.Response.model_validate(whole.to_dict())
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")

    events = list(sdk.responses.create(**asked, stream=True))
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    last = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", "response.incomplete")
    assert "".join(pieces) == last.output_text == whole.output_text
    assert last.usage.input_tokens_details.cached_tokens > 0

    chat = {"messages": seeing(1), "logprobs": True, "top_logprobs": 2, "ignore_eos": True}
    twin = api.ask(chat | GREEDY)
    assert (whole.output_text, whole.usage.output_tokens) == (twin.text, 8)
    assert whole.to_dict()["output"][0]["content"][0]["logprobs"] == twin.tokens
    counted = sdk.responses.input_tokens.count(model="tiny", input=seeing(1))
    assert counted.input_tokens == whole.usage.input_tokens == twin.usage["prompt_tokens"]


def test_the_sdk_parses_a_reply_whole_and_streamed(sdk):
    asked = {"model": "tiny", "input": seeing(2), "text_format": Click, "extra_body": {"seed": 1}}
    whole = sdk.responses.parse(**asked)
    with sdk.responses.stream(**asked) as stream:
        streamed = stream.get_final_response()
    assert isinstance(whole.output_parsed, Click) and whole.output_parsed == streamed.output_parsed
    assert whole.status == "completed" and whole.text.format.name == "Click"


def test_a_tool_loop_goes_on_from_a_result_with_a_picture(sdk):
    asked = {"model": "tiny", "tools": TOOLS, "extra_body": {"seed": 3, "cache_salt": "loop"}}
    history = seeing(3, "Click it.")
    named = {"type": "function", "name": "Click"}
    with sdk.responses.stream(**asked, input=history, tool_choice=named) as stream:
        events = list(stream)
        first = stream.get_final_response()
    (call,) = first.output
    pieces = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert isinstance(call.parsed_arguments, Click) and "".join(pieces) == call.arguments
    assert (first.tool_choice.name, [tool.name for tool in first.tools]) == (
        "Click",
        ["Click", "Write"],
    )

    seen = seeing(4, "Done.")[0]["content"]
    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": seen}]
    second = sdk.responses.parse(**asked, input=history, tool_choice="none", max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1
    assert second.usage.input_tokens > first.usage.total_tokens


def test_what_would_be_stored_is_a_400_that_says_so(sdk):
    response = sdk.responses.create(**GREEDY, input="Hi", store=True)
    assert response.store is False
    for call in (
        lambda: sdk.responses.create(**GREEDY, input="And?", previous_response_id=response.id),
        lambda: sdk.responses.retrieve(response.id),
        lambda: sdk.responses.delete(response.id),
        lambda: sdk.responses.cancel(response.id),
        lambda: sdk.responses.input_items.list(response.id),
        lambda: sdk.conversations.create(),
    ):
        with pytest.raises(openai.BadRequestError, match="stores no"):
            call()


SET = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"input": letters(0, 3000)}, "input"),
        ({"max_output_tokens": 3000}, "max_output_tokens"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": SET}}}, "text.format"),
    ],
)
def test_the_pipelines_errors_name_this_apis_fields(sdk, change, param, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        sdk.responses.create(**GREEDY | {"input": "Hi", "stream": stream} | change)
    error = refusal.value
    assert error.param == param
    assert error.code == "context_length_exceeded" or error.body["message"].startswith(param)
