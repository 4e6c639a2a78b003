"""Workers with a shorter context than the gateway's change no answer."""

import pytest
from typer.testing import CliRunner

from epd_cli import serve
from epd_cli.main import app
from epd_cli.placement import place
from tests.support import families
from tests.support.checkpoints import edit_json
from tests.support.client import eventually
from tests.support.requests import chat, letters, picture

PHOTO = chat(picture(1, 1120, 840), "Describe it.")  # 1,200 tokens, or 384 if sized for 512


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = families.qwen2_5_vl(tmp_path_factory.mktemp("qwen"))
    edit_json(folder / "preprocessor_config.json", lambda c: c.update(max_pixels=12845056))
    return folder


def test_a_smaller_worker_that_joins_or_is_left_alone_never_resizes_a_picture(new_fleet, qwen):
    fleet = new_fleet("e/pd", qwen, worker_wait_s=0.5)
    expected = fleet.cold(PHOTO)
    assert expected.stats["media_sizes"] == [{"width": 1120, "height": 840}]

    small = fleet.add("pd", max_model_len=512)
    replies = fleet.ask_together([{**PHOTO, "cache_salt": str(n)} for n in range(3)])
    assert [reply.bits for reply in replies] == [expected.bits] * 3
    assert [w["counters"]["steps"] for w in fleet.workers() if w["pid"] == small.pid] == [0]
    assert fleet.http.get("/v1/models").json()["data"][0]["max_model_len"] == 2048

    fleet.one("pd").kill()
    eventually(lambda: fleet.http.get("/v1/models").json()["data"][0]["max_model_len"] == 512)
    assert "the workers' --max-model-len" in fleet.refusal(PHOTO)["message"]
    limited = fleet.add_gateway(max_model_len=512).ask(PHOTO)
    assert limited.usage["prompt_tokens"] < 512


def test_an_answer_without_max_tokens_is_the_same_from_any_mix_of_workers(new_fleet, cold):
    fleet = new_fleet("p", max_model_len=120)
    fleet.add("d", max_model_len=60)
    body = chat(letters(1, 20), max_tokens=None, temperature=1, seed=1, frequency_penalty=0.5)
    short = fleet.ask(body)
    assert (short.usage["total_tokens"], short.choices[0]["finish_reason"]) == (60, "length")
    assert "--max-model-len" in fleet.refusal({**body, "max_tokens": 60})["message"]

    fleet.add("d", max_model_len=500)  # more than the prefill worker could recover
    replies = fleet.add_gateway(max_model_len=500).ask_together([body] * 6)
    expected = cold({**body, "max_tokens": 120 - short.usage["prompt_tokens"]})
    assert [reply.bits for reply in replies] == [expected.bits] * 6
    assert any(reply.stats["recoveries"] for reply in replies)
    assert short.tokens == expected.tokens[: len(short.tokens)]


def test_epd_serve_shortens_only_its_workers_to_fit(tiny_vlm, monkeypatch):
    lengths = {}

    async def note(children, stages, *rest):
        lengths.update({c.name: c.environment.get("EPD_MAX_MODEL_LEN") for c in stages[-1]})

    def short_of_memory(layout, footprint, devices, max_len, may_shorten, ranks):
        length = 512 if may_shorten else max_len
        return place(layout, footprint, devices, length, may_shorten=False, ranks=ranks)

    monkeypatch.setattr(serve, "_supervise", note)
    monkeypatch.setattr(serve, "place", short_of_memory)
    monkeypatch.setattr("epd.telemetry.logs.configure", lambda *_: None)
    command = ["serve", str(tiny_vlm), "--port", "0", "--topology", "epd", "--device", "cpu"]
    result = CliRunner().invoke(app, command)
    assert lengths == {"encoder+prefill+decode": "512", "gateway": None}
    assert "still sized for 2048 tokens" in result.stderr
    CliRunner().invoke(app, [*command, "--max-model-len", "700"])
    assert set(lengths.values()) == {"700"}
