"""A gateway capped at 1 GiB meets every costly request and fault, beside eight ordinary streams.

The cases and their right results are those of benchmarks/neighbours.py, which also times them.
Its `slow-worker` depends on the machine's load, so test_slow_workers.py states the paces instead.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import checkpoints

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory"),
    pytest.mark.timeout(1200),  # the first test runs every case
]

SCRIPT = Path(__file__).parents[2] / "benchmarks/neighbours.py"
CASES = """
    numbers-for-messages millions-of-values millions-of-grpc-values long-function-name
    too-many-logprobs many-logprobs many-biases stalled-uploads many-large-bodies
    large-grpc-messages thousands-of-messages many-connections
    ambiguous-grammar many-choices steady-better-priority two-deaths frozen-worker
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = checkpoints.idefics3(
        folder, family="SmolVLM", vocab_size=4096, max_position_embeddings=8192
    )
    flags = ["--model", model, "--seconds", "0", "--scale", "6", "--json"]
    limits = {"EPD_WATCHDOG_TIMEOUT_S": "20", "EPD_MASK_TIMEOUT_S": "0.02"}  # to end sooner
    environment = os.environ | limits | {"EPD_DEVICE": "cpu"}
    command = [sys.executable, SCRIPT, *flags, *(f"--case={case}" for case in CASES)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, process_group=0) as run:
        try:
            return {result["case"]: result for result in map(json.loads, run.stdout)}
        finally:
            os.killpg(run.pid, signal.SIGKILL)  # or a timeout would leave its services running


def test_the_gateway_lives_through_all(results):
    assert list(results) == ["alone", *CASES]


@pytest.mark.parametrize("case", CASES)
def test_a_case_gets_its_right_result_and_the_streams_their_bits(results, case):
    result = results[case]
    assert result["is_right"], result["saw"]
    assert (result["broken"], result["replies"] >= 8) == ([], True)
    assert 0 < result["peak_bytes"] < 1 << 30
