"""`epd batch`. Its output has the lines of OpenAI's, and is also its record of what is done."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from epd.atomic import write_atomically
from epd.tasks import task_group
from epd_cli.console import say
from epd_cli.terminal.batch_items import Item
from epd_cli.terminal.batch_results import Asker
from epd_cli.terminal.gateway import CommandError, client_options, printable
from epd_cli.terminal.settings import Connection

_RESULT_START = b'{"id": "batch_req_'


def run_batch(
    connection: Connection, items: Sequence[Item], output: Path, concurrency: int, priority: int
) -> int:
    """Returns how many items failed."""
    done = _keep_successes(output, items)
    todo = [item for item in items if item.custom_id not in done]
    failed = 0
    bar = Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)
    )
    task = bar.add_task("Answering", total=len(items), completed=len(items) - len(todo))

    async def work(asker: Asker, queue: Iterator[Item]) -> None:
        nonlocal failed
        for item in queue:
            result = await asker.ask(item)
            print(json.dumps(result), file=file, flush=True)
            if result["error"]:
                failed += 1
                line = printable(f"{item.custom_id}: {result['error']['message']}")
                bar.console.out(line, highlight=False)
            bar.advance(task)

    async def run(queue: Iterator[Item]) -> None:
        async with httpx.AsyncClient(**client_options(connection)) as http, task_group() as group:
            asker = Asker(http, priority)
            for _ in range(concurrency):
                group.create_task(work(asker, queue))

    try:
        with output.open("a") as file, bar:
            asyncio.run(run(iter(todo)))
    except KeyboardInterrupt:
        say(f"Interrupted. The same command goes on from what is in {output}.")
        raise SystemExit(130) from None
    earlier = len(items) - len(todo)
    say(f"{len(todo) - failed} answered, {failed} failed, {earlier} done before: see {output}")
    return failed


def _keep_successes(output: Path, items: Sequence[Item]) -> set[str]:
    """Drops an earlier run's failures and its half-written line. Returns what is done."""
    if not output.is_file():
        return set()
    asked = {item.custom_id: item.id for item in items}
    kept: dict[str, bytes] = {}
    data = output.read_bytes()
    for line in data.splitlines():
        if not (line.startswith(_RESULT_START) or _RESULT_START.startswith(line)):
            raise CommandError(f"{output} does not hold a batch's results: give another --output")
        try:
            result = json.loads(line)
        except ValueError:
            continue
        if result.get("error") is None:
            if asked.get(result["custom_id"], result["id"]) != result["id"]:
                raise CommandError(
                    f"{output} answers other requests, since {result['custom_id']} or the question "
                    "has changed: give another --output"
                )
            kept[result["custom_id"]] = line + b"\n"
    if (successes := b"".join(kept.values())) != data:
        write_atomically(output.resolve(), successes, mode=output.stat().st_mode & 0o777)
    return set(kept)
