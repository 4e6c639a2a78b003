"""Hooks that run inside a service before it starts, to hold or break its steps on cue."""

import functools
import logging
import os
import secrets
import signal
import time
from dataclasses import dataclass
from pathlib import Path


def before_each_step(hook):
    from epd.device.executor import Executor

    original = Executor.__init__

    def __init__(self, name, device, start, probe):
        def hooked(step):
            hook(step)
            return start(step)

        original(self, name, device, hooked, probe)

    Executor.__init__ = __init__


def one_token_a_step(when=lambda: True):
    """Nothing is proposed meanwhile, so that a count of steps says how far a stream has got."""
    from epd.engine.speculation.proposing import Proposing

    original = Proposing.propose

    async def propose(self, batch):
        if not when():
            await original(self, batch)

    Proposing.propose = propose


@dataclass
class Gate:
    """While it is shut, the worker takes only the steps that it is given. Its RPCs go on."""

    folder: Path

    def shut(self, after_steps=0):
        (self.folder / "shut").touch()
        self.allow(after_steps)
        return self

    def allow(self, steps):
        (self.folder / "holding").unlink(missing_ok=True)
        for _ in range(steps):
            (self.folder / f"step-{secrets.token_hex(4)}").touch()

    def open(self):
        for path in self.folder.iterdir():
            path.unlink(missing_ok=True)

    def is_holding(self):
        return (self.folder / "holding").exists() and not any(self.folder.glob("step-*"))

    def __call__(self):
        before_each_step(self._pass)
        one_token_a_step(when=(self.folder / "shut").exists)

    def at_grammars(self):
        """A hook in place of the gate itself: it holds the compiling of grammars, and no step."""
        from epd_decode.grammar import Grammars

        original = Grammars._compile

        def held(*arguments):
            self._pass(None)
            return original(*arguments)

        Grammars._compile = held

    def at_masks(self):
        """The same for the making of a grammar's masks."""
        from epd_decode.matcher import Matcher

        original = Matcher.allowed

        def held(*arguments):
            self._pass(None)
            return original(*arguments)

        Matcher.allowed = held

    def in_tower(self):
        """The same for the end of an encoder's step, while it still has the cores."""
        from epd.device.base import Device

        original = Device.download

        def held(*arguments):
            self._pass(None)
            return original(*arguments)

        Device.download = held

    def _pass(self, step):
        while (self.folder / "shut").exists():
            if permit := next(self.folder.glob("step-*"), None):
                permit.unlink(missing_ok=True)
                return
            (self.folder / "holding").touch()
            time.sleep(0.005)


@dataclass
class Slow:
    step_s: float

    def __call__(self):
        before_each_step(lambda step: time.sleep(self.step_s))


class AsOnGpu:
    """A CPU gets graphs for mixed steps too, and answers later than it has launched.

    The log says if a step was launched behind another, and if a step had no graph.
    """

    LOOKED_AHEAD = "A step was launched behind another"
    EAGER = "A step had no graph"

    def __call__(self):
        from epd.device.cpu import CpuDevice
        from epd.engine.graphs import Graphs
        from epd.engine.scheduler import Scheduler

        CpuDevice.mixed_graph_sizes = lambda _, most: [8, most]
        CpuDevice.fence = lambda _: lambda: time.sleep(0.001)
        say, schedule, find = functools.cache(logging.warning), Scheduler.schedule, Graphs.find

        def noting_flight(scheduler):
            if (scheduled := schedule(scheduler)) and scheduler._steps_in_flight > 1:
                say(self.LOOKED_AHEAD)
            return scheduled

        def noting_misses(graphs, step, *rest):
            # Only a span whose tokens see each other may pass the step's budget.
            found = find(graphs, step, *rest)
            if not found and not any(c.media for c in step.chunks):
                say(self.EAGER)
            return found

        Scheduler.schedule, Graphs.find = noting_flight, noting_misses


@dataclass
class Poison:
    """Steps that hold a sequence with the salt "poison" do as `effect` says."""

    effect: str

    def __call__(self):
        from epd.engine.step_builder import StepBuilder

        # A step names no request, so the builder notes which of its chunks are poisoned.
        original, self._poisoned = StepBuilder._chunk, []

        def marking(builder, sequence, *rest):
            chunk = original(builder, sequence, *rest)
            self._poisoned += [chunk] * (sequence.plan.cache_salt == "poison")
            return chunk

        StepBuilder._chunk = marking
        before_each_step(self._check)

    def _check(self, step):
        chunks = getattr(step, "chunks", ())  # an encoder's step has none
        if not any(chunk is poisoned for chunk in chunks for poisoned in self._poisoned):
            return
        if self.effect == "raise":
            raise MemoryError
        if self.effect == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.effect == "end the thread":
            raise GeneratorExit
        if self.effect == "hang":
            time.sleep(600)
        if self.effect == "compute for long":
            until = time.monotonic() + 5
            while time.monotonic() < until:
                pass
        if self.effect == "hold the GIL":
            import ctypes

            ctypes.PyDLL(None).sleep(600)
