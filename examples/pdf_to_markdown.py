# /// script
# requires-python = ">=3.11"
# dependencies = ["docling-core==2.108.0", "httpx", "pypdfium2"]
# ///
"""Turns a PDF into Markdown. The model reads each page into DocTags, and Docling converts those.

epd serve ibm-granite/granite-docling-258M
pipx run examples/pdf_to_markdown.py report.pdf [http://127.0.0.1:8000/v1] > report.md

docling-core needs an older Typer than epd does, so `pipx run` or `uv run` gives this program an
environment of its own, with the packages that are listed above.
"""

import base64
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pypdfium2
from docling_core.types.doc.document import DoclingDocument, DocTagsDocument

PAGES_AT_A_TIME = 8


def read_page(http: httpx.Client, url: str, page: int) -> str:
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "Convert this page to docling."},
    ]
    body = {
        "messages": [{"role": "user", "content": content}],
        "media_io_kwargs": {"document": {"pages": str(page)}},
        "skip_special_tokens": False,  # the tags are special tokens
        "temperature": 0,
    }
    response = http.post("/chat/completions", json=body)
    if response.is_error:
        sys.exit(f"Page {page}: {response.text}")
    (choice,) = response.json()["choices"]
    if choice["finish_reason"] == "length":
        sys.exit(f"Page {page}: the answer was cut off by the length limit")
    return choice["message"]["content"]


def main(pdf: str, base_url: str = "http://127.0.0.1:8000/v1") -> None:
    data = Path(pdf).read_bytes()
    url = "data:application/pdf;base64," + base64.b64encode(data).decode()
    pages = range(1, len(pypdfium2.PdfDocument(data)) + 1)
    key = {"Authorization": f"Bearer {os.environ.get('EPD_API_KEY', 'none')}"}
    with (
        httpx.Client(base_url=base_url, headers=key, timeout=None) as http,
        ThreadPoolExecutor(PAGES_AT_A_TIME) as threads,
    ):
        doctags = list(threads.map(lambda page: read_page(http, url, page), pages))
    tagged = DocTagsDocument.from_doctags_and_image_pairs(doctags, None)
    print(DoclingDocument.load_from_doctags(tagged).export_to_markdown())


if __name__ == "__main__":
    main(*sys.argv[1:])
