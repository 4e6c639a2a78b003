"""Times a new question about a seen picture after a restart of the whole stack, against cold.

Usage: python benchmarks/kv_restart.py [--model NAME] [--topology e/p/d] [--parent FOLDER]

It runs `epd serve --kv-cache-dir` three times, and times the first request of a start. The first
start has an empty folder of its own, and gives the cold time and bits. The second sees the picture
with another question. The third goes on from that folder, which it reads from the disk.
"""

import argparse
import base64
import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import httpx
from PIL import Image

from epd.settings import DEFAULT_MODEL

ANSWER_TOKENS = 8


@dataclass(frozen=True)
class Answer:
    first_token_s: float
    whole_s: float
    logprobs: list[Any]
    prompt_tokens: int
    cached_tokens: int
    units_encoded: int

    def __str__(self) -> str:
        return (
            f"first token {self.first_token_s:.3f} s, {ANSWER_TOKENS} tokens {self.whole_s:.3f} s, "
            f"{self.cached_tokens} of {self.prompt_tokens} tokens cached, "
            f"{self.units_encoded} units encoded"
        )


@contextlib.contextmanager
def stack(model: str, topology: str, folder: Path) -> Iterator[httpx.Client]:
    command = [sys.executable, "-m", "epd_cli", "serve", model, "--topology", topology]
    command += ["--kv-cache-dir", str(folder), "--port", "0", "--grpc-port", "0"]
    environment = os.environ | {"EPD_LOG_LEVEL": "warning"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout
            if not (url := re.search(r"http://[\d.]+:\d+", process.stdout.readline())):
                raise SystemExit("the stack did not start")
            with httpx.Client(base_url=url[0], timeout=600, trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def photo(name: str, side: int) -> str:
    with (resources.files("epd_cli") / "samples" / name).open("rb") as file:
        Image.open(file).resize((side, side)).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def ask(client: httpx.Client, url: str, question: str, salt: str = "benchmark") -> Answer:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {
        "messages": [{"role": "user", "content": content}],
        "max_tokens": ANSWER_TOKENS,
        "temperature": 0,
        "cache_salt": salt,
        "stream_options": {"include_usage": True},
        **dict.fromkeys(("stream", "logprobs", "ignore_eos", "return_stats"), True),
    }
    started_s, times_s, logprobs = time.perf_counter(), [], []
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                for choice in event["choices"]:
                    if tokens := (choice.get("logprobs") or {}).get("content"):
                        times_s.append(time.perf_counter() - started_s)
                        logprobs += tokens
    usage, units = event["usage"], event["stats"]["units_encoded"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Answer(times_s[0], times_s[-1], logprobs, usage["prompt_tokens"], cached, units)


def leave_page_cache(files: list[Path]) -> None:
    if hasattr(os, "posix_fadvise"):
        for path in files:
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--topology", default="e/p/d")
    parser.add_argument("--parent", help="of the KV folder; default: the temporary folder")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    seen, other = (
        photo(name, 96 if options.tiny else 512) for name in ("astronaut.jpg", "cat.jpg")
    )
    question = "Which colours does it have?"

    with tempfile.TemporaryDirectory(dir=options.parent) as parent:
        with stack(options.model, options.topology, Path(parent, "empty")) as client:
            cold, other_cold = ask(client, seen, question), ask(client, other, question, "apart")
        with stack(options.model, options.topology, folder := Path(parent, "kept")) as client:
            ask(client, seen, "Describe this picture.")
        leave_page_cache(files := list(folder.glob("kv-v1/*/*")))
        print(f"Folder: {len(files)} files, {sum(f.stat().st_size for f in files) / 1e6:.1f} MB")
        with stack(options.model, options.topology, folder) as client:
            restarted, second = ask(client, seen, question), ask(client, other, question)

    print(f"Cold: {cold}\nAfter a restart: {restarted}\nA second picture of that size: {second}")
    if (restarted.logprobs, second.logprobs) != (cold.logprobs, other_cold.logprobs):
        raise SystemExit("an answer differs from the cold one")
    print(
        f"Same bits as cold. First token {cold.first_token_s / restarted.first_token_s:.1f}x "
        f"sooner, whole answer {cold.whole_s / restarted.whole_s:.1f}x"
    )


if __name__ == "__main__":
    main()
