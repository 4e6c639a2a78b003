"""A servicer's hold on a sequence and its blocks."""

import asyncio
from collections.abc import Callable

from epd.engine.sequence import Sequence
from epd.errors import Preempted


class Reservation:
    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self._changed = asyncio.Event()
        sequence.on_change = self._changed.set

    def also_set(self, event: asyncio.Event) -> None:
        """At each change. Many sequences can share `event`, and so one wake-up a step."""
        set_own, set_shared = self._changed.set, event.set

        def on_change() -> None:
            set_own()
            set_shared()

        self.sequence.on_change = on_change

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`, or raise the error that ended the sequence before it held."""
        while not condition():
            self.check()
            self._changed.clear()
            await self._changed.wait()

    def check(self) -> None:
        if self.sequence.ended:
            raise self.sequence.error or Preempted("the sequence has ended")
