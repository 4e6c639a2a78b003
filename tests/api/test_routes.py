"""The routes and headers around generation, and the log."""

import re
from importlib.metadata import version

import httpx
import pytest

from tests.api.gateways import saying, tokens_of
from tests.support.client import eventually
from tests.support.requests import chat, letters, picture


def test_the_model_and_the_version_are_listed(api, sdk, tiny_vlm):
    (model,) = sdk.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", str(tiny_vlm), 2048)
    assert sdk.models.retrieve("tiny") == model
    assert api.http.get("/v1/models/org/other").status_code == 404
    assert api.http.get("/version").json() == {"version": version("epd-serve")}


def test_tokenize_and_detokenize_are_inverses(api):
    text = "The quick 🦊<box>"
    answer = api.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert answer["count"] == len(answer["tokens"]) == len(answer["token_strs"])
    assert (answer["token_strs"][-1], answer["max_model_len"]) == ("<box>", 2048)
    assert api.http.post("/detokenize", json=answer).json() == {"prompt": text}
    assert api.http.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"


def test_tokenize_counts_pictures_and_prompts_that_are_too_long(api):
    body = chat(picture(5), "What?")
    assert len(tokens_of(api, body)) == api.ask(body).usage["prompt_tokens"]
    assert len(tokens_of(api, {"prompt": letters(0, 3000)})) > 2048


def test_openapi_describes_the_bodies(api):
    response = api.http.get("/openapi.json")
    schemas = response.json()["components"]["schemas"]
    assert {"messages", "tools", "top_k"} <= set(schemas["ChatBody"]["properties"])
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)) <= set(schemas)
    assert "openapi.json" in api.http.get("/docs").text


def test_only_allowed_origins_may_call_from_a_browser(api, narrow):
    def preflight(client, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization"
        response = httpx.options(f"{client.url}/v1/completions", headers=headers, trust_env=False)
        return response.headers.get("access-control-allow-origin")

    origin = "https://app.example"
    assert preflight(api, origin) == origin
    assert preflight(api, "https://other.example") is preflight(narrow, origin) is None
    refused = api.http.post("/v1/completions", headers={"Origin": origin})
    assert refused.headers["access-control-allow-origin"] == origin


def only_line(api, id):
    (line,) = eventually(lambda: [line for line in api.gateway.log().splitlines() if id in line])
    return line


def test_each_request_logs_one_line_with_its_id_and_none_of_its_text(api):
    answered = api.post(saying("private reply") | {"messages": chat("private words")["messages"]})
    id = answered.headers["x-request-id"]
    assert answered.json()["id"] == f"chatcmpl-{id}"
    assert re.search(r": 200, .*prompt_tokens=\d+", only_line(api, id))

    refused = api.post(chat("x", structured_outputs={"regex": "(private"}, ignore_eos=False))
    assert "400" in only_line(api, refused.headers["x-request-id"])
    assert "private" not in api.gateway.log()


def test_a_cancelled_request_logs_one_line(api):
    body = chat("Go on", max_tokens=2000, n=8, stream=True)
    with api.http.stream("POST", "/v1/chat/completions", json=body) as response:
        next(response.iter_lines())
    assert "cancelled" in only_line(api, response.headers["x-request-id"])
    api.assert_drains()


def test_a_clients_id_is_echoed_and_logged_but_names_no_work(api):
    headers = {"X-Request-ID": 'mine" %s error="x'}
    responses = [
        api.http.post("/v1/completions", json={"prompt": "x"}, headers=headers) for _ in "ab"
    ]
    assert {response.headers["x-request-id"] for response in responses} == set(headers.values())
    first, second = (response.json()["id"].removeprefix("cmpl-") for response in responses)
    assert first != second
    assert 'client_id="mine\\" %s error=\\"x"' in only_line(api, first)


@pytest.mark.parametrize("id", [b"a" * 257, b"caf\xe9", b"a\tb"])
def test_an_unusable_id_is_replaced(api, id):
    response = api.http.get("/version", headers={b"X-Request-ID": id})
    assert re.fullmatch("[0-9a-f]{24}", response.headers["x-request-id"])


def test_another_sites_page_is_refused_before_anything_is_done(api, narrow):
    plain = {"Origin": "https://other.example", "Content-Type": "text/plain"}
    for path in ("/v1/completions", "/reset_prefix_cache", "/tokenize"):
        response = api.http.post(path, content='{"prompt": "a", "max_tokens": 1}', headers=plain)
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (403, "origin_not_allowed")
        assert "--allowed-origins" in error["message"]
    named = plain | {"Origin": "https://app.example"}
    assert api.http.post("/tokenize", content='{"prompt": "a"}', headers=named).status_code == 200
    assert narrow.http.post("/tokenize", content="{}", headers=named).status_code == 403
