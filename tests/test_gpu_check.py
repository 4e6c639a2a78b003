import subprocess
import sys

import pytest

from tests.gpu_check import ROOT


@pytest.mark.timeout(1200)
def test_the_tiny_form_runs_every_step():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.gpu_check", "--tiny"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("the same bits as alone") == 3
    assert result.stdout.count(": passed") == 3
    timed = ("decode attention", "prefill attention", "matmul, int4", "experts", "delta_rule")
    for expected in ("say nothing about speed", *timed):
        assert expected in result.stdout
