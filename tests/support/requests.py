"""Builds request bodies."""

import base64
import io
import random
import string

import numpy as np
from PIL import Image


def picture(seed, width=192, height=96):
    """Noise. At this size the tiny model cuts it into 8 tiles and an overview, with no resizing."""
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), "uint8")
    )


def file_of(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def image_part(image, detail="auto"):
    """`image` is a picture, a file's bytes or a URL."""
    if isinstance(image, Image.Image):
        image = file_of(image)
    if isinstance(image, bytes):
        image = "data:image/png;base64," + base64.b64encode(image).decode()
    return {"type": "image_url", "image_url": {"url": image, "detail": detail}}


def user(*parts):
    def as_part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return part if isinstance(part, dict) else image_part(part)

    return {"role": "user", "content": [as_part(part) for part in parts]}


def chat(*parts, **options):
    """One user message of texts, pictures and ready-made parts. Greedy, with logprobs."""
    defaults = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_stats": True}
    return {"messages": [user(*parts)], "logprobs": True, "top_logprobs": 2, **defaults, **options}


def completion(prompt, **options):
    defaults = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_stats": True}
    return {"prompt": prompt, "logprobs": 2, **defaults, **options}


def letters(seed, length):
    """For the tiny tokenizer, nearly one token each."""
    return "".join(random.Random(seed).choices(string.ascii_letters + string.digits, k=length))
