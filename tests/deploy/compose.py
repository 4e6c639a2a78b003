"""Reads the compose files as Docker resolves them, and the image's settings."""

import json
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

from tests.deploy.tools import ROOT, need, output_of

WORKERS = ("encoder", "prefill", "decode")


def resolve(*options, dotenv=None, **variables):
    """The services. They are read from a copy, so that the checkout's own .env stays out."""
    need("docker-compose")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "docker", Path(folder, "docker"))
        for path in ROOT.glob("compose*.yaml"):
            if "override" not in path.name:
                shutil.copy(path, folder)
        if dotenv:
            Path(folder, ".env").write_text(dotenv)
        command = ["docker-compose", *options, "config", "--format", "json"]
        text = output_of(*command, env=variables, cwd=folder)
    return json.loads(text.replace(os.path.realpath(folder), str(ROOT)))["services"]


def variables_of(service):
    return {k: v for k, v in service.get("environment", {}).items() if v is not None}


def image_instructions():
    """The last stage's instructions, by keyword."""
    text = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ")
    return dict(re.findall(r"^([A-Z]+) (.*)$", text.rpartition("\nFROM ")[2], re.MULTILINE))


def image_environment():
    return dict(pair.split("=", 1) for pair in shlex.split(image_instructions()["ENV"]))
