"""A long PDF becomes the same CSV file, whatever happens on the way."""

import csv
import json
import signal
import subprocess
import sys
from functools import partial

from typer.testing import CliRunner

from epd_cli.main import app
from epd_cli.terminal.batch.asker import answer_of
from epd_cli.terminal.batch.columns import as_text
from epd_cli.terminal.gateway import printable
from tests.support import families
from tests.support.client import eventually
from tests.support.clips import footage, video_file, video_part
from tests.support.documents import pdf_file, scanned_page, text_page
from tests.support.requests import image_part, picture, user

SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string", "maxLength": 6}, "total": {"enum": [-2.5, 7]}},
    "required": ["title", "total"],
    "additionalProperties": False,
}


def test_twenty_pages_survive_a_killed_worker_an_interrupt_and_a_kill(
    fleet, new_fleet, new_gate, tmp_path
):
    pages = [text_page(f"Invoice {n}\n" * n, font_size=90) for n in range(1, 21)]
    pages[6], pages[12] = scanned_page(picture(7)), text_page("Invoice 13", rotate=90, font_size=90)
    (tmp_path / "long.pdf").write_bytes(pdf_file(pages))
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))

    def start(fleet, output):
        command = [sys.executable, "-m", "epd_cli", "batch", "long.pdf", "--prompt", "Read it."]
        command += ["--per-page", "--schema", "schema.json", "--concurrency", "2"]
        command += ["--detail", "low", "--url", fleet.url, "--output", output]
        # A suite that a shell runs in the background ignores SIGINT, and its children would too.
        interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(command, cwd=tmp_path, preexec_fn=interruptible)

    def rows(output):
        if not (tmp_path / output).exists():
            return []
        with (tmp_path / output).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def go_on_until(count):
        """Leaves the decode worker in the middle of an answer."""
        while len(rows("rough.csv")) < count:
            gate.allow(4)
            eventually(gate.is_holding, timeout_s=60)

    assert start(fleet, "calm.csv").wait() == 0
    calm = rows("calm.csv")
    assert [(row["page"], row["status"]) for row in calm] == [(str(n + 1), "ok") for n in range(20)]
    for page in (7, 13, 20):
        alone = image_part(pdf_file([pages[page - 1]]), "low")
        body = {"messages": [user(alone, "Read it.")], "temperature": 0, "max_tokens": 512}
        answer = json.loads(fleet.ask(body | {"structured_outputs": {"json": SCHEMA}}).text)
        row = calm[page - 1]
        assert (row["title"], row["total"]) == (as_text(answer["title"]), str(answer["total"]))
    assert len({row["title"] for row in calm}) > 2

    gate = new_gate().shut()
    rough = new_fleet("e/p/d", hooks={"d": gate})
    try:
        batch = start(rough, "rough.csv")
        go_on_until(3)
        rough.add("d", prepare=gate)
        rough.one("d").kill()
        go_on_until(8)
        batch.send_signal(signal.SIGINT)
        assert batch.wait() == 130
        batch = start(rough, "rough.csv")
        go_on_until(13)
    finally:
        batch.kill()
    assert batch.wait() == -signal.SIGKILL
    assert [row["status"] for row in rows("rough.csv")] in (["ok"] * n for n in range(13, 20))
    gate.open()
    assert start(rough, "rough.csv").wait() == 0
    assert (tmp_path / "rough.csv").read_bytes() == (tmp_path / "calm.csv").read_bytes()


def test_batch_and_chat_take_videos(new_fleet, tmp_path, monkeypatch):
    fleet = new_fleet("epd", families.smolvlm(tmp_path / "model"))
    monkeypatch.chdir(tmp_path)
    clip = video_file(footage(1, frames=4).frames)
    (tmp_path / "clip.mp4").write_bytes(clip)
    body = {"messages": [user(video_part(clip), "What?")], "temperature": 0, "max_tokens": 8}
    expected = fleet.ask(body).text

    def epd(*words):
        return CliRunner().invoke(app, [*words, "--url", fleet.url, "--max-tokens", "8"])

    assert epd("chat", "What?", "--video", "clip.mp4").stdout == printable(expected) + "\n"
    assert epd("batch", "clip.mp4", "--prompt", "What?", "--per-page").exit_code == 0
    result = json.loads((tmp_path / "clip.mp4.results.jsonl").read_text())
    assert (result["custom_id"], answer_of(result)) == ("clip.mp4", expected)
