"""Compares the gateway's memory for page 1 of a long PDF with that for page 1 of a short one.

Usage: python benchmarks/document_memory.py [--model NAME] [--tiny]

Each file gets a new gateway. Its memory is the resident bytes of it and its children together,
sampled every millisecond or so. To set the file's own size aside, the short one is also sent
padded to the size of the long one.
"""

import argparse
import base64
import contextlib
import io
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
from launching import service
from PIL import Image, ImageDraw

from epd.settings import DEFAULT_MODEL

MIB = 1 << 20


def scanned_pdf(pages: int) -> bytes:
    def page(number: int) -> Image.Image:
        image = Image.new("L", (612, 792), "white")
        text = "\n".join(f"Page {number}, line {line}: {number * line**5}" for line in range(20))
        ImageDraw.Draw(image).text((60, 60), text, font_size=18, spacing=14)
        return image

    first, *others = map(page, range(1, pages + 1))
    first.save(file := io.BytesIO(), "PDF", save_all=True, append_images=others)
    return file.getvalue()


def padded(data: bytes, size: int) -> bytes:
    """With a comment between the table of objects and its address, so that no object moves."""
    body, word, end = data.rpartition(b"startxref")
    return body + b"%" * (size - len(data) - 1) + b"\n" + word + end


def resident_bytes(gateway: psutil.Process) -> int:
    """A child shares its parent's memory until it has a command line of its own."""
    total, command = gateway.memory_info().rss, gateway.cmdline()
    for child in gateway.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss if child.cmdline() != command else 0
    return int(total)


def measure(model: str, worker: str, data: bytes) -> tuple[int, int]:
    """The gateway's memory before the request, and its peak during it."""
    file = {"type": "file", "file": {"file_data": base64.b64encode(data).decode(), "pages": "1"}}
    with (
        service("gateway", "--model", model, "--workers", worker, "--grpc-port", "0") as gateway,
        httpx.Client(base_url=f"http://{gateway.address()}", timeout=600, trust_env=False) as http,
        ThreadPoolExecutor(1) as thread,
    ):

        def ask(*parts: object) -> None:
            body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
            response = http.post("/v1/chat/completions", json=body)
            if response.is_error:
                raise SystemExit(response.text)

        ask("Hello")
        process = psutil.Process(gateway.pid)
        peak = idle = resident_bytes(process)
        asking = thread.submit(ask, file, "What is this?")
        while not asking.done():
            peak = max(peak, resident_bytes(process))
            time.sleep(0.001)
        asking.result()
        return idle, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    arguments = parser.parse_args()
    pages = 8 if arguments.tiny else 500
    short, long = scanned_pdf(5), scanned_pdf(pages)
    files = {"5 pages, padded": padded(short, len(long)), f"{pages} pages": long}
    if not arguments.tiny:
        files = {"5 pages": short} | files
    print(f"{'Page 1 of':<16}{'file':>8}{'idle':>8}{'peak':>8}{'growth':>8}  (MiB)")
    growths = []
    with service("worker", "--roles", "epd", "--model", arguments.model) as worker:
        address = worker.address()
        for name, data in files.items():
            idle, peak = measure(arguments.model, address, data)
            growths.append(peak - idle)
            sizes = (len(data), idle, peak, peak - idle)
            print(f"{name:<16}", *(f"{size / MIB:8.1f}" for size in sizes), sep="")
    print(f"The file aside, {pages} pages take {growths[-1] / growths[-2]:.2f} times the growth")


if __name__ == "__main__":
    main()
