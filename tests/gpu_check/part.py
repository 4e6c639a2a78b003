"""A part of the check, and the process that runs it: `python -m tests.gpu_check.part`."""

import json
import pickle
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from tests.support.stack import Served


@dataclass(frozen=True)
class Part:
    name: str
    run: Callable
    """Takes a `Bench`. It is pickled, so that a part's process imports only what it needs."""
    cores: int = 1
    card_bytes: int = 0
    after: tuple[str, ...] = ()
    """Parts that must have passed."""
    alone_s: float = 0
    """For a part that times something: how long it may have the machine to itself."""


class UnknownPart(Exception):
    pass


def select(everything, names):
    """The names of the parts that are named or in a named group, and of what those need."""
    by_name = {part.name: part for part in everything}
    chosen = set()

    def add(name):
        chosen.add(name)
        for earlier in by_name[name].after:
            add(earlier)

    for name in names or by_name:
        matches = [each for each in by_name if name in (each, each.partition("/")[0])]
        if not matches:
            raise UnknownPart(f"There is no part `{name}`. `ARGS=--list` shows them.")
        for match in matches:
            add(match)
    return chosen


@dataclass(frozen=True)
class Finding:
    kind: str  # "check", "figure", "note", or a line of a program's "output"
    text: str
    passed: bool = True
    value: str = ""
    target: str = ""


@dataclass(frozen=True)
class Bench:
    """What a part works with. Findings are written as they come, and so outlast a time limit."""

    tiny: bool
    shared: Path  # a folder of all parts, which is removed at the end
    logs: Path  # this part's own

    @property
    def device(self):
        return "cpu" if self.tiny else "cuda:0"

    @property
    def log_path(self):
        return self.logs / "part.log"

    def check(self, text, passed, value=""):
        self._record(Finding("check", text, bool(passed), value))

    def figure(self, text, value, target=""):
        self._record(Finding("figure", text, value=value, target=target))

    def note(self, text):
        self._record(Finding("note", text))

    def output(self, line):
        self._record(Finding("output", line))

    def findings(self):
        path = self.logs / "findings.jsonl"
        *whole_lines, _ = (path.read_text() if path.exists() else "").split("\n")
        return [Finding(**json.loads(line)) for line in whole_lines]

    def _record(self, finding):
        with (self.logs / "findings.jsonl").open("a") as file:
            file.write(json.dumps(asdict(finding)) + "\n")

    def server_logs(self):
        return sorted(self.logs.glob("server-*.log"))

    def serve(self, model, *flags, env=None):
        """Starts `epd serve`, which is ready once it has been entered."""
        flags = ("--device", self.device, "--grpc-port", 0, *flags)
        log_path = self.logs / f"server-{len(self.server_logs()) + 1}.log"
        print("epd serve", model, *flags, flush=True)
        return Served(model, *flags, env=env, log_path=log_path)


if __name__ == "__main__":
    run, bench = pickle.load(sys.stdin.buffer)
    run(bench)
