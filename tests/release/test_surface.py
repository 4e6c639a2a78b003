"""A program that was written against the release finds all that it used."""

import shutil
import subprocess

import pytest

from tests.deploy.tools import ROOT, need
from tests.release import surface


@pytest.fixture
def lost(recorded):
    return lambda name, now: set((recorded / f"{name}.txt").read_text().splitlines()) - set(now)


def test_no_command_flag_or_variable_is_lost(lost):
    assert lost("commands", surface.commands()) == set()


def test_no_python_name_or_argument_is_lost(lost):
    assert lost("python", surface.python_names()) == set()


def test_no_route_field_or_metric_is_lost(lost, new_fleet, model_of):
    assert lost("served", surface.served(new_fleet("", model_of("idefics3")))) == set()


def test_the_protos_break_nothing_and_buf_would_notice(recorded, tmp_path):
    need("buf")

    def breaks(protos):
        command = ["buf", "breaking", protos, "--against", recorded / "protos.json"]
        result = subprocess.run(command, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr

    assert breaks(ROOT / "protos") == (0, "")
    plan = shutil.copytree(ROOT / "protos", tmp_path / "protos") / "epd/v1/plan.proto"
    plan.write_text(plan.read_text().replace("uint32 rows = 2;", "uint32 lines = 2;"))
    assert "changed name" in breaks(tmp_path / "protos")[1]
