"""A field of another API means what it means there, or is refused by name. None is dropped."""

from dataclasses import replace

import pytest

from epd.errors import InvalidRequest
from epd_gateway.api.schema import ChatBody, CompletionBody, TokenizeBody
from epd_gateway.lenient import validate
from epd_gateway.request import ChatOptions, Image, Options, Video

URL = "data:image/png;base64,AAAA"
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
LOOK = {"name": "look", "parameters": SCHEMA}
TOOL, OTHER = {"type": "function", "function": LOOK}, {"function": {"name": "other"}}
CALL = {"name": "look", "arguments": '{"a": 1}'}
IMAGE = {"type": "image_url", "image_url": {"url": URL}}


def says(*content, role="user", **fields):
    return {"messages": [{"role": role, "content": list(content), **fields}]}


def request_of(change):
    (request,) = validate(ChatBody, says("Hi") | change).requests()
    return request


def meaning(change):
    """All that the pipeline is asked, but for where a part stood."""
    request = request_of(change)
    messages = [
        replace(m, parts=[p if isinstance(p, str) else replace(p, param="") for p in m.parts])
        for m in request.prompt
    ]
    options = {name: getattr(request.options, name) for name in Options.model_fields}
    form = options.pop("response_format")
    chat = {name: getattr(request.chat, name) for name in ChatOptions.model_fields}
    return messages, options, form.type != "text", form.json_schema, chat


