"""Runs the manual's blocks that are marked "```sh run" or "```python run", against `epd serve`.

A page's blocks run in their order, in one folder that has `cat.jpg` and the repository's `cli` and
`examples`. Each is a process of its own, and must exit with 0.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from epd.settings import DEFAULT_MODEL as MODEL
from tests.support.manual import PAGES, ROOT, blocks
from tests.support.stack import Served, reserve_port

INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
RUNNABLE = {page: [block for block in blocks(page) if "run" in block.marks] for page in PAGES}


@pytest.fixture(scope="module")
def ports():
    """The ports of a server with the default model, by those that the manual writes."""
    grpc_port, holder = reserve_port()
    with holder, Served(MODEL, "--grpc-port", grpc_port) as served:
        yield {"8000": served.url.rsplit(":", 1)[1], "50051": str(grpc_port)}


@pytest.mark.parametrize("page", [p for p in PAGES if RUNNABLE[p]], ids=lambda page: page.name)
def test_the_examples_run(page, ports, tmp_path):
    shutil.copy(ROOT / "cli/epd_cli/samples/cat.jpg", tmp_path)
    for name in ("cli", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / ".curlrc").write_text("fail-with-body\n")  # or a 400 would count as a success
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "CURL_HOME": str(tmp_path), "EPD_PORT": ports["8000"]}
    for block in RUNNABLE[page]:
        code = block.code
        for written, port in ports.items():
            code = code.replace(f":{written}", f":{port}")
        print(f"--- {block}", flush=True)
        command = [*INTERPRETERS[block.language], code]
        done = subprocess.run(command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, f"{block} failed"
