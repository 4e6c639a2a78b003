"""Runs the items that have no result yet, and says how the batch stands."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from epd.tasks import task_group
from epd_cli.console import say
from epd_cli.terminal.batch.asker import Asker, answer_of, is_cut_off
from epd_cli.terminal.batch.items import Batch, Item
from epd_cli.terminal.batch.jsonl import JsonlResults
from epd_cli.terminal.batch.results import Results, is_csv
from epd_cli.terminal.batch.table import CsvResults
from epd_cli.terminal.gateway import CommandError, Json, client_options, printable
from epd_cli.terminal.settings import Connection

_NAMES_SHOWN = 10


class _Run:
    def __init__(self, batch: Batch, output: Path, results: Results) -> None:
        self._batch = batch
        self._output = output
        self._results = results
        self._earlier = results.earlier
        self._cut_off = set(self._earlier.cut_off)
        self.failed = 0

    async def answer(self, connection: Connection, concurrency: int, priority: int) -> None:
        items, done = self._batch.items, self._earlier.done
        queue = (item for item in items if item.custom_id not in done)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True)) as bar:
            bar.add_task("Answering", total=len(items), completed=len(done))
            http = httpx.AsyncClient(**client_options(connection))
            async with http, task_group() as group:
                asker = Asker(http, priority)
                for _ in range(concurrency):
                    group.create_task(self._work(asker, queue, bar))
        self._results.finish()

    async def _work(self, asker: Asker, queue: Iterator[Item], bar: Progress) -> None:
        for item in queue:
            result = await asker.ask(item)
            result["error"] = self._error(result)
            self._results.add(item, result)
            if is_cut_off(result):
                self._cut_off.add(item.custom_id)
            if result["error"]:
                self.failed += 1
                line = printable(f"{item.custom_id}: {result['error']['message']}")
                bar.console.out(line, highlight=False)
            bar.advance(*bar.task_ids)

    def _error(self, result: Json) -> Json | None:
        """The gateway's, or what makes its answer useless to this run."""
        reply = (result["response"] or {}).get("body", {})
        if error := result["error"]:
            if self._batch.schema and error["code"] == "400" and _blames_schema(reply):
                raise CommandError(f"--schema is refused: {error['message']}")
            return dict(error)
        first, *others = reply["choices"]
        if is_csv(self._output) and (others or first.get("message", {}).get("tool_calls")):
            message = "a row cannot hold several choices or a tool call: give a JSONL --output"
            return {"code": "not_a_row", "message": message}
        if self._batch.schema and is_cut_off(result):
            return {"code": "cut_off", "message": "the length limit cut the answer's JSON off"}
        if self._batch.schema and not _is_json(answer_of(result)):  # as after a `stop` string
            return {"code": "not_json", "message": "the answer is not whole JSON"}
        return None

    def summary(self) -> Iterator[str]:
        batch, done = self._batch, len(self._earlier.done)
        answered = len(batch.items) - done - self.failed
        yield f"{answered} answered, {self.failed} failed, {done} done before: see {self._output}"
        if cut_off := [item.custom_id for item in batch.items if item.custom_id in self._cut_off]:
            remedy = "and run again" if batch.schema else "and give another --output"
            yield (
                f"{len(cut_off)} cut off by the length limit: {_some(cut_off)}. "
                f"For whole answers raise {_limit(batch)}, {remedy}"
            )
        if skipped := [str(path) for path in batch.skipped if not _same(path, self._output)]:
            yield f"{len(skipped)} skipped, as no picture, document or video: {_some(skipped)}"
        if others := self._earlier.others:
            yield f"{others} kept in {self._output} that no item of this run asked for"


def run_batch(
    connection: Connection, batch: Batch, output: Path, concurrency: int, priority: int
) -> int:
    """Returns how many items failed."""
    results: Results = CsvResults(output, batch) if is_csv(output) else JsonlResults(output, batch)
    run = _Run(batch, output, results)
    try:
        asyncio.run(run.answer(connection, concurrency, priority))
    except KeyboardInterrupt:
        say(f"Interrupted. The same command goes on from what is in {output}.")
        raise SystemExit(130) from None
    finally:
        results.close()
    for line in run.summary():
        say(printable(line))
    return run.failed


def _blames_schema(reply: Json) -> bool:
    return str(reply.get("error", {}).get("param")).startswith("response_format")


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _limit(batch: Batch) -> str:
    return "--max-tokens" if batch.items[0].file else "the requests' `max_tokens`"


def _same(path: Path, other: Path) -> bool:
    return path.name == other.name and path.parent.samefile(other.parent)


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
