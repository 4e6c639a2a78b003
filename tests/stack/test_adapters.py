"""LoRA adapters on real workers: their names, their caches, and their bits through any trouble."""

import copy
import shutil
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from epd.client import Client
from epd.errors import InvalidRequest
from epd.models.registry import open_model
from epd.pool_size import PoolNeeds
from epd_cli.main import app
from epd_cli.terminal.gateway import printable
from tests.support import families
from tests.support.adapters import flag, write_adapter
from tests.support.client import eventually
from tests.support.hooks import AsOnGpu
from tests.support.oracle import Oracle
from tests.support.requests import chat, completion, letters, picture
from tests.support.stack import Fleet

IMAGE, QUESTION = picture(1, 128, 96), "Describe the image."
FLAGS = {"max_model_len": 512, "max_num_batched_tokens": 40, "max_num_seqs": 6}
MODELS = ("tiny", "sql", "charts")


def mixed_bodies():
    """Each prompt is sent to every model."""
    sampled = {"temperature": 0.9, "repetition_penalty": 1.2, "max_tokens": 130, "seed": 3}
    prompts = [chat(letters(1, 150), **sampled), chat(letters(2, 9), IMAGE, "?", **sampled)]
    return [body | {"model": model} for body in prompts for model in MODELS]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A model with recurrent layers, whose snapshots must be kept apart too, and two adapters."""
    model = families.qwen3_5(tmp_path_factory.mktemp("hybrid"))
    oracle, sql, charts = Oracle(model), *map(tmp_path_factory.mktemp, ("sql", "charts"))
    merged = copy.copy(oracle)
    merged.model = write_adapter(oracle.model, sql)
    targets = r".*language_model.*(v_proj|in_proj_z|up_proj)|lm_head"
    write_adapter(oracle.model, charts, seed=1, r=16, target_modules=targets)
    both = flag(sql=sql, charts=charts)
    return SimpleNamespace(model=model, sql=sql, charts=charts, both=both, merged=merged)


@pytest.fixture(scope="module")
def _fleet(tuned):
    with Fleet(tuned.model).with_workers("e/p/d", lora_modules=tuned.both, **FLAGS) as fleet:
        yield fleet


@pytest.fixture
def fleet(_fleet):
    _fleet.reset()
    yield _fleet
    _fleet.assert_drains()


def test_an_answer_about_a_picture_is_the_merged_models(fleet, tuned):
    reply = fleet.ask(chat(IMAGE, QUESTION, model="sql"))
    tuned.merged.assert_agrees(reply, [IMAGE, QUESTION], tolerance=1e-3)


def test_adapters_share_the_pictures_embedding_and_no_kv(fleet):
    with fleet.counting() as work:
        first = [fleet.ask(chat(IMAGE, letters(0, 60), model=model)) for model in MODELS]
    assert work["encoded_units"] == 1
    assert [reply.cached for reply in first] == [0, 0, 0]
    assert len({str(reply.bits) for reply in first}) == 3

    again = [fleet.ask(chat(IMAGE, letters(0, 60), model=model)) for model in MODELS]
    assert all(reply.cached == reply.usage["prompt_tokens"] - 1 for reply in again)
    assert [reply.bits for reply in again] == [reply.bits for reply in first]


def test_rest_lists_the_adapters_and_names_them_in_replies(fleet):
    cards = fleet.http.get("/v1/models").json()["data"]
    parents = [("tiny", None), ("charts", "tiny"), ("sql", "tiny")]
    assert [(card["id"], card["parent"]) for card in cards] == parents
    assert fleet.http.get("/v1/models/sql").json() == cards[2]

    replies = [fleet.post(completion("Hi", model=model)).json() for model in (*MODELS, None)]
    assert [reply["model"] for reply in replies] == [*MODELS, "tiny"]
    assert len({reply["system_fingerprint"] for reply in replies}) == 3
    assert {event["model"] for event in fleet.events(chat("Hi", model="sql"))} == {"sql"}
    assert fleet.http.post("/tokenize", json={"model": "sql", "prompt": "Hi"}).status_code == 200

    error = fleet.refusal(chat("Hi", model="sq1"), 404)
    assert error["message"] == "the models here are 'tiny', 'charts', 'sql'"
    assert fleet.http.get("/v1/models/sq1").status_code == 404


def test_responses_and_messages_serve_them_too(fleet):
    messages = [{"role": "user", "content": "Hi"}]
    options = {"max_tokens": 16, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    base, tuned = (
        fleet.post({"model": model, "messages": messages} | options).json() for model in MODELS[:2]
    )
    for route, field in (("/v1/responses", "input"), ("/v1/messages", "messages")):
        reply = fleet.http.post(route, json={"model": "sql", field: messages} | options).json()
        assert (reply["model"], reply["system_fingerprint"]) == ("sql", tuned["system_fingerprint"])
        assert reply["token_ids"] == tuned["choices"][0]["token_ids"]
        assert reply["token_ids"] != base["choices"][0]["token_ids"]


def test_grpc_serves_them_too(fleet):
    over_rest = fleet.ask(chat("Hi", model="charts"))
    with Client(fleet.http.get("/cluster").json()["grpc_address"]) as client:
        assert list(client.model().adapters) == ["charts", "sql"]
        options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "top_logprobs": 0}
        reply = client.chat("Hi", model="charts", **options)
        assert reply.usage.model == client.complete("Hi", model="charts", **options).usage.model
        with pytest.raises(InvalidRequest, match="the models here are"):
            client.chat("Hi", model="sq1")
    assert reply.usage.model == "charts"
    logprobs = [delta.logprob for delta in reply.choices[0].deltas]
    assert logprobs == [token["logprob"] for token in over_rest.tokens]


def test_the_terminal_asks_an_adapter(fleet):
    answers = [fleet.ask(chat("Hi", model=model, ignore_eos=False)).text for model in MODELS]
    line = ["chat", "Hi", "--adapter", "sql", "--max-tokens", "8", "--url", fleet.url]
    assert CliRunner().invoke(app, line).stdout.strip() == printable(answers[1]).strip()
    assert answers[0] != answers[1]


def test_scoring_an_adapters_answer_gives_the_logprobs_that_it_was_made_with(fleet):
    prompt = list(range(20, 90))
    made = fleet.post(completion(prompt, model="charts", return_token_ids=True)).json()["choices"][
        0
    ]
    body = completion(prompt + made["token_ids"], model="charts", echo=True, max_tokens=0)
    scored = fleet.post(body).json()["choices"][0]
    assert scored["logprobs"]["token_logprobs"][-8:] == made["logprobs"]["token_logprobs"]


def test_a_mix_keeps_the_bits_in_graphs_with_two_steps_in_flight_and_a_full_pool(
    fleet, tuned, new_fleet
):
    expected = [fleet.cold(body).bits for body in mixed_bodies()]
    language = open_model(str(tuned.model)).language
    pool = PoolNeeds.of(language, 4, 16, max_model_len=512, step_tokens=40).least_bytes
    flags = {"async_scheduling": True, "enforce_eager": False, "kv_cache_memory_bytes": pool}
    in_another_order = flag(charts=tuned.charts, sql=tuned.sql)
    tight = new_fleet(
        "epd", tuned.model, hooks={"epd": AsOnGpu()}, lora_modules=in_another_order, **FLAGS | flags
    )
    for _ in ("cold", "warm"):
        assert [reply.bits for reply in tight.ask_together(mixed_bodies())] == expected
    assert tight.counters()["preemptions"] > 0
    assert AsOnGpu.LOOKED_AHEAD in tight.one("epd").log()
    assert AsOnGpu.EAGER not in tight.one("epd").log()


def test_a_stream_waits_for_its_own_weights_and_new_ones_get_no_hit(
    fleet, tuned, new_fleet, new_gate, background, tmp_path
):
    """Under one name, `sql`, workers come with the old weights, with none, and with others."""
    body = chat(letters(0, 100), model="sql", max_tokens=30, stream=True)
    old, new = fleet.cold(body).bits, fleet.cold(body | {"model": "charts"}).bits
    folder, gate = shutil.copytree(tuned.sql, tmp_path / "sql"), new_gate().shut(after_steps=9)
    flags = FLAGS | {"lora_modules": flag(sql=folder), "kv_cache_dir": tmp_path / "kv"}
    upgraded = new_fleet("pd", tuned.model, hooks={"pd": gate}, **flags)
    reply = background(upgraded.ask, body)
    eventually(gate.is_holding)

    shutil.copytree(tuned.charts, folder, dirs_exist_ok=True)
    others = upgraded.start("pd", lora_modules=None), upgraded.start("pd")
    upgraded.admit(*others)
    upgraded.one("pd").kill()
    rescuer = upgraded.add("pd", lora_modules=flag(renamed=tuned.sql))
    assert reply.result().bits == old
    assert reply.result().stats["recoveries"] > 0
    steps = {worker["pid"]: worker["counters"]["steps"] for worker in upgraded.workers()}
    assert [steps[worker.pid] > 0 for worker in (*others, rescuer)] == [False, False, True]

    upgraded.await_index()
    after = upgraded.ask(body | {"stream": False})
    assert (after.bits, after.cached) == (new, 0)
    assert upgraded.ask(body | {"stream": False, "model": "renamed"}).cached > 0
