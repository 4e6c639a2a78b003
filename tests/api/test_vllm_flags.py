"""What the flags that come from vLLM do to a running gateway."""

import json
import re

import httpx
import pytest

import epd
from tests.api.gateways import KEY, prompt_of, second_gateway
from tests.support.checkpoints import VLM_TEMPLATE
from tests.support.requests import chat, completion

DEFAULTS = {"temperature": 1.5, "presence_penalty": 2}
TEMPLATE = "{{ preamble }}" + VLM_TEMPLATE


@pytest.fixture(scope="module")
def moved(api):
    gateway = second_gateway(
        api,
        api_key=f'["{KEY}", "second key"]',
        served_model_name='["tiny", "alias"]',
        override_generation_config=json.dumps(DEFAULTS | {"max_new_tokens": 40}),
        seed=7,
        chat_template=TEMPLATE,
        default_chat_template_kwargs='{"preamble": "Hear ye. "}',
        root_path="/team/llm/",
    )
    service = api.services[-1]
    yield gateway
    service.kill()


def test_any_of_the_keys_and_names_will_do(moved):
    address = moved.http.get("/cluster").json()["grpc_address"]
    for key, status in ((KEY, 200), ("second key", 200), ("second", 401), ("key", 401)):
        headers = {"Authorization": f"Bearer {key}"}
        assert moved.http.get("/v1/models", headers=headers).status_code == status
    with epd.Client(address, "second key") as client:
        assert client.model().id == "tiny"
    assert [card["id"] for card in moved.http.get("/v1/models").json()["data"]] == ["tiny", "alias"]
    assert moved.post(chat("Hi", model="alias")).json()["model"] == "tiny"
    assert "'tiny', 'alias'" in moved.refusal(chat("Hi", model="other"), 404)["message"]


def test_a_default_gives_the_bits_of_a_request_that_says_it(api, moved):
    bare = completion("Once", max_tokens=40, temperature=None)
    spelt_out = api.ask(bare | DEFAULTS | {"seed": 7}).bits
    assert moved.ask(bare).bits == moved.ask(bare | {"seed": None}).bits == spelt_out
    for name, value in {"temperature": 1, "presence_penalty": 0, "seed": 8}.items():
        own = moved.ask(bare | {name: value}).bits
        assert own == api.ask(bare | DEFAULTS | {"seed": 7, name: value}).bits != spelt_out


def test_a_seed_of_minus_one_is_still_a_new_one(moved):
    seeds = [moved.post(completion("x", seed=seed)).json()["seed"] for seed in (None, -1, -1)]
    assert seeds[0] == 7
    assert len(set(seeds)) == 3


def test_the_operators_length_holds_for_every_request(moved):
    for body in (chat("Hi", max_tokens=None), completion("x", max_tokens=100)):
        reply = moved.ask(body)
        assert (len(reply.tokens), reply.choices[0]["finish_reason"]) == (40, "length")
    assert moved.refusal(chat("Hi", max_tokens=50, min_tokens=41))["param"] == "min_tokens"


def test_a_request_overrides_the_templates_default_arguments(moved):
    assert prompt_of(moved, chat("Hi")).startswith("Hear ye. ")
    own = chat("Hi", chat_template_kwargs={"preamble": "Lo. "})
    assert prompt_of(moved, own).startswith("Lo. ")


@pytest.mark.parametrize("prefix", ["", "/team/llm"])
def test_a_proxy_may_keep_the_prefix_or_take_it_off(moved, prefix):
    assert moved.http.post(f"{prefix}/v1/chat/completions", json=chat("Hi")).status_code == 200
    assert moved.http.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/team/llm"}]
    with httpx.Client(base_url=moved.url + prefix, trust_env=False) as stranger:
        paths = ("/health", "/", "/page/main.js", "/v1/models", "/docs")
        assert [stranger.get(path).status_code for path in paths] == [200, 200, 200, 401, 401]
    assert moved.http.get("/team/llm").headers["location"] == "/team/llm/"
    assert moved.http.get(f"{prefix}/docs/?a=1").headers["location"] == "/team/llm/docs?a=1"
    assert moved.http.get("/team/llmx/health").status_code == 404


def test_all_that_docs_links_to_is_served_here(api):
    links = re.findall(r"""(?:href=|src=|url: )["']([^"']+)""", api.http.get("/docs").text)
    assert len(links) == 4
    for link in links:
        assert httpx.URL(link).is_relative_url
        assert not link.startswith("/")
        assert api.http.get(f"/{link}").status_code == 200
