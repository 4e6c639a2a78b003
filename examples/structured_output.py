"""Reads a picture into a pydantic model, which the reply cannot fail to fit.

python examples/structured_output.py cat.jpg [http://127.0.0.1:8000/v1]
"""

import base64
import os
import sys
from pathlib import Path
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Picture(BaseModel):
    shows: Literal["cat", "dog", "person", "something else"]
    main_colour: str = Field(max_length=12)


def main(picture: str, base_url: str = "http://127.0.0.1:8000/v1") -> None:
    client = OpenAI(base_url=base_url, api_key=os.environ.get("EPD_API_KEY", "none"))
    url = "data:image/jpeg;base64," + base64.b64encode(Path(picture).read_bytes()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "text", "text": "What does this show, and what is its main colour?"},
    ]
    reply = client.chat.completions.parse(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": content}],
        response_format=Picture,
        temperature=0,
    )
    print(repr(reply.choices[0].message.parsed))


if __name__ == "__main__":
    main(*sys.argv[1:])
