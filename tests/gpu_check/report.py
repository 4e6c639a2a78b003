"""The Markdown report, which is safe to paste into a bug report."""

import os
import re
import socket
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.gpu_check.machine import ROOT
from tests.gpu_check.runner import State

_TAIL_LINES = 25
_LINE_CHARACTERS = 200
_TAILS_CHARACTERS = 35_000  # GitHub takes 65,536 in all
_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL|PROXY|REDIS", re.IGNORECASE)
_GOOD_REQUEST = re.compile(r'INFO gateway.*: Request .*": 200, ')
_UNFINISHED = (State.WAITING, State.RUNNING, State.OUT_OF_TIME, State.SKIPPED)


@dataclass
class Report:
    path: Path
    tiny: bool
    facts: dict = field(default_factory=dict)
    jobs: list = field(default_factory=list)
    obstacle: str = ""
    """Why the check did not begin, or did not end."""
    folders: dict = field(default_factory=dict)
    """Further paths to hide, and what to show for each."""

    @property
    def passed(self):
        states = {job.state for job in self.jobs} - {State.NOT_SELECTED}
        return states == {State.PASSED} and not self.obstacle

    def verdict(self):
        states = Counter(job.state for job in self.jobs)
        if states[State.FAILED]:
            word = "FAILED"
        elif not self.passed:
            word = "INCOMPLETE" if self.jobs else "NOT RUN"
        else:
            word = "The selected parts passed" if states[State.NOT_SELECTED] else "PASSED"
        counts = ", ".join(f"{states[s]} {s.value.lower()}" for s in State if states[s])
        sentences = [f"**{word}**{': ' * bool(counts)}{counts}.", self.obstacle]
        if self.tiny:
            sentences.append("This was a rehearsal on the CPU, and says nothing about any GPU.")
        return " ".join(filter(None, sentences))

    def write(self):
        sections = [
            "# epd's GPU check",
            self.verdict(),
            _table(("", ""), self.facts.items()),
            *self._parts(),
            *self._speeds(),
            *self._tails(),
        ]
        draft = self.path.with_suffix(".tmp")
        draft.write_text(self.scrub("\n\n".join(sections)) + "\n")
        draft.replace(self.path)

    def scrub(self, text):
        for name, value in os.environ.items():
            if _SECRET_NAME.search(name) and len(value) >= 8:
                text = text.replace(value, f"${name}")
        folders = {Path.home(): "~", Path(sys.prefix): "<python>", ROOT: "."} | self.folders
        for folder in sorted(folders, key=lambda folder: -len(str(folder))):
            if folder.name:  # which "/" has not
                text = re.sub(rf"(?<![\w.>]){re.escape(str(folder))}\b", folders[folder], text)
        # A name without a digit or a mark, such as "gpu", may be one of our own words.
        if not (name := socket.gethostname()).isalpha():
            text = re.sub(rf"\b{re.escape(name)}\b", "<host>", text)
        return text

    def _parts(self):
        rows = []
        for job in self.jobs:
            if job.state is not State.NOT_SELECTED:
                found = [_sentence(f) for f in job.bench.findings() if f.kind in ("check", "note")]
                seconds = f"{job.seconds:.0f}" if job.seconds else ""
                details = "<br>".join(filter(None, [*found, job.reason]))
                rows.append((job.part.name, job.state.value, seconds, details))
        if rows:
            yield from ("## Checks", _table(("Part", "Result", "Seconds", "Found"), rows))

    def _speeds(self):
        findings = [finding for job in self.jobs for finding in job.bench.findings()]
        figures = [(f.text, f.value, f.target) for f in findings if f.kind == "figure"]
        output = [f.text for f in findings if f.kind == "output"]
        if figures or output:
            yield "## Speed"
            yield "The targets are for an H100. A missed one does not fail the check."
        if figures:
            yield _table(("", "Measured", "Target"), figures)
        if output:
            yield _block(output)

    def _tails(self):
        """One fault often fails many parts, so the first few stand for the rest."""
        unwell = [job for job in self.jobs if job.state is State.FAILED]
        unwell += [job for job in self.jobs if job.state in _UNFINISHED and job.seconds]
        room = _TAILS_CHARACTERS
        if unwell:
            yield "## The ends of the logs"
        for job in unwell:
            if room < 0:
                yield "The others are left out for length, and are in the folder of logs."
                return
            yield f"### {job.part.name}: {job.state.value}"
            for path in (job.bench.log_path, *job.bench.server_logs()[-1:]):
                # Scrubbed before it is cut, lest half of a secret be left.
                lines = self.scrub(path.read_text(errors="replace")).splitlines()
                if lines := [line for line in lines if not _GOOD_REQUEST.search(line)]:
                    tail = _block(line[:_LINE_CHARACTERS] for line in lines[-_TAIL_LINES:])
                    room -= len(tail)
                    yield f"{path.name}:\n\n{tail}"


def _sentence(finding):
    text = f"{finding.text}: {finding.value}" if finding.value else finding.text
    return text if finding.passed else f"**NOT** {text}"


def _table(head, rows):
    def line(cells):
        return "| " + " | ".join(c.replace("|", "\\|").replace("\n", " ") for c in cells) + " |"

    return "\n".join([line(head), "|---" * len(head) + "|", *map(line, rows)])


def _block(lines):
    return "\n".join(["````text", *lines, "````"])
