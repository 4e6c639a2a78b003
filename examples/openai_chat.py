"""Streams a description of a picture, with the OpenAI SDK.

python examples/openai_chat.py cat.jpg [http://127.0.0.1:8000/v1]
"""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI


def main(picture: str, base_url: str = "http://127.0.0.1:8000/v1") -> None:
    client = OpenAI(base_url=base_url, api_key=os.environ.get("EPD_API_KEY", "none"))
    url = "data:image/jpeg;base64," + base64.b64encode(Path(picture).read_bytes()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "text", "text": "Describe this picture."},
    ]
    stream = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": content}],
        max_tokens=40,
        temperature=0,
        stream=True,
    )
    for chunk in stream:
        print(chunk.choices[0].delta.content, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
