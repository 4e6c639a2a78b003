"""Results as the lines of OpenAI's batches, in the order in which they arrive."""

import codecs
import json
from pathlib import Path

from epd_cli.terminal.batch.asker import is_cut_off
from epd_cli.terminal.batch.items import Batch, Item
from epd_cli.terminal.batch.results import Earlier, other_requests, rewrite
from epd_cli.terminal.gateway import CommandError, Json

_RESULT_START = b'{"id": "batch_req_'


class JsonlResults:
    def __init__(self, path: Path, batch: Batch) -> None:
        self._path = path
        self._asked = {item.custom_id: item.id for item in batch.items}
        self.earlier = self._resume() if path.is_file() else Earlier()
        self._file = path.open("a")

    def add(self, item: Item, result: Json) -> None:
        print(json.dumps(result), file=self._file, flush=True)

    def finish(self) -> None:
        pass

    def close(self) -> None:
        self._file.close()

    def _resume(self) -> Earlier:
        kept: dict[str, bytes] = {}
        cut_off = set()
        for line in self._path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines():
            if result := self._success(line):
                name = result["custom_id"]
                if self._asked.get(name, result["id"]) != result["id"]:
                    raise other_requests(self._path, f"{name} or the question")
                kept[name] = line + b"\n"
                if is_cut_off(result):
                    cut_off.add(name)
        rewrite(self._path, b"".join(kept.values()))
        done = kept.keys() & self._asked.keys()
        return Earlier(done, cut_off & done, len(kept) - len(done))

    def _success(self, line: bytes) -> Json | None:
        if not (line.startswith(_RESULT_START) or _RESULT_START.startswith(line)):
            raise CommandError(
                f"{self._path} does not hold a batch's results: give another --output"
            )
        try:
            result: Json = json.loads(line)
        except ValueError:
            return None
        return result if result.get("error") is None else None
