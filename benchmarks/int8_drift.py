"""Measures what rounding to int8 does to a model's answers, through `epd serve`.

Usage: python benchmarks/int8_drift.py [--model NAME] [--tower] [--tiny]

It tries `--quantization int8`, or with `--tower`, `--vision-quantization int8`. Servers with and
without the flag answer the same requests greedily. Two replies are compared up to and including the
first token at which they differ, so that each comparison is after equal inputs. Both also read
codes from pictures, in print so small that some are misread.
"""

import argparse
import asyncio
import base64
import io
import os
import random
from collections.abc import Iterator
from typing import Any

import httpx
import numpy as np
from PIL import Image, ImageDraw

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


def picture(data: bytes) -> dict[str, Any]:
    url = "data:image/jpeg;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def questions(with_text: bool) -> Iterator[Message]:
    for path in sorted(SAMPLE_PICTURE.parent.glob("*.jpg")):
        yield from (user(picture(path.read_bytes()), question) for question in QUESTIONS)
    if with_text:
        yield from (user(f"Explain {topic} to a child.") for topic in TOPICS)


def printed_codes(count: int) -> Iterator[tuple[str, Message]]:
    draw = random.Random(0)
    for _ in range(count):
        code, image = str(draw.randrange(10**7, 10**8)), Image.new("RGB", (512, 512), "white")
        place, size = (draw.randrange(350), draw.randrange(480)), draw.randint(8, 16)
        ImageDraw.Draw(image).text(place, f"Order {code}", "black", font_size=size)
        image.save(file := io.BytesIO(), "JPEG")
        yield code, user(picture(file.getvalue()), "What is the order number?")


async def replies(model: str, prompts: list[Message], tokens: int) -> list[list[Token]]:
    options = {"temperature": 0, "max_tokens": tokens, "logprobs": True, "top_logprobs": 20}
    async with (
        serving("epd", TargetSettings(model)) as stack,
        httpx.AsyncClient(base_url=stack.url, timeout=600, trust_env=False) as client,
    ):
        bodies = ({"messages": [prompt], **options} for prompt in prompts)
        responses = await asyncio.gather(
            *(client.post("/v1/chat/completions", json=body) for body in bodies)
        )
    return [r.raise_for_status().json()["choices"][0]["logprobs"]["content"] for r in responses]


def text(reply: list[Token]) -> str:
    return "".join(token["token"] for token in reply)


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
    parser.add_argument("--tower", action="store_true", help="round the vision tower")
    parser.add_argument("--tiny", action="store_true", help="only check that the script works")
    options = parser.parse_args()
    asked = list(questions(with_text=not options.tower))
    codes, readings = zip(*printed_codes(2 if options.tiny else 64), strict=True)
    answers, right = [], []
    for value in ("none", "int8"):
        os.environ["EPD_VISION_QUANTIZATION" if options.tower else "EPD_QUANTIZATION"] = value
        got = asyncio.run(replies(options.model, [*asked, *readings], 2 if options.tiny else 96))
        answers.append(got[: len(asked)])
        right.append(sum(c in text(r) for c, r in zip(codes, got[len(asked) :], strict=True)))
    both = list(zip(*answers, strict=True))
    drift, agrees = np.array([pair for two in both for pair in comparisons(*two)]).T
    print(
        f"{len(asked)} requests, {len(drift)} positions: a logprob moves by {drift.mean():.4f} on "
        f"average, {np.percentile(drift, 99):.3f} at p99 and {drift.max():.3f} at most; "
        f"the likeliest token is the same at {agrees.mean():.1%} of them"
    )
    print(f"{sum(text(plain) == text(int8) for plain, int8 in both)} replies are the same")
    print(f"Of {len(codes)} codes, {right[0]} are read rightly, and {right[1]} in int8")


if __name__ == "__main__":
    main()
