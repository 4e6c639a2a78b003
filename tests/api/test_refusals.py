"""Bad input gets a 4xx in OpenAI's shape that names the field, or the limit and its flag."""

import httpx
import openai
import pytest

from tests.api.gateways import KEY, sdk_for
from tests.gateway.media import pictures
from tests.support.client import eventually
from tests.support.requests import chat, completion, image_part, letters, picture

TOOLS = [{"type": "function", "function": {"name": "look"}}]
JSON = {"type": "json_object"}


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}


def message(**fields):
    return {"messages": [{"role": "user", "content": "x", **fields}]}


BAD = [
    ({"messages": []}, "messages"),
    ({"messages": "Hello"}, "messages"),
    ({"messages": ["Hello"]}, "messages[0]"),
    (message(role="wizard"), "messages[0].role"),
    (message(content=None), "messages[0]"),
    (message(content=7), "messages[0].content"),
    (message(content=[{"type": "input_audio"}]), "messages[0].content[0].type"),
    (message(content=[{"type": "image_url"}]), "messages[0].content[0]"),
    (message(content=[image_part("cat.jpg")]), "messages[0].content[0].image_url"),
    (message(content=[image_part(b"x", "max")]), "messages[0].content[0].image_url.detail"),
    (message(tool_calls=[{"function": {"name": "a"}}]), "messages[0]"),
    *(
        ({name: value}, name)
        for name, values in {
            "temperature": [-1, "hot"],
            "top_p": [1.5],
            "top_k": [-2, 2**40],
            "min_p": [2],
            "n": [0],
            "seed": [2**64],
            "priority": [2**63],
            "max_tokens": [0, 1.5, 10**30],
            "min_tokens": [9, 2**40],
            "presence_penalty": [3],
            "repetition_penalty": [0],
            "top_logprobs": [21],
            "stop": [7, ["x"] * 65],
            "stop_token_ids": [[-1], [2**40]],
            "logit_bias": [{"cat": 1}, {"99999": 1}, {"1": "up"}],
            "chat_template_kwargs": [{"tokenize": True}, {"messages": []}],
            "tool_choice": ["required", {"type": "function", "function": {"name": "look"}}],
            "tools": [TOOLS * 2],
            "structured_outputs": [{}, {"regex": "a", "choice": ["a"]}],
            "response_format": [
                {"type": "json_schema"},
                schema({"type": "colour"}),
                schema({"type": "array", "uniqueItems": True}),
            ],
            "reasoning_effort": ["low", "much"],
            "thinking_token_budget": [5, -2],
            "include_reasoning": [False],
            "echo": [True],
            "prompt_logprobs": [-1, 21],
            "prompt_logprobs_from": [3],
            "answer_token_ids": [[], [-1], [2**70], [30] * 2100],
            "max_completion_tokens": [0],
            "use_beam_search": [True],
            "chat_template": ["{{ 1 }}"],
            "guided_regex": ["a"],
            "functions": ["look"],
            "function_call": [{"name": "look"}],
            "truncate_prompt_tokens": [5],
            "allowed_token_ids": [[1]],
        }.items()
        for value in values
    ),
    ({"logprobs": False}, "top_logprobs"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": JSON, "ignore_eos": True}, "ignore_eos"),
    ({"response_format": JSON, "structured_outputs": {"regex": "a"}}, "structured_outputs"),
    ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex"),
    ({"structured_outputs": {"grammar": "start: missing"}}, "structured_outputs.grammar"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
    ({"tools": [{"type": "custom"}]}, "tools[0].type"),
    ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
]


@pytest.mark.parametrize(("change", "param"), BAD, ids=[param for _, param in BAD])
def test_a_bad_chat_is_refused_before_any_event(api, change, param):
    error = api.refusal({**chat("Hi", stream=True, ignore_eos=False), **change})
    assert set(error) == {"message", "type", "param", "code"}
    assert (error["type"], error["param"]) == ("invalid_request_error", param)


@pytest.mark.parametrize("prompt", ["", [], [[]], 5, [1, "a"], [True], [-1], [2**70], ["a", ""]])
def test_a_bad_prompt_is_refused(api, prompt):
    assert api.refusal(completion(prompt, stream=True))["param"] == "prompt"


@pytest.mark.parametrize("kind", ["input_audio", "audio_url"])
def test_audio_is_refused_by_name(api, kind):
    assert "audio is not supported" in api.refusal(chat("Hi", {"type": kind}))["message"]


@pytest.mark.parametrize(
    "change", [{"prompt_logprobs_from": 3}, {"answer_token_ids": [30]}, {"min_tokens": 1}]
)
def test_bad_scoring_of_a_completion_is_refused(api, change):
    body = completion([30, 31, 32], echo=True, max_tokens=0, **change)
    assert [api.refusal(body)["param"]] == list(change)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff", b'{"prompt": "\\ud800"}', b'{"top_p": NaN}']
)
def test_a_body_that_is_no_request_is_refused(api, body):
    for route in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
        response = api.http.post(route, content=body)
        assert (response.status_code, response.json()["error"]["code"]) == (400, None)


def test_other_models_routes_and_methods_are_refused_in_the_same_shape(api, sdk):
    with pytest.raises(openai.NotFoundError, match="tiny"):
        sdk.completions.create(model="gpt-4o", prompt="x")
    for path, cause in (("/v1/embeddings", "Not Found"), ("/v1/completions", "Method Not Allowed")):
        assert api.http.get(path).json()["error"]["message"] == f"{cause}: GET {path}"


def test_a_schema_that_overflows_the_compilers_stack_harms_nobody(api):
    chain = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(15_000)}
    deep = schema({"$ref": "#/$defs/0", "$defs": {**chain, "15000": {}}})
    error = api.refusal(chat("Hi", response_format=deep, ignore_eos=False))
    assert error["param"] == "response_format"
    assert api.ask(chat("Hi")).stats["recoveries"] == 0


