"""`epd bench` as a user runs it, against real stacks."""

import json
import re
import subprocess
import sys

import psutil
import pytest
from PIL import Image
from typer.testing import CliRunner

from epd_cli.main import app
from tests.support.stack import Fleet, reserve_port

SMALL = ["--output-tokens", 6, "--context-tokens", 1500, "--mix-requests", 8, "--mix-rate", 100]


def bench(*arguments):
    command = [sys.executable, "-m", "epd_cli", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def runs(path):
    return json.loads(path.read_text())["runs"]


def values(run):
    return {figure["name"]: figure["value"] for figure in run["figures"]}


@pytest.fixture(scope="module")
def fleet(tiny_vlm):
    with Fleet(tiny_vlm).with_workers("e/p/d") as fleet:
        yield fleet


@pytest.fixture(scope="module")
def url(fleet):
    return f"http://{fleet.gateway.address}"


@pytest.fixture(scope="module")
def measured(url, tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "all.json"
    result = bench(f"ours={url}/v1", *SMALL, "--json", path)
    assert result.returncode == 0, result.stdout + result.stderr
    return path, result


def test_every_workload_gives_figures_or_the_servers_reason(measured):
    path, result = measured
    (run,) = runs(path)
    assert (run["name"], run["model"], run["failures"]) == ("ours", "tiny", {})
    assert set(run["unsupported"]) <= {"video"}
    assert sum(figure["headline"] for figure in run["figures"]) == 8
    assert all(name in result.stdout for name in values(run))
    assert "ours: mix (8 of 8)" in result.stderr
    assert abs(values(run)["Context of 1,500: prompt"] - 1497) < 15


def test_a_second_run_is_unseen_unless_it_repeats_the_nonce(fleet, url, measured):
    def units_encoded(*flags):
        before = fleet.counters("encoder")["encoded_units"]
        assert bench(url, "--workload", "photo,screenshot", *flags).returncode == 0
        return fleet.counters("encoder")["encoded_units"] - before

    photo, screenshot, change = 5, 13, 2
    assert units_encoded() == photo + screenshot + change
    assert units_encoded("--nonce", runs(measured[0])[0]["settings"]["nonce"]) == 0


def test_saved_results_combine_into_ratios_and_a_chart(measured, tmp_path):
    (slow,) = runs(measured[0])
    for figure in slow["figures"]:
        figure["value"] *= 4 if figure["better"] == "lower" else 0.5
    slow["settings"]["output_tokens"] = 7
    (tmp_path / "slow.json").write_text(json.dumps({"runs": [slow]}))

    result = bench(f"[$^$]={tmp_path}/slow.json", measured[0], "--chart", tmp_path / "chart.png")

    lines = {line.split("  ")[0]: line.strip() for line in result.stdout.splitlines()}
    assert lines["One stream: time per token"].endswith("ms (4x)")
    assert lines["8 streams: throughput"].endswith("tokens/s (2x)")
    assert "better than [$^$]" in result.stdout
    assert "ours ran with another --output-tokens: 6" in result.stdout
    with Image.open(tmp_path / "chart.png") as chart:
        assert (0x1A, 0x66, 0xCC, 255) in {colour for _, colour in chart.getcolors(1 << 16)}


def test_a_topology_is_started_measured_and_stopped(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("EPD_API_KEY", '["old", "new"]')
    monkeypatch.setenv("EPD_SERVED_MODEL_NAME", '["tiny", "alias"]')
    flags = ["--workload", "text,photo", "--repeats", 3, "--idle-s", 0.2, *SMALL]
    flags += ["--workload", "context"]
    target = "epd --max-model-len=900 --override-generation-config '{\"top_k\": 1}'"
    result = bench(target, "--model", tiny_llama, *flags, "--json", tmp_path / "epd.json")
    assert result.returncode == 0, result.stdout + result.stderr
    (run,) = runs(tmp_path / "epd.json")
    assert run["name"] == target
    assert "900" in run["unsupported"]["context"]
    assert {"Start to ready", "Idle CPU: gateway", "Idle CPU: prefill+decode"} < set(values(run))
    assert 0.1 < values(run)["Host memory, KV pools aside"] < 3
    assert sorted(run["figures"][-1]["rounds"])[1] == run["figures"][-1]["value"]
    assert "text only" in run["unsupported"]["photo"]
    for process in psutil.process_iter(["environ"]):
        assert (process.info["environ"] or {}).get("EPD_MODEL") != str(tiny_llama)


def test_alternating_servers_take_one_round_each_in_turn(fleet, url, tmp_path):
    def cached_tokens():
        return [int(count) for count in re.findall(r"cached_tokens=(\d+)", fleet.gateway.log())]

    before = len(cached_tokens())
    flags = ["--alternate", "--workload", "text", "--repeats", 2, "--json", tmp_path / "both.json"]
    assert bench(f"a={url}", f"b={url}", *flags, *SMALL).returncode == 0
    rounds = {run["name"]: len(run["figures"][0]["rounds"]) for run in runs(tmp_path / "both.json")}
    assert rounds == {"a": 2, "b": 2}
    # Both names are one server, so the second to send a prompt finds it cached. One is the warm-up.
    assert [count >= 32 for count in cached_tokens()[before:]] == [False, True] * 3


def test_no_answer_of_ours_changes_when_it_is_cached_or_batched(url, tmp_path):
    flags = ["--workload", "exactness", "--exactness-requests", 16, *SMALL]
    assert bench(url, *flags, "--json", tmp_path / "exact.json").returncode == 0
    assert values(runs(tmp_path / "exact.json")[0]) == {
        "Exactness: sent": 16,
        "Exactness: with a photo": 1,
        "Sent again: changed text": 0,
        "Sent again: changed text or logprobs": 0,
        "Sent together: changed text": 0,
        "Sent together: changed text or logprobs": 0,
    }


def test_the_workloads_for_speculation_say_whether_the_model_did_the_job(url, tmp_path):
    flags = ["--workload", "copy,form,prose", "--json", tmp_path / "run.json", *SMALL]
    assert bench(url, *flags).returncode == 0
    (run,) = runs(tmp_path / "run.json")
    assert len(found := values(run)) == 10
    assert (
        found["Copy: words right"] < 10 and found["JSON form: right"] < 3
    )  # its weights are random


def test_a_file_of_requests_is_replayed_and_swept(fleet, url, tmp_path):
    words = "the same long opening, " * 8
    lines = [
        {"body": {"messages": [{"role": "user", "content": words}], "max_tokens": 4, "n": 2}},
        {"url": "/v1/completions", "body": {"prompt": words, "max_tokens": 4, "ignore_eos": True}},
        {"custom_id": "other", "body": {"model": "absent", "messages": []}},
    ]
    file = tmp_path / "requests.jsonl"
    file.write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    generous = ["--first-token-limit-s", 300, "--token-limit-ms", 300_000, "--sweep-share", 0.5]
    rates = ["--mix-rate", 50, "--sweep-max-rate", 100, "--sweep-step-s", 0.06, "--mix-requests", 3]
    flags = ["--requests", file, "--workload", "replay,sweep", *generous, *rates]

    result = bench(url, *flags, "--json", tmp_path / "run.json")

    assert result.returncode == 0, result.stdout + result.stderr
    found = values(runs(tmp_path / "run.json")[0])
    assert found["Replay: failed"] == 1
    assert "the first was 'other': HTTP 4" in result.stderr
    assert "50 requests/s: 2 of 3 in time" in result.stderr
    assert "100 requests/s: 4 of 6 in time" in result.stderr
    assert found["Sweep: highest rate with 50% in time (300 s, 300000 ms a token)"] == 100


def test_a_server_that_is_down_fails_the_command_but_not_the_others(measured):
    port, holder = reserve_port()
    with holder:
        result = bench(f"gone=http://127.0.0.1:{port}", measured[0])
    assert result.returncode == 1
    assert "gone: ConnectError" in result.stderr
    assert "One stream" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["localhost:1"], "no http(s) URL, topology or readable file"),
        (["a=epd --seed '1"], "cannot read a topology's flags"),
        (["a=epd --no-such-flag"], "--no-such-flag"),
        ([__file__], "not written by epd bench"),
        (["epd", "--workload", "txt"], "--workload txt: choose from text,"),
        (["epd", "--workload", "replay"], "replay needs --requests"),
        (["epd", "--workload", "text", "--requests", __file__], "only by --workload replay"),
        (["epd", "--requests", __file__], "--requests: line 1 is not valid JSON"),
        (["epd", "--requests", "absent.jsonl"], "No such file"),
        (["epd", "--chart", "a.bmp"], ".png or .svg"),
        (["epd", "--json", "absent/a.json"], "--json: cannot write"),
    ],
)
def test_a_mistake_is_named_before_anything_is_measured(arguments, message):
    result = CliRunner().invoke(app, ["bench", *arguments])
    assert result.exit_code == 1
    assert message in result.output
