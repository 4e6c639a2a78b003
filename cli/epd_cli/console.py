"""What `epd serve` shows a person."""

import asyncio
import logging
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from epd.telemetry import logs
from epd_cli.supervisor import Child

log = logging.getLogger(__name__)

SAMPLE_PICTURE = Path(__file__).parent / "samples/cat.jpg"


def say(text: str) -> None:
    if logs.writes_json():
        log.info("%s", text)
    else:
        Console(stderr=True).print(text, markup=False, highlight=False, soft_wrap=True)


async def show_loading(children: Sequence[Child]) -> None:
    """A spinner on a terminal, and a line as each child comes up."""
    started = time.monotonic()
    waiting = list(children)

    def status() -> str:
        return f"Loading {', '.join(child.name for child in waiting)}"

    async def follow(child: Child) -> None:
        await child.ready.wait()
        waiting.remove(child)
        spinner.update(status())
        say(f"{child.name} is up after {time.monotonic() - started:.1f} s")

    with Console(stderr=True, quiet=logs.writes_json()).status(status()) as spinner:
        await asyncio.gather(*map(follow, children))


def greeting(url: str, *, chats: bool, sees_pictures: bool, needs_key: bool) -> str:
    key = ' -H "Authorization: Bearer $EPD_API_KEY"' if needs_key else ""
    # This machine's own address is seldom in the certificate.
    flags = "-s --insecure" if url.startswith("https:") else "-s"
    content = '"Name three primary colours."'
    if sees_pictures:
        data = f"$(base64 < {shlex.quote(str(SAMPLE_PICTURE))} | tr -d '\\n')"
        content = (
            '[\n  {"type": "image_url", "image_url": {"detail": "low",\n'
            f'   "url": "data:image/jpeg;base64,{data}"}}}},\n'
            '  {"type": "text", "text": "Describe this picture."}]'
        )
    route, question = "completions", '"prompt": "The three primary colours are"'
    if chats:
        route = "chat/completions"
        question = f'"messages": [{{"role": "user", "content": {content}}}]'
    return (
        f"epd is ready at {url}. Try:\n\n"
        f"curl {flags} {url}/v1/{route}{key} -H 'Content-Type: application/json' -d @- <<EOF\n"
        f'{{"max_tokens": 60, "temperature": 0, {question}}}\nEOF\n'
    )