@pytest.mark.parametrize(
    ("body", "status", "flag"),
    [
        (chat("x" * 100_000), 413, "--max-body-bytes"),
        (chat("x", nest=[[[[[[[[1]]]]]]]]), 400, "--max-json-depth"),
        (chat("x", n=3), 400, "--max-n"),
        (completion(["a", "b", "c"]), 400, "--max-n"),
        (
            chat("x", structured_outputs={"regex": "a" * 301}, ignore_eos=False),
            400,
            "--max-grammar",
        ),
        (
            chat("x", response_format=schema({"title": "a" * 301}), ignore_eos=False),
            400,
            "--max-grammar",
        ),
        (chat(*[picture(1, 8, 8)] * 3, "x"), 400, "--limit-mm-per-prompt"),
        (chat(pictures.declaring_size("PNG", 16000), "x"), 400, "--max-image-pixels"),
        (chat(letters(0, 3000), stream=True), 400, "--max-model-len"),
        (chat("x" * 90_000), 400, "--max-model-len"),
        (completion([5] * 2048), 400, "--max-model-len"),
        (chat("x", max_tokens=2048), 400, "--max-model-len"),
        (chat(image_part("file:///x.png"), "x"), 400, "--allowed-local-media"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_names_its_flag(narrow, body, status, flag):
    assert flag in narrow.refusal(body, status)["message"]


def test_a_body_without_a_length_is_limited_too(narrow):
    response = narrow.http.post("/tokenize", content=iter([b" " * 60_000] * 2))
    assert response.status_code == 413


def test_requests_at_the_limits_are_served(narrow):
    body = chat(picture(1, 100, 100), picture(2, 8, 8), "x", n=2, nest=[[[[[[[1]]]]]]])
    assert len(narrow.ask(body).choices) == 2
    assert narrow.ask(completion([5] * 2047, max_tokens=None)).usage["total_tokens"] == 2048


def test_the_key_guards_every_route_but_health_and_the_page(api):
    paths = api.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
    assert len(routes) >= 10
    wrong = ({}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": KEY}, {"X-Api-Key": "x"})
    with httpx.Client(base_url=api.url, trust_env=False) as stranger:
        for method, path in [*routes, ("get", "/docs"), ("get", "/openapi.json")]:
            for headers in wrong:
                response = stranger.request(method, path, headers=headers)
                error = response.json()["error"]
                assert error["type"] == "authentication_error"
                assert path.startswith("/v1/messages") or error["code"] == "invalid_api_key"
                assert response.status_code == 401
        assert stranger.get("/health").status_code == stranger.get("/").status_code == 200
    with pytest.raises(openai.AuthenticationError):
        sdk_for(api).with_options(api_key="wrong").models.list()
    eventually(lambda: "401" in api.gateway.log())
    assert KEY not in api.gateway.log()
