"""`epd chat`. Answers go to standard output, and thinking and all else to standard error."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import httpx
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from epd_cli.console import say
from epd_cli.terminal.gateway import (
    CHAT,
    CommandError,
    Json,
    chat_body,
    client_options,
    error_message,
    file_part,
    image_part,
    printable,
    user_message,
    video_part,
)
from epd_cli.terminal.settings import Asking, Connection

_HELP = (
    "Type a question. /image, /video or /file with a name attaches a file, /clear starts afresh, "
    "/quit ends."
)


def converse(
    connection: Connection, asking: Asking, prompt: str | None, files: Mapping[str, list[str]]
) -> None:
    """`files` has the files or URLs of each kind: image, video and file."""
    attach: dict[str, Callable[[str], Json]] = {
        "/image": partial(image_part, asking=asking),
        "/video": video_part,
        "/file": partial(file_part, asking=asking),
    }
    attached = [attach[f"/{kind}"](source) for kind in files for source in files[kind]]
    with httpx.Client(**client_options(connection)) as http:
        if prompt is not None:
            _answer(http, chat_body([user_message(attached, prompt)], asking))
            return
        if (models := http.get("/v1/models")).is_error:
            raise CommandError(error_message(models))
        say(_HELP)
        history: list[Json] = []
        for line in _lines():
            command, _, argument = line.partition(" ")
            try:
                if command == "/clear":
                    history, attached = [], []
                elif command in attach:
                    attached.append(attach[command](argument.strip().strip("'\"")))
                else:
                    question, attached = user_message(attached, line), []
                    history += [question, _answer(http, chat_body([*history, question], asking))]
            except (CommandError, OSError) as error:
                say(printable(str(error)))
            except KeyboardInterrupt:
                say("\nStopped.")


def _lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` its line editing)
    with contextlib.suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").strip()) != "/quit":
            if line:
                yield line


def _answer(http: httpx.Client, body: Json) -> Json:
    """Shows the reply, and returns it as a message."""
    columns = (TextColumn("Encoding"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task, text, thought, finish_reason = bar.add_task(""), "", "", None
    with contextlib.ExitStack() as encoding:
        for event in _events(http, body | {"stream": True, "return_progress": True}):
            if progress := event.get("progress"):
                bar.update(task, completed=progress["units_encoded"], total=progress["units"])
                if not (bar.disable or bar.live.is_started):
                    encoding.enter_context(bar)
            for choice in event["choices"]:
                encoding.close()
                delta, finish_reason = choice["delta"], choice["finish_reason"]
                if more := delta.get("reasoning_content"):
                    thought += more
                    console.out(printable(more), end="", style="dim", highlight=False)
                if thought and delta["content"] and not text:
                    console.line(2)
                text += delta["content"]
                print(printable(delta["content"]), end="", flush=True)
    print(flush=True)
    if finish_reason == "length":
        say("(cut off by --max-tokens)")
    message = {"role": "assistant", "content": text}
    return message | {"reasoning_content": thought} if thought else message


def _events(http: httpx.Client, body: Json) -> Iterator[Json]:
    with http.stream("POST", CHAT, content=json.dumps(body)) as response:
        if response.is_error:
            response.read()
            raise CommandError(error_message(response))
        for line in response.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                if "error" in event:
                    raise CommandError(event["error"]["message"])
                yield event
