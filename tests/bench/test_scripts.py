"""The scripts in benchmarks/ run to their last line."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("gateway.py --tiny --model", r"latency added.*\ntokens in 4 streams.*\nunseen 400x300"),
        ("routing.py --tiny", r"8 workers.* microseconds\n *40 workers.* microseconds"),
        ("scheduler.py --tiny", r"2 waiting, 640 tokens each: \d+ microseconds"),
        (
            "kv_transfer.py --tiny --tokens 20 --model",
            r"200 tokens, [\d.]+ MB: median(?s:.*)longest stall, by grpc: \d",
        ),
        pytest.param(
            "neighbours.py --tiny --model",
            r"alone +\d+ ms +\d+ MiB +1.00.*\nlong-function-name .* 400 context_length_exceeded",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"),
        ),
        ("rank_weights.py --model", r"rank 0 of 2: layers .* \(5\d\.\d%\), .*\nrank 1 of 2"),
        ("lora.py --tiny --model", r"none loaded .* 1\.00\n(?s:.*)base and 3 adapters .* \d\.\d\d"),
        (
            "kv_restart.py --tiny --topology epd --model",
            r"restart: .* 0 units encoded\n.* [1-9]\d* units encoded\nSame bits as cold",
        ),
        (
            "role_switching.py --jobs 1 --utilization 0.8 --splits 1 --tiny",
            r"1/1/2 .*\nall in each .*\nautomatic +[1-9].*\nIts splits: .*\nAutomatic roles reach",
        ),
        ("weights_read.py --rounds 1 --model", r"Reading [\d.]+ MB.*\nA token: .* reads"),
        ("int8_drift.py --tiny --model", r"32 requests, .* moves by 0\.\d*[1-9]"),
        ("int8_drift.py --tiny --tower --model", r"24 requests, .* by 0\.\d*[1-9](?s:.*)2 codes"),
        ("tower_speed.py --rounds 1 --model", r"epd float32 .* 0\.0%\nepd int8 .* [\d.]*[1-9]"),
        ("document_memory.py --tiny --model", r"8 pages take [\d.]+ times"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_script_runs_in_its_tiny_form(tiny_vlm, command, expected):
    script, *flags = command.split()
    model = [tiny_vlm] if flags[-1] == "--model" else []
    result = subprocess.run(
        [sys.executable, SCRIPTS / script, *flags, *model], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.search(expected, result.stdout), result.stdout
