"""Asks the real services, stops them, and has transformers score the same answers."""

import base64
import contextlib
import io
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx
from PIL.Image import Image

from epd.errors import InvalidRequest, StartupError
from epd.models.registry import open_model
from epd.settings import DeviceSettings, ModelSettings
from epd_cli import console
from epd_cli.flags import ENV_PREFIX, environment
from epd_gateway.media.images import decode_image
from epd_gateway.media.settings import MediaSettings

if TYPE_CHECKING:
    from epd_cli.reference_model import ReferenceModel

Parts = Sequence[str | Image]

_TOP = 5
_BARE_TEMPLATE = "{{ bos_token or '' }}{{ messages[0].content }}"
"""For a model that has none."""


@dataclass(frozen=True)
class Questions:
    prompt: str
    images: Sequence[Path]
    max_tokens: int


def agrees(
    name: str,
    naming: ModelSettings,
    devices: DeviceSettings,
    questions: Questions,
    tolerance: float | None,
) -> bool:
    """Prints a line for each question, and a verdict."""
    described = open_model(name, naming.revision, weights=False, download_dir=naming.download_dir)
    if described.checkpoint.config["model_type"] == "minicpmv":
        raise StartupError(
            f"{name} cannot be verified: transformers has no MiniCPM-V 2.6 of its own, "
            "and epd runs no code from a checkpoint"
        )
    model = open_model(name, naming.revision, download_dir=naming.download_dir)
    cases: dict[str, Parts] = {"text": [questions.prompt]}
    if model.vision or questions.images:
        pictures = map(_read, questions.images or [console.SAMPLE_PICTURE])
        cases["pictures"] = [*pictures, questions.prompt]

    console.say(f"Starting epd on {name}")
    template = None if model.checkpoint.has_chat_template else _BARE_TEMPLATE
    with _serving(model.checkpoint.folder, naming, devices, template) as http:
        replies = {case: _ask(http, parts, questions.max_tokens) for case, parts in cases.items()}
        dtypes = {
            fields["dtype"]
            for worker in http.get("/cluster").json()["workers"]
            for fields in worker["fingerprints"].values()
            if fields
        }
    if tolerance is None:
        tolerance = 1e-3 if dtypes == {"float32"} else 0.25

    console.say("Running transformers")
    from epd_cli.reference_model import ReferenceModel

    try:
        reference = ReferenceModel(model.checkpoint.folder, template)
    except ImportError as error:  # as it does for each quantised format
        raise StartupError(f"transformers needs another package to run {name}: {error}") from error
    passed = True
    for case, parts in cases.items():
        within, finding = _compare(reference, parts, replies[case], tolerance)
        print(f"{case}: {finding}")
        passed &= within
    verdict = "agrees with" if passed else "DIFFERS from"
    print(f"epd in {', '.join(sorted(dtypes))} {verdict} transformers (tolerance {tolerance:g})")
    return passed


def _read(path: Path) -> Image:
    try:
        return decode_image(path.read_bytes(), MediaSettings().max_image_pixels)
    except (InvalidRequest, OSError) as error:
        raise StartupError(f"{path}: {error}") from error


@contextlib.contextmanager
def _serving(
    folder: Path, naming: ModelSettings, devices: DeviceSettings, template: str | None
) -> Iterator[httpx.Client]:
    # The shell's own settings could join these workers to a fleet that is in use.
    env = {key: value for key, value in os.environ.items() if not key.startswith(ENV_PREFIX)}
    env |= environment(replace(naming, revision=None), devices)
    ports = ("--port", "0", "--grpc-port", "0")
    command = [sys.executable, "-m", "epd_cli", "serve", str(folder), *ports]
    command += ["--chat-template", template] if template else []
    with subprocess.Popen(
        command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as server:
        try:
            assert server.stdout is not None
            url = _address(server.stdout)
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
                yield http
        finally:
            server.terminate()
            server.communicate()


def _address(output: Iterator[str]) -> str:
    lines = []
    for line in output:
        if ready := re.search(r"epd is ready at (\S+)\. ", line):
            return ready[1]
        lines.append(line)
    raise StartupError(f"the services did not start:\n{''.join(lines[-20:]).rstrip()}")


def _ask(http: httpx.Client, parts: Parts, max_tokens: int) -> dict[str, Any]:
    body = {
        "messages": [{"role": "user", "content": [_content(part) for part in parts]}],
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "temperature": 0,
        "repetition_penalty": 1,
        "logprobs": True,
        "top_logprobs": _TOP,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    response = http.post("/v1/chat/completions", json=body)
    if response.is_error:
        raise StartupError(f"epd refused the question: {response.json()['error']['message']}")
    return dict(response.json())


def _content(part: str | Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    file = io.BytesIO()
    part.save(file, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _compare(
    reference: "ReferenceModel", parts: Parts, reply: dict[str, Any], tolerance: float
) -> tuple[bool, str]:
    """transformers is made to follow our answer, so that a near tie does not part the two."""
    inputs, (choice,) = reference.chat_inputs(parts), reply["choices"]
    ours, theirs = reply["prompt_token_ids"], inputs["input_ids"][0].tolist()
    if ours != theirs:
        same = next(i for i, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b)
        return False, f"prompts of {len(ours)} and {len(theirs)} tokens differ from token {same} on"
    expected = reference.logprobs(inputs, choice["token_ids"])
    gaps = [
        abs(top["logprob"] - float(row[int(top["token"].removeprefix("token_id:"))]))
        for entry, row in zip(choice["logprobs"]["content"], expected, strict=True)
        for top in entry["top_logprobs"]
    ]
    return all(gap <= tolerance for gap in gaps), (
        f"the same {len(ours)} prompt tokens; the top {_TOP} logprobs of {len(expected)} tokens "
        f"differ by at most {max(gaps):.1e}"
    )
