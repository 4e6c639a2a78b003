"""`epd replay`: sends a batch again with the seeds that it got, and compares the results."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx

from epd.tasks import task_group
from epd_cli.terminal import differences
from epd_cli.terminal.batch.asker import REPLAY_VERSION, Asker
from epd_cli.terminal.batch.items import Item
from epd_cli.terminal.batch.results import is_csv
from epd_cli.terminal.differences import OtherToken, reply_of
from epd_cli.terminal.gateway import CommandError, Json, client_options, printable
from epd_cli.terminal.settings import Connection


class _Results:
    """The answered lines of a batch's output. Each is in memory only during its turn."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[str, tuple[str, int]] = {}  # the id and the offset, by custom_id
        offset = 0
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if result := self._answered(line, number):
                    self._lines[result["custom_id"]] = (result["id"], offset)
                offset += len(line)

    def answered(self, items: Sequence[Item]) -> list[Item]:
        found = [item for item in items if item.custom_id in self._lines]
        if not found:
            raise CommandError(f"{self._path} answers none of these requests")
        if other := next((i for i in found if self._lines[i.custom_id][0] != i.id), None):
            raise CommandError(
                f"{self._path} answers another request than {other.custom_id} is now: give the "
                "requests and the flags that `epd batch` had"
            )
        return found

    def not_asked_by(self, items: Sequence[Item]) -> list[str]:
        """Their requests were left out, or their lines can no longer be read."""
        asked = {item.custom_id for item in items}
        return [name for name in self._lines if name not in asked]

    def of(self, item: Item) -> Json:
        with self._path.open("rb") as file:
            file.seek(self._lines[item.custom_id][1])
            return dict(json.loads(file.readline()))

    def _answered(self, line: bytes, number: int) -> Json | None:
        where = f"line {number} of {self._path}"
        try:
            result = dict(json.loads(line))
            version = result.get("replay", {}).get("version", REPLAY_VERSION)
            answered = result["error"] is None and reply_of(result)["choices"]
            named = isinstance(result["custom_id"], str) and result["id"]
        except (ValueError, LookupError, TypeError, AttributeError):
            if not line.strip() or (number > 1 and not line.endswith(b"\n")):  # half written
                return None
            raise CommandError(f"{where} is not a result of `epd batch`") from None
        if version != REPLAY_VERSION:
            raise CommandError(f"{where} was written by a later release of epd")
        return result if answered and named else None


class _Replay:
    def __init__(
        self, http: httpx.AsyncClient, results: _Results, priority: int, pin: bool
    ) -> None:
        self.outcomes: Counter[str] = Counter()
        self.fingerprints: dict[tuple[str, ...], None] = {}  # each change, as lines, once
        self._http = http
        self._asker = Asker(http, priority)
        self._results = results
        self._pin = pin

    async def work(self, queue: Iterator[Item]) -> None:
        for item in queue:
            outcome, remark = await self._compare(item, self._results.of(item))
            self.outcomes[outcome] += 1
            if remark:
                print(printable(f"{item.custom_id}: {remark}"), flush=True)

    async def _compare(self, item: Item, old: Json) -> tuple[str, str]:
        new = await self._ask_again(item, reply_of(old))
        if new["error"]:
            return "failed", new["error"]["message"]
        self.fingerprints[differences.fingerprint_change(old, new)] = None
        if (difference := differences.first_difference(old, new)) is None:
            return "same", ""
        remark = await self._describe(difference)
        if differences.has_other_prompt(old, new):
            remark += ". The prompt's tokens differ too"
        if "seed" not in reply_of(old):
            remark += ". The result names no seed"
        return "different", remark

    async def _ask_again(self, item: Item, old: Json) -> Json:
        names = ("seed", "system_fingerprint") if self._pin else ("seed",)
        causes = {name: old[name] for name in names if name in old}
        new = await self._asker.ask(item, lambda body: body | causes)
        if not self._pin and new["error"] and new["error"]["code"] == "409":
            # The request's own pin is gone. The answer of today shows what has changed.
            unpinned = causes | {"system_fingerprint": None}
            new = await self._asker.ask(item, lambda body: body | unpinned)
        return new

    async def _describe(self, difference: OtherToken | str) -> str:
        if isinstance(difference, str):
            return difference
        texts = {}
        for tokens in (difference.before, difference.was, difference.now):
            response = await self._http.post("/detokenize", json={"tokens": tokens})
            texts[tokens] = response.json()["prompt"] if response.is_success else "?"
        return difference.describe(texts)


def run_replay(
    connection: Connection,
    items: Sequence[Item],
    path: Path,
    *,
    concurrency: int,
    priority: int,
    pin: bool,
) -> bool:
    """Returns whether every answer is the same."""
    if is_csv(path):
        raise CommandError(f"{path} has no tokens or seeds to compare: replay needs JSONL results")
    results = _Results(path)
    answered = results.answered(items)

    async def run(queue: Iterator[Item]) -> _Replay:
        async with httpx.AsyncClient(**client_options(connection)) as http, task_group() as group:
            replay = _Replay(http, results, priority, pin)
            for _ in range(concurrency):
                group.create_task(replay.work(queue))
        return replay

    replay = asyncio.run(run(iter(answered)))
    for lines in replay.fingerprints:
        print(printable("\n".join(lines)))
    if names := results.not_asked_by(items):
        more = f" and {len(names) - 1} more" if names[1:] else ""
        print(f"Not checked, for lack of a request: the result of {names[0]!r}{more}")
    counts = ", ".join(f"{replay.outcomes[n]} {n}" for n in ("same", "different", "failed"))
    print(f"{counts}, {len(items) - len(answered)} without a result to compare")
    return replay.outcomes["same"] == len(answered)
