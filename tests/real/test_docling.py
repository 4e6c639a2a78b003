"""Granite-Docling's published weights, and the example that turns a PDF into Markdown."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from PIL import Image, ImageDraw
from typer.testing import CliRunner

from epd_cli.main import app
from tests.support.documents import pdf_file, text_page
from tests.support.oracle import Oracle
from tests.support.requests import chat, image_part
from tests.support.stack import Fleet

MODEL = "ibm-granite/granite-docling-258M"
EXAMPLE = Path(__file__).parents[2] / "examples/pdf_to_markdown.py"
PROMPT = "Convert this page to docling."
LINES = ["The bridge opened in 1932.", "It is 503 metres long."]


@pytest.fixture(scope="module")
def fleet(weights):
    # In place of up to 17 tiles, for speed. With only one, the model makes up the text.
    five_tiles = '{"size": {"longest_edge": 1024}}'
    with Fleet(weights).with_workers("epd", mm_processor_kwargs=five_tiles) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """Those that the example lists, which cannot be installed beside epd."""
    folder = tmp_path_factory.mktemp("packages")
    listed = tomllib.loads(re.search(r"# (dependencies = .*)", EXAMPLE.read_text())[1])
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder]
    subprocess.run([*pip, *listed["dependencies"]], check=True)
    return folder


@pytest.fixture
def pdf(tmp_path):
    path = tmp_path / "bridge.pdf"
    path.write_bytes(pdf_file([text_page(line, size=(400, 400), font_size=14) for line in LINES]))
    return path


def test_it_agrees_with_transformers(fleet, weights):
    page = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(page).text((50, 50), LINES[0], "black", font_size=20)
    one_tile = {"size": {"longest_edge": 512}}
    options = {"max_tokens": 16, "skip_special_tokens": False, "mm_processor_kwargs": one_tile}
    reply = fleet.ask(chat(image_part(page), PROMPT, **options))
    assert reply.text.startswith("<doctag>")
    Oracle(weights).assert_agrees(reply, [page, PROMPT], **one_tile)


def test_the_example_writes_the_pages_text_in_order(fleet, packages, pdf):
    command = [sys.executable, "-S", EXAMPLE, pdf, f"{fleet.url}/v1"]
    markdown = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(packages)})
    assert markdown.decode().strip().split("\n\n") == LINES


def test_the_terminal_keeps_the_tags_if_asked(fleet, pdf):
    words = ["chat", PROMPT, "--image", str(pdf), "--url", fleet.url, "--max-tokens", "1"]
    assert CliRunner().invoke(app, words).stdout == "\n"
    assert CliRunner().invoke(app, [*words, "--keep-special-tokens"]).stdout == "<doctag>\n"
