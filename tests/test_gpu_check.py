"""`make gpu-check` without a card: a rehearsal, and proof that each kind of check can fail."""

import copy
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.gpu_check import agreement, bits, plan, runner, shapes, small_models
from tests.gpu_check.machine import GIB, ROOT
from tests.gpu_check.part import Bench, Part, UnknownPart, select
from tests.gpu_check.report import Report
from tests.gpu_check.runner import Job, Runner, State
from tests.support import families, published, quantised, toy_parts
from tests.support.checkpoints import edit_json
from tests.support.client import eventually
from tests.support.oracle import Oracle
from tests.support.requests import chat
from tests.support.stack import all_gone

COMMAND = (sys.executable, "-m", "tests.gpu_check")
H100 = plan.Room(cores=16, card_bytes=78 * GIB, disk_bytes=50 * GIB)


@pytest.mark.timeout(1200)
def test_the_rehearsal_runs_every_kind_of_part(tmp_path):
    """The parts that it leaves out are the same code with another checkpoint or flag."""
    pytest.importorskip("triton")
    names = ["kernels", "speed", "bits/split", "bits/kill", "bits/eager"]
    names += ["families/qwen3_5", "formats/float16"]
    command = [*COMMAND, "--tiny", "--output", tmp_path, *names]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    assert result.returncode == 0, result.stdout + result.stderr + report
    assert "**The selected parts passed**: 11 passed" in report
    assert "says nothing about any GPU" in report
    for way in (
        *("in one batch", "from the cache", "in three processes", "with `--enforce-eager"),
        *("with decode killed", "with the only worker killed", "from a new prefill worker"),
        "in two eager processes",
    ):
        assert f"the same bits {way}" in report
    for expected in (
        *("within the float16 tolerance", "within the float32 tolerance", "MB by gRPC"),
        *("ms a token", "tokens a second", "exact against `--no-exact`", "matmul", "attention"),
    ):
        assert expected in report
    assert ": met" not in report and str(ROOT) not in report


def test_without_a_card_it_says_so_and_fails(tmp_path):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [*COMMAND, "--output", tmp_path]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 1 and "No GPU was found" in result.stdout
    assert "**NOT RUN**. No GPU was found" in (tmp_path / "report.md").read_text()


def test_an_interrupt_leaves_a_report_and_no_process(tmp_path):
    command = [*COMMAND, "--tiny", "--output", tmp_path, "bits/batch"]
    with subprocess.Popen(command, cwd=ROOT) as check:
        eventually(lambda: any(tmp_path.glob("logs-*/checkpoint/part.log")), timeout_s=120)
        children = eventually(psutil.Process(check.pid).children)
        eventually(lambda: children[0].cpu_times().user > 0.3, "the part is under way")
        check.send_signal(signal.SIGINT)
    report = (tmp_path / "report.md").read_text()
    assert check.returncode == 1 and all_gone(children)
    assert "**INCOMPLETE**" in report and "It was interrupted" in report
    assert "| checkpoint | interrupted |" in report and "| bits/batch | not started |" in report


@pytest.fixture
def bench(tmp_path):
    return Bench(tiny=True, shared=tmp_path, logs=tmp_path)


def edit_config(change):
    return lambda folder: edit_json(folder / "config.json", change)


def scale(pattern, factor):
    def spoil(folder):
        tensors = families.tensors_of(folder).items()
        families.replace_tensors(
            folder, {n: t * factor if re.search(pattern, n) else t for n, t in tensors}
        )

    return spoil


