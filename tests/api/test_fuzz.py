"""Valid requests are changed at random. Each gets an answer or a 4xx, and never a 500."""

import copy
import json

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import given, settings
from hypothesis import strategies as st

from epd.v1 import gateway_pb2 as pb
from epd.v1.gateway_pb2_grpc import GatewayServiceStub
from epd_gateway.api import schema, spellings
from epd_gateway.api.anthropic.content import DocumentBlock, ToolResultBlock
from epd_gateway.api.anthropic.schema import MessagesBody
from epd_gateway.api.chat_schema import ChatMessage, Part
from epd_gateway.api.responses.items import ReasoningItem
from epd_gateway.api.responses.schema import ResponsesBody
from tests.api.gateways import KEY
from tests.support.requests import file_of, image_part, picture

FILE = file_of(picture(1, 8, 8))
IMAGE = image_part(FILE, "low")
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
FUNCTION = {"name": "look", "description": "Looks.", "parameters": SCHEMA}
CALL = {"name": "look", "arguments": '{"a": 1}'}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "name": "Ann", "content": [IMAGE, {"type": "text", "text": "What?"}]},
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Hm."}],
        "tool_calls": [{"id": "a", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "1"},
]
CHAT = {"messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}]}
SAMPLING = {"max_tokens": 2, "seed": 1, "stop": ["a"], "logit_bias": {"70": 1}, "top_p": 0.5}
OLDER = [MESSAGES[1], {"role": "assistant", "function_call": CALL}, {"role": "function"}]
FORM = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
URL = IMAGE["image_url"]["url"]
SHOWN = [
    {"type": "input_image", "image_url": URL, "detail": "low"},
    {"type": "input_file", "file_data": "data:,a", "filename": "a.txt"},
]
RESPONSE = {
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "user", "content": SHOWN},
        {"type": "reasoning", "summary": [], "content": [{"text": "Hm."}]},
        {"type": "function_call", "call_id": "a", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": [{"text": "1"}]},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "tool_choice": {"type": "function", "name": "look"},
    "reasoning": {"effort": "none"},
}
TEXT = {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
BLOCKS = [
    {"type": "image", "source": {"type": "base64", "data": URL.partition(",")[2]}},
    {"type": "document", "title": "a", "source": {"type": "content", "content": "b"}},
]
USE = {"type": "tool_use", "id": "a", "name": "look", "input": {"a": 1}}
MESSAGE = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "What?"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, USE]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": BLOCKS}],
        },
    ],
    "tools": [{"name": "look", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "adaptive"},
}
PREFILLED = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TWO = {"max_tokens": 2}
BODIES = [
    ("/v1/responses", RESPONSE | TWO),
    ("/v1/responses", TWO | {"input": "a", "text": TEXT, "top_logprobs": 1, "stream": True}),
    ("/v1/responses/input_tokens", RESPONSE),
    ("/v1/messages", MESSAGE | TWO),
    ("/v1/messages", TWO | {"messages": PREFILLED, "output_config": TEXT, "stream": True}),
    ("/v1/messages/count_tokens", MESSAGE),
    ("/v1/chat/completions", CHAT | SAMPLING | {"chat_template_kwargs": {"a": 1}}),
    ("/v1/chat/completions", {"messages": OLDER, "functions": [FUNCTION], "max_tokens": 2}),
    ("/v1/chat/completions", {"messages": MESSAGES[:2], "response_format": FORM, "max_tokens": 2}),
    ("/v1/completions", SAMPLING | {"prompt": ["a", [70, 71]], "logprobs": 1, "stream": True}),
    ("/tokenize", CHAT | {"return_token_strs": True}),
    ("/tokenize", {"prompt": "a", "add_special_tokens": False}),
    ("/detokenize", {"tokens": [70, 71]}),
]

MODELS = (schema.ChatBody, schema.CompletionBody, schema.TokenizeBody, ChatMessage, Part)
MODELS += (ResponsesBody, MessagesBody, DocumentBlock, ToolResultBlock, ReasoningItem)
NAMES = {name for model in MODELS for name in (*model.model_fields, *model.spellings)}
NAMES |= {*spellings.UNSUPPORTED, "url", "schema", "json", "regex", "choice", "size", "video", ""}
TEXTS = ["", " ", "a", "\x00", "é🙂", "<image>", "<end_of_utterance>", "{", "{}", "[1]", "data:,"]
TEXTS += ["text", "image_url", "video_url", "user", "assistant", "none", "required", "look", "low"]
TEXTS += ["file", "input_file", "reasoning", "function_call", "tool_use", "tool_result", "system"]
INTEGERS = [0, 1, 2, -1, 3000, 2**31 - 1, 2**31, 2**63, -(2**63), 2**64, 10**400]
FLOATS = [0.0, 0.5, -1.0, 1e-320, 1e308]
VALUES = st.recursive(
    st.sampled_from([None, True, False, *TEXTS, *INTEGERS, *FLOATS, [], {}, IMAGE, SCHEMA]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(sorted(NAMES)), inner, max_size=3)
    ),
    max_leaves=4,
)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from containers(inner)


