"""Chat, Responses, Messages and gRPC give the same tokens, and stand behind the same guards."""

import base64
import json
import re
from functools import partial

import anthropic
import httpx
import openai
import pytest

import epd
from epd.v1 import gateway_pb2 as pb
from tests.api.gateways import KEY, anthropic_for, prompt_of, sdk_for
from tests.api.test_messages import image_block
from tests.api.test_resumption import PLENTY, rationed
from tests.api.test_routes import only_line
from tests.api.test_structure import ASK
from tests.support.client import eventually
from tests.support.requests import file_of, image_part, picture, user

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
PICK = {"name": "pick", "description": "Picks.", "parameters": SCHEMA}
CALL = {"name": "pick", "arguments": '{"n": 7}'}
ROUTES = {"/v1/responses": {"input": "Go."}, "/v1/messages": {"messages": ASK}}


def in_each_api():
    """One conversation: a picture, a remark and a call, and a result with a picture."""
    first, second = (image_part(picture(seed)) for seed in (1, 2))
    system = {"role": "system", "content": "Be brief."}
    chat = [
        *(system, user(first, "Pick.")),
        {"role": "assistant", "content": "Well.", "tool_calls": [{"id": "a", "function": CALL}]},
        {"role": "tool", "tool_call_id": "a", "content": user("Seen:", second)["content"]},
    ]

    def shown(part):
        return {"type": "input_image", "image_url": part["image_url"]["url"]}

    seen = [{"type": "input_text", "text": "Seen:"}, shown(second)]
    items = [
        {"role": "user", "content": [shown(first), {"type": "input_text", "text": "Pick."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Well."}]},
        {"type": "function_call", "call_id": "a", **CALL},
        {"type": "function_call_output", "call_id": "a", "output": seen},
    ]
    use = {"type": "tool_use", "id": "a", "name": "pick", "input": {"n": 7}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": ["Seen:", image_block(2)]}
    messages = [
        {"role": "user", "content": [image_block(1), {"type": "text", "text": "Pick."}]},
        {"role": "assistant", "content": [{"type": "text", "text": "Well."}, use]},
        {"role": "user", "content": [result]},
    ]
    tool = {"name": "pick", "description": "Picks.", "input_schema": SCHEMA}
    return {
        "/v1/chat/completions": {"messages": chat, "tools": [{"function": PICK}]},
        "/v1/responses": {"instructions": "Be brief.", "input": items, "tools": [PICK]},
        "/v1/messages": {"system": "Be brief.", "messages": messages, "tools": [tool]},
    }


@pytest.mark.parametrize("fixture", ["api", "agent"])
def test_one_conversation_gives_the_same_tokens_in_every_api(request, fixture):
    fleet = request.getfixturevalue(fixture)
    options = {"max_tokens": 24, "top_k": 0, "seed": 5, "return_token_ids": True}
    answers = []
    for route, body in in_each_api().items():
        reply = fleet.http.post(route, json=body | options | {"cache_salt": route}).json()
        tokens = reply.get("choices", [reply])[0]["token_ids"]
        answers.append((reply["prompt_token_ids"], tokens, reply["system_fingerprint"]))
        assert reply["seed"] == 5

    called = pb.Message(
        role="assistant", parts=[{"text": "Well."}], tool_calls=[CALL | {"id": "a"}]
    )
    with epd.Client(fleet.http.get("/cluster").json()["grpc_address"], KEY) as client:
        reply = client.chat(
            epd.message("system", "Be brief."),
            epd.message("user", file_of(picture(1)), "Pick."),
            called,
            epd.message("tool", "Seen:", file_of(picture(2)), tool_call_id="a"),
            tools=[pb.Tool(**PICK | {"parameters": json.dumps(SCHEMA)})],
            **options,
        )
    prompt, tokens = list(reply.prompt_token_ids[0]), list(reply.choices[0].token_ids)
    assert answers == [(prompt, tokens, reply.system_fingerprint)] * 3
    assert len(set(tokens)) > 4


def events_of(client, route, body):
    with client.http.stream("POST", route, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        for line in response.iter_lines():
            if line.startswith("data: "):
                yield json.loads(line.removeprefix("data: "))


def gathered(events):
    """The fields of a stream's reply, wherever its API has them."""
    reply = {}
    for event in events:
        reply |= event.get("response") or event.get("message") or event
    return reply


@pytest.mark.parametrize("route", ROUTES)
def test_a_streams_seed_and_fingerprint_give_its_tokens_again(api, route):
    body = ROUTES[route] | {"max_tokens": 16, "ignore_eos": True, "return_token_ids": True}
    first = gathered(events_of(api, route, body | {"return_stats": True}))
    pins = {name: first[name] for name in ("seed", "system_fingerprint")}
    again, other = (
        api.http.post(route, json=body | pins | change).json() for change in ({}, {"seed": 1})
    )
    assert again["token_ids"] == first["token_ids"] != other["token_ids"]
    assert first["stats"]["recoveries"] == 0

    refused = api.http.post(route, json=body | {"system_fingerprint": "other"})
    assert refused.status_code == 409
    assert pins["system_fingerprint"] in refused.json()["error"]["message"]


def attached(data, **fields):
    url = "data:application/octet-stream;base64," + base64.b64encode(data).decode()
    return {"messages": [user({"type": "file", "file": {"file_data": url, **fields}}, "What?")]}


def with_file_in_each_api(data):
    encoded = base64.b64encode(data).decode()
    file = {"type": "input_file", "file_data": encoded, "filename": "a"}
    document = {"type": "document", "title": "a", "source": {"type": "base64", "data": encoded}}
    return {
        "/v1/chat/completions": attached(data, filename="a"),
        "/v1/responses": {"input": [user(file, "What?")]},
        "/v1/messages": {"messages": [user(document, "What?")]},
    }


def test_a_file_is_the_picture_or_the_text_that_it_holds(api, media_folder):
    image, text = file_of(picture(6)), "Café <image>"
    wrapped = f'<document title="a">\n{text}\n</document>\n'
    for data, part in ((image, image), (text.encode(), wrapped)):
        expected = api.http.post("/tokenize", json={"messages": [user(part, "What?")]}).json()
        (path := media_folder / "attached").write_bytes(data)
        by_url = {"type": "input_file", "file_url": path.as_uri(), "filename": "a"}
        bodies = with_file_in_each_api(data).items()
        for route, body in [*bodies, ("/v1/responses", {"input": [user(by_url, "What?")]})]:
            reply = api.http.post(route, json=body | {"max_tokens": 1, "return_token_ids": True})
            assert reply.json()["prompt_token_ids"] == expected["tokens"]
    assert text in prompt_of(api, attached(text.encode()))


def test_a_damaged_pdf_is_refused_alike_everywhere(api):
    for route, body in with_file_in_each_api(b"%PDF-1.4\n").items():
        response = api.http.post(route, json=body)
        assert response.status_code == 400
        message = response.json()["error"]["message"]
        assert re.match(r"\w+\[0\]\.content\[0\]\.\w+: The PDF cannot be read", message)


def kind_of(response):
    """An error's status and kind, once its shape has been checked against its route."""
    body = response.json()
    if response.url.path.startswith("/v1/messages"):
        assert (body["type"], set(body["error"])) == ("error", {"type", "message"})
        assert response.headers["request-id"] == response.headers["x-request-id"]
        return response.status_code, body["error"]["type"]
    assert set(body) == {"error"} and set(body["error"]) == {"type", "message", "param", "code"}
    return response.status_code, body["error"]["code"]


GUARDS = {
    "key": ({"headers": {"authorization": "no"}}, 401, "invalid_api_key", "authentication_error"),
    "origin": ({"headers": {"origin": "null"}}, 403, "origin_not_allowed", "permission_error"),
    "size": ({"content": b" " * 100_001}, 413, "request_too_large", "request_too_large"),
    "depth": ({"content": b"[" * 9 + b"]" * 9}, 400, None, "invalid_request_error"),
    "syntax": ({"content": b"{"}, 400, None, "invalid_request_error"),
}


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize(
    "route", [*ROUTES, "/v1/responses/input_tokens", "/v1/messages/count_tokens"]
)
def test_each_guard_refuses_in_the_routes_own_shape(narrow, route, guard):
    sent, status, code, kind = GUARDS[guard]
    response = narrow.http.post(route, **sent)
    assert kind_of(response) == (status, kind if "messages" in route else code)
    assert guard != "depth" or "--max-json-depth" in response.text


def test_what_anthropics_routes_lack_is_refused_in_their_shape(api):
    other = api.http.post("/v1/messages", json={"model": "claude", "messages": ASK})
    assert kind_of(other) == kind_of(api.http.get("/v1/messages/batches"))
    assert kind_of(other) == (404, "not_found_error") and "'tiny'" in other.text
    assert kind_of(api.http.get("/v1/messages")) == (405, "invalid_request_error")
    headers = {f"x-{number}": "a" for number in range(200)}
    crowded = httpx.post(f"{api.url}/v1/messages?beta=true", headers=headers, trust_env=False)
    assert (crowded.status_code, crowded.json()["type"]) == (431, "error")


def metric(client, name):
    return sum(
        map(float, re.findall(rf"^epd:{name}{{.*}} (\S+)", client.http.get("/metrics").text, re.M))
    )


def test_streams_are_limited_cancelled_resumed_and_failed_as_chats_are(
    new_fleet, api, tmp_path, background
):
    fleet = new_fleet("", worker_wait_s=0.5, max_concurrent_requests=2)
    fleet.admit(doomed := rationed(fleet, "pd", tmp_path / "first", 0))
    options = {"max_tokens": 40, "ignore_eos": True, "seed": 2, "return_token_ids": True}

    def begun(ration, starts):
        """Each start returns after its first token, and its stream then waits for the worker."""
        ration.write_text(str(taken := fleet.counters()["steps"]))
        futures = list(map(background, starts))
        eventually(lambda: fleet.load("running") == 2)
        ration.write_text(str(taken + 4))
        return [future.result() for future in futures]

    def open_streams():
        streams = [events_of(fleet, route, body | options) for route, body in ROUTES.items()]
        return streams, begun(tmp_path / "first", [stream.__next__ for stream in streams])

    for route, stream, first in zip(ROUTES, *open_streams(), strict=True):
        stream.close()
        line = only_line(fleet, gathered([first])["id"].partition("_")[2])
        assert f"POST {route}" in line and "cancelled" in line
    eventually(lambda: metric(fleet, "request_failure_total") == 2)
    (tmp_path / "first").write_text(str(PLENTY))
    fleet.assert_drains()

    streams, _ = open_streams()
    refusals = [kind_of(fleet.http.post(route, json=body)) for route, body in ROUTES.items()]
    assert refusals == [(429, "overloaded"), (429, "rate_limit_error")]
    fleet.admit(heir := rationed(fleet, "pd", tmp_path / "second", PLENTY))
    doomed.kill()
    for (route, body), stream in zip(ROUTES.items(), streams, strict=True):
        alone = api.http.post(route, json=body | options).json()
        assert gathered(stream)["token_ids"] == alone["token_ids"]
    fleet.assert_drains()
    assert metric(fleet, "request_success_total") == 2

    asked = {"model": "tiny", "stream": True, "extra_body": options}
    starts = [
        partial(sdk_for(fleet).responses.create, input="Go.", **asked),
        partial(anthropic_for(fleet).messages.create, messages=ASK, max_tokens=40, **asked),
    ]
    response, message = begun(tmp_path / "second", starts)
    heir.kill()
    with pytest.raises(openai.APIError, match="worker"):
        list(response)
    with pytest.raises(anthropic.APIStatusError, match="worker") as failure:
        list(message)
    assert failure.value.body["error"]["type"] == "overloaded_error"
    eventually(lambda: fleet.gateway.log().count("failed in mid-stream") == 2)
    late = fleet.http.post("/v1/messages", json={"messages": ASK, "stream": True})
    assert kind_of(late) == (503, "overloaded_error")