THINKS = {"chat_template_kwargs": {"enable_thinking": True}}
SAME = [
    ({"images": [URL]}, says(IMAGE, "Hi")),
    ({"prediction": "a"}, {"prediction": {"type": "content", "content": [{"text": "a"}]}}),
    (says("Hi", images=[URL]), says(IMAGE, "Hi")),
    (
        {"system": "Be brief."},
        {"messages": says("Be brief.", role="system")["messages"] + says("Hi")["messages"]},
    ),
    ({"options": {"num_predict": 5, "top_k": 3, "num_ctx": 9}}, {"max_tokens": 5, "top_k": 3}),
    ({"extra_body": {"repeat_penalty": 1.5}}, {"repetition_penalty": 1.5}),
    ({"n_predict": -1, "max_tokens": 4, "max_new_tokens": 4}, {"max_tokens": 4}),
    (
        {"stop_sequences": ["a"], "no_stop_trim": True},
        {"stop": "a", "include_stop_str_in_output": True},
    ),
    ({"format": "json"}, {"response_format": {"type": "json_object"}}),
    ({"format": SCHEMA}, {"response_format": FORMAT}),
    (
        {"json_schema": '{"type": "object", "properties": {"a": {"const": 1}}}'},
        {"response_format": FORMAT},
    ),
    ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"response_format": FORMAT}),
    ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"response_format": FORMAT}),
    ({"response_format": FORMAT | {"type": "json_object"}}, {"response_format": FORMAT}),
    ({"grammar": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
    ({"regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
    ({"max_pixels": 99}, {"mm_processor_kwargs": {"max_pixels": 99}}),
    ({"think": False}, {"reasoning_effort": "none"}),
    ({"enable_thinking": True}, THINKS),
    ({"thinking": {"type": "enabled", "budget_tokens": 9}}, THINKS | {"thinking_token_budget": 9}),
    (
        {"reasoning": {"effort": "low", "exclude": True}},
        {"reasoning_effort": "low", "include_reasoning": False},
    ),
    (
        says({"type": "input_text", "text": "a"}, {"type": "output_text", "text": "b"}),
        says("a", "b"),
    ),
    (says({"type": "input_image", "image_url": URL, "detail": "auto"}), says(IMAGE)),
    (says({"image_url": URL, "uuid": "a"}, {"text": "a"}), says(IMAGE, "a")),
    (says(IMAGE | {"detail": "low"}), says(IMAGE | {"image_url": {"url": URL, "detail": "low"}})),
    (says({"type": "thinking", "thinking": "a"}), says("a")),
    (says(role="assistant", refusal="No."), says("No.", role="assistant")),
    (says("b", role="assistant", thinking="a"), says("b", role="assistant", reasoning_content="a")),
    (
        says(role="assistant", function_call=CALL),
        says(role="assistant", tool_calls=[{"function": CALL}]),
    ),
    (says("1", role="function", name="look"), says("1", role="tool", tool_name="look")),
    ({"functions": [LOOK]}, {"tools": [TOOL], "parallel_tool_calls": False}),
    (
        {"functions": [LOOK], "function_call": {"name": "look"}},
        {
            "tools": [TOOL],
            "tool_choice": {"type": "function", "name": "look"},
            "parallel_tool_calls": False,
        },
    ),
    ({"tools": [{"name": "look", "input_schema": SCHEMA}]}, {"tools": [TOOL]}),
    ({"tools": [TOOL | {"strict": True}]}, {"tools": [{"function": LOOK | {"strict": True}}]}),
]


@pytest.mark.parametrize(("theirs", "ours"), SAME)
def test_another_spelling_means_the_same(theirs, ours):
    assert meaning(theirs) == meaning(ours) != meaning({})


@pytest.mark.parametrize(
    "harmless",
    [
        {"user": "a", "store": True, "metadata": {"a": "b"}, "service_tier": "auto", "seed": -1},
        {"prompt_cache_key": "a", "safety_identifier": "a", "other": 1},
        {"keep_alive": "5m", "cache_prompt": True, "options": {"num_ctx": 9}, "length_penalty": 2},
        {"images": [], "format": "", "grammar": "", "json_schema": {}, "system": "", "raw": False},
        {"typical_p": 1.0, "mirostat": 0, "functions": [], "function_call": "auto", "prompt": ""},
        says({"type": "text", "text": "Hi", "cache_control": {}, "image_url": {"url": ""}}),
        says("Hi", id="a", annotations=[], refusal=None, parts=[{"type": "text", "text": "Hi"}]),
    ],
)
def test_a_field_that_changes_nothing_is_accepted(harmless):
    assert meaning(harmless) == meaning({})


REFUSED = [
    ({"image_data": [{"data": "AAAA"}]}, "image_data"),
    ({"videos": [URL]}, "videos"),
    ({"prompt": "a"}, "prompt"),
    ({"input_ids": [1]}, "input_ids"),
    ({"stop_regex": "a+"}, "stop_regex"),
    ({"options": {"mirostat": 2}}, "mirostat"),
    ({"extra_body": {"guided_json": SCHEMA}}, "guided_json"),
    ({"format": "yaml"}, "format"),
    ({"max_tokens": 5, "n_predict": 6}, "n_predict"),
    ({"format": SCHEMA, "response_format": {"type": "text"}}, "format"),
    ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format.type"),
    (
        {"structured_outputs": {"regex": "a", "structural_tag": "{}"}},
        "structured_outputs.structural_tag",
    ),
    (says("a", role="system") | {"images": [URL]}, "images"),
    (says("a", videos=[URL]), "messages[0].videos"),
    (says("a", tools=[TOOL]), "messages[0].tools"),
    (says("a", role="assistant", prefix=True), "messages[0].prefix"),
    (says("a", parts=[{"type": "file", "url": URL}]), "messages[0].parts"),
    (says(IMAGE | {"type": "text", "text": "a"}), "messages[0].content[0].image_url"),
    (says(IMAGE | {"text": "a"}), "messages[0].content[0].text"),
    (says({"type": "text", "text": "a", "image": URL}), "messages[0].content[0].image"),
    (says({"type": "file", "file": {"filename": "a"}}), "messages[0].content[0].file"),
    ({"functions": [{"name": "a b"}]}, "functions[0].name"),
    ({"functions": [LOOK], "tools": [TOOL]}, "functions"),
    ({"functions": [LOOK], "function_call": {"name": "other"}}, "function_call"),
]


@pytest.mark.parametrize(("change", "param"), REFUSED, ids=[param for _, param in REFUSED])
def test_content_or_a_constraint_that_cannot_be_used_is_refused_by_name(change, param):
    with pytest.raises(InvalidRequest) as refusal:
        request_of(change)
    assert refusal.value.param == param and param in str(refusal.value)


@pytest.mark.parametrize("name", ["images", "system"])
def test_a_bare_prompt_takes_nothing_of_a_chat(name):
    body = {"prompt": "a", name: [URL]}
    for read in (
        lambda: validate(CompletionBody, body),
        lambda: validate(TokenizeBody, body).request(),
    ):
        with pytest.raises(InvalidRequest, match=name):
            read()


def test_a_part_keeps_its_own_sizing():
    video = {"type": "video_url", "video_url": {"url": URL, "fps": 1}, "max_frames": 4}
    image, clip = request_of(says(IMAGE | {"max_pixels": 99}, video)).prompt[0].parts
    assert image == Image(URL, "high", "messages[0].content[0].image_url", {"max_pixels": 99})
    assert clip == Video(URL, "messages[0].content[1].video_url", {"fps": 1, "max_frames": 4})


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_what_may_be_called(mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [OTHER]}}
    chat = request_of({"tools": [TOOL, OTHER], "tool_choice": choice}).chat
    assert [function.name for function in chat.callable] == ["other"]
    assert (len(chat.tools), chat.tool_choice.is_free) == (2, mode == "auto")