@st.composite
def requests(draw):
    """An entry is replaced, removed or added, anywhere in a body, up to three times."""
    route, body = copy.deepcopy(draw(st.sampled_from(BODIES)))
    for _ in range(draw(st.integers(1, 3))):
        inner = draw(st.just(body) | st.sampled_from(list(containers(body))))
        keys = list(inner) if isinstance(inner, dict) else range(len(inner))
        change, value = draw(st.sampled_from("=-+")), copy.deepcopy(draw(VALUES))
        if change == "=" and keys:
            inner[draw(st.sampled_from(keys))] = value
        elif change == "-" and keys:
            del inner[draw(st.sampled_from(keys))]
        elif isinstance(inner, dict):
            inner[draw(st.sampled_from(sorted(NAMES)))] = value
        else:
            inner.append(value)
    return route, {"max_tokens": 2} | body


@pytest.mark.parametrize(("route", "body"), BODIES)
def test_the_bodies_are_valid_before_they_are_changed(api, route, body):
    assert api.http.post(route, json=body).status_code == 200


@settings(max_examples=280)
@given(request=requests())
def test_no_body_gives_a_500(api, request):
    route, body = request
    response = api.http.post(route, json=body)
    assert response.status_code in (200, 400, 404), response.text
    assert "server_error" not in response.text and "api_error" not in response.text


SCALARS = {
    FieldDescriptor.TYPE_BOOL: [True, False],
    FieldDescriptor.TYPE_BYTES: [b"", b"a", FILE, FILE[:40]],
    FieldDescriptor.TYPE_DOUBLE: [*FLOATS, float("nan"), float("inf")],
    FieldDescriptor.TYPE_INT32: [0, 1, 70, -1, 2**31 - 1, -(2**31)],
    FieldDescriptor.TYPE_INT64: [0, -1, 2**63 - 1, -(2**63)],
    FieldDescriptor.TYPE_UINT32: [0, 1, 2, 3000, 2**32 - 1],
    FieldDescriptor.TYPE_STRING: [*TEXTS, "null", '"a"', '{"a": NaN}', json.dumps(SCHEMA)],
}
PROTO_CHAT = pb.ChatRequest(
    messages=[
        {"role": "user", "parts": [{"image": {"data": FILE, "detail": "low"}}, {"text": "What?"}]},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "parts": [{"text": "1"}]},
    ],
    tools=[{"name": "look", "parameters": json.dumps(SCHEMA)}],
    options={"max_tokens": 2},
)
CALLS = [
    ("Chat", PROTO_CHAT),
    ("Complete", pb.CompleteRequest(prompts=[{"text": "a"}], options={"max_tokens": 2})),
    ("Tokenize", pb.TokenizeRequest(chat=PROTO_CHAT)),
    ("Detokenize", pb.DetokenizeRequest(tokens=[70])),
]


def change_a_field(draw, message):
    field = draw(st.sampled_from(list(message.DESCRIPTOR.fields)))
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, item = (draw(st.sampled_from(SCALARS[f.type])) for f in field.message_type.fields)
        value[key] = item
    elif field.message_type and field.is_repeated:
        index = draw(st.integers(0, len(value)))
        change_a_field(draw, value[index] if index < len(value) else value.add())
    elif field.message_type:
        change_a_field(draw, value)
    elif field.is_repeated:
        value.append(draw(st.sampled_from(SCALARS[field.type])))
    else:
        setattr(message, field.name, draw(st.sampled_from(SCALARS[field.type])))


@pytest.fixture(scope="module")
def stub(grpc_address):
    with grpc.insecure_channel(grpc_address) as channel:
        yield GatewayServiceStub(channel)


@settings(max_examples=100)
@given(data=st.data())
def test_no_proto_gives_an_internal_error(stub, data):
    method, request = copy.deepcopy(data.draw(st.sampled_from(CALLS)))
    for _ in range(data.draw(st.integers(1, 3))):
        change_a_field(data.draw, request)
    try:
        reply = getattr(stub, method)(request, metadata=[("authorization", f"Bearer {KEY}")])
        assert method.endswith("okenize") or list(reply)[-1].HasField("usage")
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()