FAULTS = {
    "none": ("qwen2_5_vl", lambda folder: None),
    "a picture's axes": (
        "qwen2_5_vl",
        edit_config(lambda config: config["rope_scaling"].update(mrope_section=[3, 2, 1])),
    ),
    "the tower's windows": (
        "qwen2_5_vl",
        edit_config(lambda config: config["vision_config"].update(fullatt_block_indexes=[])),
    ),
    "one matrix a fifth too large": ("qwen2_5_vl", scale(r"layers\.1\.mlp\.down_proj", 1.2)),
    "one expert lost": ("qwen3_moe", scale(r"experts\.2\.down_proj", 0)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_server_that_is_always_wrong_in_one_way_fails(fault, new_fleet, bench, tmp_path):
    """Under the loosest tolerances, which are those for bfloat16."""
    family, spoil = FAULTS[fault]
    case = small_models.cases()[f"families/{family}"]
    (right := tmp_path / "right").mkdir()
    spoil(wrong := shutil.copytree(case.make(right), tmp_path / "wrong"))
    fleet = new_fleet("epd" if case.pictures else "pd", wrong)
    messages = small_models.messages_for(bench, case)
    replies = [agreement.ask(fleet, agreement.question(parts, 16)) for parts in messages]
    agreement.check_agreement(bench, Oracle(right), messages, replies, case.tolerance)
    (finding,) = bench.findings()
    assert finding.passed == (fault == "none"), finding


def test_a_nan_is_within_no_tolerance():
    assert agreement.BFLOAT16.admits([0, 0, 0, 0.1])
    assert not agreement.BFLOAT16.admits([0, 0, 0, float("nan")])


def test_the_last_bit_of_one_logprob_is_found(cold, bench):
    alone = [cold(chat(text)) for text in ("One", "Two")]
    other = copy.deepcopy(alone)
    bits.compare(bench, "again", other, alone)
    other[1].tokens[3]["logprob"] *= 1 + 2**-23
    bits.compare(bench, "once more", other, alone)
    same, different = bench.findings()
    assert same.passed and not different.passed
    assert "reply 1 from token 3 on" in different.value


def test_every_family_and_format_has_a_part():
    parts = plan.parts(H100, plan.Models.fitting(H100), Path())
    assert select(parts, ["families"]) >= {f"families/{name}" for name in families.MAKERS}
    assert select(parts, ["formats"]) >= {f"formats/{name}" for name in quantised.FORMATS}
    assert select(parts, ["bits/kill"]) == {"checkpoint", "bits/batch", "bits/kill"}
    assert len(select(parts, [])) == len(parts)
    with pytest.raises(UnknownPart, match="no part `bit`"):
        select(parts, ["bit"])


@pytest.mark.parametrize(
    ("card_gib", "disk_gib", "layers"),
    [(78, 50, (28, 28)), (39, 50, (4, 28)), (23, 50, (2, 28)), (15, 50, (2, 14)), (78, 9, (4, 4))],
)
def test_the_models_are_the_largest_that_fit(card_gib, disk_gib, layers):
    models = plan.Models.fitting(plan.Room(16, card_gib * GIB, disk_gib * GIB))
    configs = models.bits.facts.config, models.speed.facts.config
    assert tuple(config["num_hidden_layers"] for config in configs) == layers


def test_the_full_shape_is_the_published_one():
    assert shapes.FULL.facts == published.QWEN2_5_VL
    assert shapes.FULL.weight_bytes == pytest.approx(2 * published.QWEN2_5_VL.parameters, rel=1e-3)


def run_parts(folder, parts, card_is_busy=False):
    jobs = [Job(part, Bench(True, folder, folder / part.name)) for part in parts]
    Runner(jobs, 3, 10, os.environ, lambda job: None, lambda: card_is_busy).run(limit_s=240)
    report = Report(folder / "report.md", tiny=False, jobs=jobs)
    report.write()
    return {job.part.name: job for job in jobs}, report


def is_gone(job):
    """The server that a toy part has started."""
    pid = int(job.bench.findings()[-1].text)
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_only_a_part_that_checked_something_and_ended_well_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_notforthereport")
    names = ("sound", "wrong", "idle", "raising", "crashing")
    parts = [Part(name, getattr(toy_parts, name)) for name in names]
    parts += [Part("later", toy_parts.sound, after=("wrong",))]
    jobs, report = run_parts(tmp_path, parts)
    assert [job.state for job in jobs.values()] == [
        State.PASSED,
        *[State.FAILED] * 4,
        State.SKIPPED,
    ]
    assert is_gone(jobs["crashing"]) and not report.passed
    text = report.path.read_text()
    assert "**FAILED**: 1 passed, 4 failed, 1 skipped" in text
    assert "**NOT** two and two make four: 5" in text
    assert "RuntimeError: no luck in ~/models with $HF_TOKEN" in text
    assert str(ROOT) not in text


def test_a_part_that_runs_out_of_time_is_stopped_and_has_not_passed(tmp_path, monkeypatch):
    def clock():
        """The limit passes once the part hangs."""
        hangs = len(Bench(True, tmp_path, tmp_path / "hanging").findings()) == 2
        return time.monotonic() + 200 * hangs

    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=clock, sleep=time.sleep))
    parts = [Part("hanging", toy_parts.hanging, cores=3), Part("late", toy_parts.sound)]
    jobs, report = run_parts(tmp_path, [*parts, Part("timed", toy_parts.sound, alone_s=100)])
    assert [job.state for job in jobs.values()] == [*[State.OUT_OF_TIME] * 2, State.PASSED]
    assert is_gone(jobs["hanging"]) and not report.passed
    assert "**INCOMPLETE**: 1 passed, 2 out of time" in report.path.read_text()


def test_timed_parts_run_alone_and_others_only_as_the_card_has_room(tmp_path):
    parts = [Part(f"timed{n}", toy_parts.clocked, alone_s=60) for n in range(2)]
    parts += [Part(f"large{n}", toy_parts.clocked, card_bytes=6) for n in range(2)]
    jobs, report = run_parts(tmp_path, parts)
    spans = sorted([*map(float, job.bench.findings()[0].value.split())] for job in jobs.values())
    assert all(first[1] < second[0] for first, second in itertools.pairwise(spans))
    assert report.passed and report.verdict() == "**PASSED**: 4 passed."


def test_nothing_is_timed_on_a_card_that_another_program_uses(tmp_path):
    jobs, report = run_parts(tmp_path, [Part("timed", toy_parts.sound, alone_s=60)], True)
    assert jobs["timed"].state is State.SKIPPED and not report.passed
