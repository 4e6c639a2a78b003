"""A servicer's hold on a sequence and its blocks."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from epd.engine.sequence import Sequence
from epd.errors import Preempted


class Reservation:
    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self._changed = asyncio.Event()
        sequence.on_change = self._changed.set

    @contextlib.contextmanager
    def reporting_to(self, event: asyncio.Event) -> Iterator[None]:
        """Many sequences can share `event`, and so one wake-up a step. `until` hears afterwards."""
        self.sequence.on_change = event.set
        try:
            yield
        finally:
            self.sequence.on_change = self._changed.set
            self._changed.set()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`, or raise the error that ended the sequence before it held."""
        while not condition():
            self.check()
            self._changed.clear()
            await self._changed.wait()

    def check(self) -> None:
        if self.sequence.ended:
            raise self.sequence.error or Preempted("the sequence has ended")
