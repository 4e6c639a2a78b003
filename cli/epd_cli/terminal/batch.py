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
from epd_cli.terminal.gateway import CommandError, Json, client_options, error_message, printable
from epd_cli.terminal.settings import Connection

_RESULT_START = b'{"id": "batch_req_'
_BUSY_PAUSE_S = 1.0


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

    async def work(http: httpx.AsyncClient, queue: Iterator[Item]) -> None:
        nonlocal failed
        for item in queue:
            result = await _ask(http, item, priority)
            print(json.dumps(result), file=file, flush=True)
            if result["error"]:
                failed += 1
                line = printable(f"{item.custom_id}: {result['error']['message']}")
                bar.console.out(line, highlight=False)
            bar.advance(task)

    async def run(queue: Iterator[Item]) -> None:
        async with httpx.AsyncClient(**client_options(connection)) as http, task_group() as group:
            for _ in range(concurrency):
                group.create_task(work(http, queue))

    try:
        with output.open("a") as file, bar:
            asyncio.run(run(iter(todo)))
    except KeyboardInterrupt:
        say(f"Interrupted. The same command goes on from what is in {output}.")
        raise SystemExit(130) from None
    earlier = len(items) - len(todo)
    say(f"{len(todo) - failed} answered, {failed} failed, {earlier} done before: see {output}")
    return failed


async def _ask(http: httpx.AsyncClient, item: Item, priority: int) -> Json:
    """A fault of the item is its result. One that every item would meet ends the run."""
    result: Json = {"id": item.id, "custom_id": item.custom_id, "response": None, "error": None}
    try:
        route, body = await asyncio.to_thread(item.load)
    except (CommandError, OSError) as error:
        return result | {"error": {"code": "invalid_item", "message": str(error)}}
    content = json.dumps({"priority": priority} | body | {"stream": False})
    try:
        while (response := await http.post(route, content=content)).status_code == 429:
            await asyncio.sleep(_BUSY_PAUSE_S)
    except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError):
        await http.get("/health")  # which ends the run if the gateway is gone
        message = (
            f"the gateway closed the connection, as it does if the request's {len(content)} bytes "
            "are more than its --max-body-bytes"
        )
        return result | {"error": {"code": "connection_closed", "message": message}}
    is_json = response.headers.get("content-type") == "application/json"
    if response.status_code in (401, 503) or not is_json:
        raise CommandError(error_message(response))
    result["response"] = {
        "status_code": response.status_code,
        "request_id": response.headers.get("x-request-id"),
        "body": response.json(),
    }
    if response.is_error:
        result["error"] = {"code": str(response.status_code), "message": error_message(response)}
    return result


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
