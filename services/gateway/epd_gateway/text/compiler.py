"""Tries each new grammar in a child process, so that none can crash or hold up anyone else.

A grammar first gets a short trial, in which nearly all compile. One that needs more goes to a
lane of its own, and so delays only others like it.
"""

import asyncio
import itertools
import json
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE

from cachetools import LRUCache

from epd.budget import Budget
from epd.errors import InvalidRequest
from epd.single_flight import SingleFlight
from epd_gateway.budget import FLAG, MemoryBudget
from epd_gateway.text.grammar import GrammarSource
from epd_gateway.text.schemas import Schemas, too_large

Build = Callable[[Schemas], GrammarSource]

_TRIAL = Path(__file__).with_name("grammar_trial.py")
_REMEMBERED_CHARACTERS = 16 << 20
_QUICK_BYTES = 48 << 20
_MOST_BYTES = 2 << 30
_TOO_COMPLEX = f"it is too deep, or too complex to compile within {FLAG}"
_ROUNDS = 4
"""A loose schema loses a part's limits, then that part's type, and then all, before it passes."""


@dataclass(frozen=True)
class _Verdict:
    grammar: str = ""
    error: str = ""
    faults: dict[str, str] = field(default_factory=dict)
    needs_more: bool = False  # time or memory


class _Trial:
    """`run` is for a thread, and `abandon` may come at any time."""

    def __init__(self, build: Build, schemas: Schemas, limits: tuple[float, int, int]) -> None:
        self._build = build
        self._schemas = schemas
        self._command = [sys.executable, "-P", str(_TRIAL), *map(str, limits)]
        self._child: subprocess.Popen[bytes] | None = None
        self._is_abandoned = False

    def run(self) -> tuple[GrammarSource, _Verdict]:
        source = self._build(self._schemas)
        if len(source.text) > self._schemas.max_bytes:
            raise too_large(source.param, self._schemas.max_bytes)
        job = json.dumps([source.kind, source.text, list(self._schemas.probes)]).encode()
        with subprocess.Popen(self._command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as child:
            self._child = child
            if self._is_abandoned:
                child.kill()
            output, _ = child.communicate(job)
        if child.returncode == 0:
            return source, _Verdict(*json.loads(output))
        if child.returncode == -signal.SIGPROF:
            return source, _Verdict(needs_more=True)
        return source, _Verdict(error=_TOO_COMPLEX, needs_more=True)

    def abandon(self) -> None:
        self._is_abandoned = True
        if self._child:
            self._child.kill()


class _Lane:
    """The oldest and the newest take turns, so that nobody waits for the whole of a burst."""

    def __init__(
        self, width: int, cpu_s: float, niceness: int, memory_bytes: int, budget: MemoryBudget
    ) -> None:
        self.cpu_s = cpu_s
        self._niceness = niceness
        self._memory_bytes = memory_bytes
        self._loan = partial(budget.borrow, memory_bytes, "compiling the grammar")
        self._places = Budget(width, queues=2)
        self._threads = ThreadPoolExecutor(width, "grammar")
        self._numbers = itertools.count()

    async def run(self, build: Build, schemas: Schemas) -> tuple[GrammarSource, _Verdict]:
        limits = self.cpu_s, self._niceness, self._memory_bytes
        number, trial = next(self._numbers), _Trial(build, schemas, limits)
        async with self._places.hold(1, number, -number), self._loan():
            try:
                return await asyncio.get_running_loop().run_in_executor(self._threads, trial.run)
            finally:
                trial.abandon()


class Compiler:
    def __init__(self, max_bytes: int, budget: MemoryBudget) -> None:
        self.max_bytes = max_bytes
        # A slow trial keeps its loan for long, so it leaves half to others.
        most = min(max(budget.most_lent // 2, _QUICK_BYTES), _MOST_BYTES)
        self._quick = _Lane(2, cpu_s=0.5, niceness=0, memory_bytes=_QUICK_BYTES, budget=budget)
        self._slow = _Lane(1, cpu_s=30, niceness=10, memory_bytes=most, budget=budget)
        self._known = LRUCache[bytes, str](max(_REMEMBERED_CHARACTERS, 8 * max_bytes), len)
        self._trials = SingleFlight[bytes, str]()

    async def compile(self, key: bytes, build: Build) -> str:
        """`key` names all that `build` reads. The work ends when its last caller is cancelled.

        Raises InvalidRequest for a grammar that a worker could not use.
        """
        if (grammar := self._known.get(key)) is None:
            grammar = await self._trials.run(key, partial(self._try, build))
            if len(grammar) <= self._known.maxsize:
                self._known[key] = grammar
        return grammar

    async def _try(self, build: Build) -> str:
        """With the faults that a trial found, `build` names their place or does without them."""
        lane, faults = self._quick, dict[str, str]()
        for _ in range(_ROUNDS):
            source, verdict = await lane.run(build, Schemas(self.max_bytes, faults))
            if verdict.needs_more and lane is self._quick:
                lane = self._slow
                source, verdict = await lane.run(build, Schemas(self.max_bytes, faults))
            if verdict.grammar:
                return verdict.grammar
            if verdict.faults.keys() <= faults.keys():
                break
            faults |= verdict.faults
        reason = verdict.error or f"it took more than {lane.cpu_s} s to compile"
        raise InvalidRequest(f"{source.param} cannot be enforced: {reason}", source.param)
