"""`epd chat`, `epd batch` and `epd status`, and the programs in examples/."""

import json
import os
import pty
import runpy
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from typer.testing import CliRunner

from epd_cli.main import app
from epd_cli.terminal.gateway import printable
from tests.api.gateways import KEY, saying
from tests.support.requests import chat, image_part, picture, user
from tests.support.stack import reserve_port

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def epd(api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EPD_PORT", str(api.gateway.port))
    monkeypatch.setenv("EPD_API_KEY", KEY)
    monkeypatch.setenv("EPD_MAX_TOKENS", "8")
    picture(1).save("a cat.png")
    return lambda *words, **options: CliRunner().invoke(
        app, words, catch_exceptions=False, **options
    )


def answer(api, *messages):
    return api.ask({"messages": messages, "max_tokens": 8, "temperature": 0}).text


def results(file):
    return {
        line["custom_id"]: line for line in map(json.loads, Path(file).read_text().splitlines())
    }


def test_chat_answers_a_question(api, epd):
    result = epd("chat", "What is this?", "--image", "a cat.png")
    assert result.stdout == printable(answer(api, user(picture(1), "What is this?"))) + "\n"


def test_chat_escapes_what_its_output_cannot_encode(api, epd):
    answers = ((str(n), printable(answer(api, user(str(n))))) for n in range(100))
    prompt, text = next(pair for pair in answers if not pair[1].isascii())
    command = [sys.executable, "-m", "epd_cli", "chat", prompt]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert output == text.encode("ascii", "backslashreplace") + b"\n"


def test_chat_without_a_prompt_keeps_a_history(api, epd):
    result = epd("chat", input="/image missing.png\n/image a cat.png\nWhat?\nWhy?\n/clear\nHi\n")
    question = user(picture(1), "What?")
    first = answer(api, question)
    second = answer(api, question, {"role": "assistant", "content": first}, user("Why?"))
    assert result.stdout == printable(f"{first}\n{second}\n{answer(api, user('Hi'))}\n")
    assert "missing.png" in result.stderr


def test_chat_shows_encoding_on_a_terminal(epd):
    picture(55).save("new.png")
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "epd_cli", "chat", "What?", "--image", "new.png"]
    with subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while data := os.read(screen, 4096):
                shown += data
    os.close(screen)
    assert process.returncode == 0 and b"Encoding" in shown and b"/9" in shown


def test_failures_are_one_line(epd):
    port, holder = reserve_port()
    with holder:
        for words, reason in [
            (["status", "--port", str(port)], "epd serve"),
            (["status", "--api-key", "wrong"], "--api-key"),
            (["chat", "x", "--image", "missing.png"], "missing.png"),
            (["chat", "x", "--max-tokens", "9999"], "--max-model-len"),
            (["batch", "."], "--prompt"),
        ]:
            result = epd(*words)
            assert result.exit_code == 1 and reason in result.stderr
            assert result.stderr.count("\n") == 1


def test_status_lists_every_worker(api, epd):
    result = epd("status", "--url", f"{api.url}/v1")
    assert result.exit_code == 0
    rows = [line.split()[:3] for line in result.stdout.splitlines()]
    assert all([w["id"], w["address"], "ready"] in rows for w in api.workers())


