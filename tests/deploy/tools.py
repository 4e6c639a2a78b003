"""Runs the programs that deployments are checked with."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not on PATH: {', '.join(missing)} (`make tools` installs with micromamba)")


def outside_environment():
    """This process's variables, less those that lead to the checkout or set a flag."""
    own = ("EPD_", "COMPOSE_", "OTEL_", "PYTHONPATH", "HF_TOKEN", "TRITON_INTERPRET")
    return {name: value for name, value in os.environ.items() if not name.startswith(own)}


def output_of(*command, env=None, **options):
    done = subprocess.run(
        [str(word) for word in command],
        env=outside_environment() | (env or {}),
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
