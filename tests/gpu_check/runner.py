"""Runs the parts, each in a process of its own: side by side, and then the timed ones alone."""

import contextlib
import enum
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil

from tests.gpu_check.machine import ROOT
from tests.gpu_check.part import Bench, Part
from tests.support.stack import all_gone

_POLL_S = 0.1
_RELEASE_S = 20  # for killed processes to give back their memory


class State(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    OUT_OF_TIME = "OUT OF TIME"
    SKIPPED = "SKIPPED"
    RUNNING = "interrupted"  # as a report says, if it is the last one written
    WAITING = "not started"
    NOT_SELECTED = "not selected"


@dataclass
class Job:
    part: Part
    bench: Bench
    state: State = State.WAITING
    reason: str = ""
    seconds: float = 0

    def start(self, environment):
        self.bench.logs.mkdir(parents=True)
        with self.bench.log_path.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "tests.gpu_check.part"],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.state, self._started = State.RUNNING, time.monotonic()
        with self._process.stdin as pipe:
            pickle.dump((self.part.run, self.bench), pipe)

    def has_ended(self):
        return self._process.poll() is not None

    def stop(self):
        """Kills its whole session, which includes the servers that a crash has orphaned."""
        members = [each for each in psutil.process_iter() if _session(each) == self._process.pid]
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        deadline = time.monotonic() + _RELEASE_S
        while not all_gone(members) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        self.seconds = time.monotonic() - self._started

    def judge(self):
        """It has passed only if it ended well, checked something, and found nothing wrong."""
        checks = [finding for finding in self.bench.findings() if finding.kind == "check"]
        code = self._process.poll()
        if not all(check.passed for check in checks):
            self.state = State.FAILED
        elif code:
            ending = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
            self.state, self.reason = State.FAILED, f"it {ending}"
        elif not checks:
            self.state, self.reason = State.FAILED, "it checked nothing"
        else:
            self.state = State.PASSED

    def cut_short(self, state):
        """What it has already found wrong stays a failure."""
        self.stop()
        failed = not all(finding.passed for finding in self.bench.findings())
        self.state = State.FAILED if failed else state


def _session(process):
    try:
        return os.getsid(process.pid)
    except OSError:
        return None


class Runner:
    def __init__(self, jobs, cores, card_bytes, environment, on_change, card_is_busy):
        self._jobs = {job.part.name: job for job in jobs}
        self._cores = cores
        self._card_bytes = card_bytes
        self._environment = environment
        self._on_change = on_change
        self._card_is_busy = card_is_busy

    def run(self, limit_s, patience=1):
        """The timed parts' limits, times `patience`, are kept back from the time of the others."""
        deadline = time.monotonic() + limit_s
        timed = [job for job in self._in(State.WAITING) if job.part.alone_s]
        untimed = [job for job in self._in(State.WAITING) if not job.part.alone_s]
        kept_s = patience * sum(job.part.alone_s for job in timed)
        try:
            self._run_together(untimed, deadline - kept_s)
            for job in timed:
                kept_s -= patience * job.part.alone_s
                if self._card_is_busy():
                    self._end(job, State.SKIPPED, "another program is using the card")
                else:
                    self._run_together([job], deadline - kept_s)
        finally:
            for job in self._in(State.RUNNING):
                job.cut_short(State.RUNNING)

    def _in(self, state):
        return [job for job in self._jobs.values() if job.state is state]

    def _run_together(self, jobs, deadline):
        while time.monotonic() < deadline:
            for job in self._in(State.RUNNING):
                if job.has_ended():
                    job.stop()
                    job.judge()
                    self._on_change(job)
            for job in jobs:
                if job.state is State.WAITING:
                    self._start_if_ready(job)
            if not any(job.state in (State.WAITING, State.RUNNING) for job in jobs):
                return
            time.sleep(_POLL_S)
        for job in jobs:
            if job.state is State.RUNNING:
                job.cut_short(State.OUT_OF_TIME)
                self._on_change(job)
            elif job.state is State.WAITING:
                self._end(job, State.OUT_OF_TIME, "it never started")

    def _start_if_ready(self, job):
        for earlier in map(self._jobs.get, job.part.after):
            if earlier.state in (State.WAITING, State.RUNNING):
                return
            if earlier.state is not State.PASSED:
                self._end(job, State.SKIPPED, f"it needs {earlier.part.name}")
                return
        running = [other.part for other in self._in(State.RUNNING)]
        # One free core is enough, or a part that wants several would never get its turn.
        has_core = sum(part.cores for part in running) < self._cores
        fits = sum(part.card_bytes for part in (*running, job.part)) <= self._card_bytes
        if not running or (has_core and fits):
            job.start(self._environment)

    def _end(self, job, state, reason):
        job.state, job.reason = state, reason
        self._on_change(job)