def test_a_batch_over_a_folder_reports_bad_items_and_resumes(api, epd):
    (folder := Path("photos/more")).mkdir(parents=True)
    for seed in range(3):
        picture(seed).save(folder / f"{seed}.PNG")
    (folder / "bad.jpg").write_bytes(b"%PDF-1.7")
    (folder / "notes.txt").write_text("not a picture")
    command, output = ("batch", "photos", "--prompt", "What?"), Path("photos.results.jsonl")

    first = epd(*command)
    assert first.exit_code == 1 and "3 answered, 1 failed" in first.stderr
    assert "PDF" in results(output)["more/bad.jpg"]["error"]["message"]
    body = results(output)["more/2.PNG"]["response"]["body"]
    assert body["choices"][0]["message"]["content"] == answer(api, user(picture(2), "What?"))

    # As an interrupt in the middle of a write leaves it.
    kept, torn, _ = (line for line in output.read_text().splitlines() if "bad.jpg" not in line)
    output.write_text(f"{kept}\n{torn[:50]}")
    picture(9).save(folder / "bad.jpg")
    second = epd(*command)
    assert second.exit_code == 0 and "3 answered, 0 failed, 1 done before" in second.stderr
    assert output.read_text().startswith(kept) and len(results(output)) == 4

    finished = output.read_text()
    assert "other requests" in epd("batch", "photos", "--prompt", "Who?").stderr
    picture(7).save(folder / "1.PNG")
    assert "more/1.PNG or the question has changed" in epd(*command).stderr
    assert "another --output" in epd(*command, "--output", str(folder / "notes.txt")).stderr
    assert (output.read_text(), (folder / "notes.txt").read_text()) == (finished, "not a picture")


def test_a_batch_file_runs_line_by_line(epd):
    requests = [
        {"custom_id": "chat", "url": "/v1/chat/completions", "body": saying("yes", stream=True)},
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "x"}},
        {"custom_id": "route", "url": "/reset_prefix_cache", "body": {}},
        {"custom_id": "chat", "body": saying("no")},
        {"custom_id": "hot", "body": chat("x", temperature=-1)},
    ]
    lines = [*map(json.dumps, requests), "", "{broken", "\f{}"]
    Path("in.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert epd("batch", "in.jsonl").exit_code == 1
    done = results("in.results.jsonl")
    assert done["chat"]["response"]["body"]["choices"][0]["message"]["content"] == "yes"
    failed = {name for name, line in done.items() if line["error"]}
    assert (failed, len(done)) == ({"route", "line-4", "hot", "line-7", "line-8"}, 7)
    assert done["line-7"]["error"]["message"].startswith("line 7 is not valid JSON: Expecting prop")

    epd("batch", "in.jsonl", "--priority", str(2**63), "--output", "late.jsonl")
    assert results("late.jsonl")["text"]["response"]["body"]["error"]["param"] == "priority"


def test_a_line_past_the_gateways_limit_fails_alone(epd, narrow):
    bodies = {"large": chat("x" * 20_000_000), "small": chat("x")}
    lines = (json.dumps({"custom_id": name, "body": body}) for name, body in bodies.items())
    Path("in.jsonl").write_text("\n".join(lines))
    run = epd("batch", "in.jsonl", "--url", narrow.url, "--concurrency", "1")
    assert "1 answered, 1 failed" in run.stderr
    assert "--max-body-bytes" in results("in.results.jsonl")["large"]["error"]["message"]


@pytest.fixture
def example(epd, capsys):
    def run(name, address):
        runpy.run_path(EXAMPLES / f"{name}.py")["main"]("a cat.png", address)
        return capsys.readouterr().out

    return run


def test_the_streaming_examples_print_the_answer(api, example, grpc_address):
    body = chat(image_part(picture(1), "low"), "Describe this picture.", ignore_eos=False)
    expected = api.ask({**body, "max_tokens": 40}).text + "\n"
    assert example("openai_chat", f"{api.url}/v1") == example("grpc_chat", grpc_address) == expected


def test_the_structured_example_prints_its_model(api, example):
    assert example("structured_output", f"{api.url}/v1").startswith("Picture(shows=")


def test_driving_the_three_stages_by_hand_gives_the_gateways_tokens(api, example, grpc_address):
    api.reset()
    before = api.counters("prefill")["computed_tokens"]
    printed = example("three_stages", grpc_address)
    assert api.counters("prefill")["computed_tokens"] > before

    body = chat(
        image_part(picture(1), "low"),
        "Describe this picture.",
        max_tokens=20,
        return_token_ids=True,
    )
    tokens = api.post(body).json()["choices"][0]["token_ids"]
    assert printed == api.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] + "\n"
    api.assert_drains()
