"""The real thing, where there is an engine: builds the image and downloads the default model."""

import secrets
import subprocess

import pytest

from epd_cli.console import SAMPLE_PICTURE
from tests.deploy.tools import ROOT, output_of
from tests.support.client import Client, eventually
from tests.support.requests import chat, image_part


def need_engine():
    for command, lack in (
        (["docker", "info"], "no Docker engine answers `docker info`"),
        (["docker", "compose", "version"], "Docker lacks its compose plugin"),
    ):
        try:
            subprocess.run(command, check=True, capture_output=True, timeout=30)
        except (OSError, subprocess.SubprocessError):
            pytest.skip(lack)


@pytest.mark.timeout(3600)
def test_docker_compose_up_describes_a_picture(tmp_path):
    need_engine()
    (empty := tmp_path / "empty.env").touch()
    project = ["--project-name", f"epd-test-{secrets.token_hex(4)}", "--env-file", empty]

    def compose(*arguments):
        command = ["docker", "compose", "--file", "compose.yaml", *project, *arguments]
        return output_of(*command, env={"EPD_PORT": "0", "EPD_GRPC_PORT": "0"}, cwd=ROOT)

    try:
        compose("up", "--build", "--wait", "--wait-timeout", "1800", "--scale", "encoder=3")
        client = Client(f"http://{compose('port', 'gateway', '8000').strip()}")
        eventually(lambda: len(client.workers("encoder")) == 3, "three encoders join")
        assert {worker["kernels"] for worker in client.workers()} == {"cpu"}
        cat = image_part(SAMPLE_PICTURE.read_bytes(), "low")
        reply = client.ask(chat(cat, "What animal is this?", max_tokens=24, ignore_eos=False))
        assert "cat" in reply.text.lower()
        assert compose("exec", "-T", "decode", "id", "-u").strip() != "0"
    finally:
        print(compose("logs", "--tail", "50"))
        compose("down", "--volumes")
