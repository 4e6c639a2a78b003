"""What users stored with the release opens whole."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from epd_cli.main import app
from tests.release import questions
from tests.support.stack import Fleet


@pytest.fixture(scope="module")
def fleet(recorded, model_of, tmp_path_factory):
    cache = shutil.copytree(recorded / "cache", tmp_path_factory.mktemp("stored") / "cache")
    with Fleet(model_of("idefics3")).with_workers("epd", cache_dir=cache) as fleet:
        yield fleet


def test_its_cache_folder_gives_hits(fleet):
    with fleet.counting() as work:
        reply = fleet.ask(questions.CACHED)
    assert (work["loaded_units"], work["encoded_units"]) == (9, 0)
    assert reply.bits == fleet.cold(questions.CACHED).bits


@pytest.mark.parametrize(
    ("arguments", "results"),
    [
        (questions.FOLDER_BATCH, "photos.results.jsonl"),
        (questions.FILE_BATCH, "requests.results.jsonl"),
    ],
    ids=["folder", "file"],
)
def test_its_half_finished_batch_resumes(
    fleet, recorded, tmp_path, monkeypatch, arguments, results
):
    monkeypatch.chdir(tmp_path)
    questions.write_batch_inputs(tmp_path)
    shutil.copy(recorded / "batch" / results, results)
    *finished, _ = (tmp_path / results).read_text().splitlines()

    run = CliRunner().invoke(app, ["batch", *arguments, "--url", fleet.url])
    assert (run.exit_code, "2 answered, 0 failed, 2 done before" in run.stderr) == (0, True)
    lines = (tmp_path / results).read_text().splitlines()
    assert lines[:2] == finished
    assert len({json.loads(line)["custom_id"] for line in lines}) == len(lines) == 4

    run = CliRunner().invoke(
        app, ["replay", arguments[0], results, *arguments[1:], "--url", fleet.url]
    )
    assert "4 same, 0 different" in run.stdout, run.output
