"""Measures how far `--quantization int8` moves a model's logprobs, through `epd serve`.

Usage: python benchmarks/int8_drift.py [--model NAME] [--tiny]

Both servers answer the same requests greedily. Two replies are compared up to and including the
first token at which they differ, so that each comparison is after equal inputs.
"""

import argparse
import asyncio
import base64
import os
from collections.abc import Iterator
from typing import Any

import httpx
import numpy as np

from epd.settings import DEFAULT_MODEL
from epd_cli.bench.client import Message, user
from epd_cli.bench.settings import TargetSettings
from epd_cli.bench.stack import serving
from epd_cli.console import SAMPLE_PICTURE

Token = dict[str, Any]

QUESTIONS = (
    "Describe this picture in detail.",
    "What is the main subject?",
    "Which colours stand out, and where?",
    "What is in the background?",
    "Write a caption for this photo.",
    "Where might this have been taken, and why do you think so?",
    "Describe the lighting.",
    "Describe the expression on the face.",
    "List the objects that you see.",
    "Write a short story about this picture.",
    "Is there any text in the picture?",
    "Describe this to someone who cannot see it.",
)
TOPICS = ("rain", "bread", "the moon", "a bicycle", "sorting a list", "tides", "a violin", "sleep")


def prompts() -> Iterator[Message]:
    for path in sorted(SAMPLE_PICTURE.parent.glob("*.jpg")):
        url = "data:image/jpeg;base64," + base64.b64encode(path.read_bytes()).decode()
        picture = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
        yield from (user(picture, question) for question in QUESTIONS)
    yield from (user(f"Explain {topic} to a child.") for topic in TOPICS)


async def replies(model: str, quantization: str, tokens: int) -> list[list[Token]]:
    os.environ["EPD_QUANTIZATION"] = quantization
    options = {"temperature": 0, "max_tokens": tokens, "logprobs": True, "top_logprobs": 20}
    async with (
        serving("epd", TargetSettings(model)) as stack,
        httpx.AsyncClient(base_url=stack.url, timeout=300, trust_env=False) as client,
    ):
        bodies = ({"messages": [prompt], **options} for prompt in prompts())
        responses = await asyncio.gather(
            *(client.post("/v1/chat/completions", json=body) for body in bodies)
        )
    return [r.raise_for_status().json()["choices"][0]["logprobs"]["content"] for r in responses]


def comparisons(plain: list[Token], int8: list[Token]) -> Iterator[tuple[float, bool]]:
    """How far the logprob of the unquantised model's token moved, and whether it still wins."""
    for chosen, other in zip(plain, int8, strict=False):
        moved = [top for top in other["top_logprobs"] if top["token"] == chosen["token"]]
        if not moved:
            raise SystemExit("the unquantised model's token is not among int8's likeliest 20")
        agrees = chosen["token"] == other["token"]
        yield abs(moved[0]["logprob"] - chosen["logprob"]), agrees
        if not agrees:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    options = parser.parse_args()
    plain, int8 = (
        asyncio.run(replies(options.model, name, 2 if options.tiny else 96))
        for name in ("none", "int8")
    )
    pairs = [pair for both in zip(plain, int8, strict=True) for pair in comparisons(*both)]
    drift, agrees = np.array(pairs).T
    print(
        f"{len(plain)} requests, {len(pairs)} positions: a logprob moves by {drift.mean():.4f} on "
        f"average, {np.percentile(drift, 99):.3f} at p99 and {drift.max():.3f} at most; "
        f"the likeliest token is the same at {agrees.mean():.1%} of them"
    )


if __name__ == "__main__":
    main()
