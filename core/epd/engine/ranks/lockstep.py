"""Every rank runs every step, and samples the same tokens from the same gathered logits."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, NoReturn

from epd.device.base import Device
from epd.engine import warm_up
from epd.engine.kv_store import Stores
from epd.engine.media_rows import with_assembled_rows
from epd.engine.ranks.links import Link, Ranks
from epd.engine.runner import Runner
from epd.engine.step import Output, Step
from epd.models.family import Vision

AGREEMENT_S = 10.0
"""How long a rank whose step failed waits to hear that the others' did. They are a layer apart."""


class _Probe(NamedTuple):
    """Asks for the smallest step."""


class _Failure(NamedTuple):
    kind: str
    gathers: int  # since start-up


class _Rank:
    def __init__(self, runner: Runner, ranks: Ranks, device: Device) -> None:
        self._runner = runner
        self._group = ranks.group
        self._links = ranks.steps
        self._device = device

    def _start(self, step: Step) -> Callable[[], Iterable[Output]]:
        with self._failing_together():
            return partial(self._finish, self._runner.start(step))

    def _finish(self, finish: Callable[[], Iterable[Output]]) -> Iterable[Output]:
        with self._failing_together():
            outputs = finish()
            # A prompt's last KV is written after the last gather, and a peer may pull it at once.
            self._group.barrier()
            return outputs

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """A bad request fails every rank at one place, and then they can go on to its halves.

        After any other failure, one rank's next gather would meet another's last, so they end.
        """
        try:
            yield
        except Exception as error:
            self._agree_on(error)
            raise

    def _agree_on(self, error: Exception) -> None:
        try:
            self._device.synchronize()  # which returns only if the gathers in a graph were met
        except Exception as broken:
            self._links[0].fail(f"its device is broken: {broken!r}")
        failure = _Failure(type(error).__name__, self._group.gathers)
        Link.broadcast(self._links, failure)
        for link in self._links:
            if not link.has_message(AGREEMENT_S) or link.receive() != failure:
                link.fail(f"a step failed here and not alike on rank {link.peer}: {error!r}")


class Leader(_Rank):
    """Rank 0's `start` and `probe` for its executor."""

    def __init__(
        self, runner: Runner, ranks: Ranks, device: Device, stores: Stores, vision: Vision | None
    ) -> None:
        """`stores` span all ranks."""
        super().__init__(runner, ranks, device)
        self._stores = stores
        self._vision = vision

    def start(self, step: Step) -> Callable[[], Iterable[Output]]:
        step = with_assembled_rows(step, self._vision) if self._vision else step
        self._stores.settle()
        Link.broadcast(self._links, step)
        return self._start(step)

    def probe(self) -> None:
        Link.broadcast(self._links, _Probe())
        warm_up.run_smallest_step(self._runner)


class Follower(_Rank):
    def run(self) -> NoReturn:
        self._device.bind_thread()
        (link,) = self._links
        while True:
            match link.receive():
                case Step() as step:
                    with contextlib.suppress(Exception):  # which rank 0 has too, and reports
                        self._start(step)()
                case _Probe():
                    warm_up.run_smallest_step(self._runner)
                case _:
                    link.fail("a step failed on rank 0 and not here")
