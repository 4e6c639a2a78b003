import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from epd.engine import pacing
from epd.telemetry.counters import Counters
from tests.core.engine.bench import Bench


class Paced:
    """One stream beside a picture, on a clock that only sleeping moves."""

    def __init__(self, monkeypatch, steps_per_s=10):
        self.now_s, self.picture_until_s, self.bench = 0.0, 100.0, Bench()
        monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=lambda: self.now_s))
        monkeypatch.setattr(pacing, "asyncio", SimpleNamespace(sleep=self._sleep))
        self.pacer = pacing.Pacer(self.bench.scheduler, self, steps_per_s, Counters())
        self.stream = self.bench.add([1, 2, 3], max_tokens=20)
        self.bench.compute(self.bench.schedule())

    def shares_cores_with_picture(self):
        return self.now_s < self.picture_until_s

    async def _sleep(self, seconds):
        self.now_s += seconds
        await asyncio.sleep(0)

    async def steps_s(self, count, step_s=0.01):
        await self.pacer.rest()
        began_s = self.now_s
        for _ in range(count):
            self.now_s += step_s
            await self.pacer.rest()
        return self.now_s - began_s


async def test_a_step_s_own_time_counts_towards_the_pace(monkeypatch):
    assert await Paced(monkeypatch).steps_s(5) == pytest.approx(0.5)
    assert await Paced(monkeypatch).steps_s(5, step_s=0.3) == pytest.approx(1.5)


async def test_streams_are_at_full_speed_as_soon_as_the_picture_is_done(monkeypatch):
    paced = Paced(monkeypatch)
    paced.picture_until_s = 0.03
    assert await paced.steps_s(5) == pytest.approx(0.07, abs=0.006)


async def test_a_pace_of_zero_never_rests(monkeypatch):
    assert await Paced(monkeypatch, steps_per_s=0).steps_s(5) == pytest.approx(0.05)


async def test_a_prompt_ends_the_rest_once_it_can_run(monkeypatch):
    paced = Paced(monkeypatch)
    prompt = paced.bench.add([4, 5], max_tokens=2)
    assert await paced.steps_s(1) == pytest.approx(0.1)
    prompt.allowed = 2
    assert await paced.steps_s(1) == pytest.approx(0.01)


@pytest.mark.parametrize("media", [(), ("a span",)])
def test_only_a_step_with_a_picture_s_tokens_is_announced(media):
    events = []

    @contextlib.contextmanager
    def computing_picture():
        events.append("begin")
        yield
        events.append("end")

    device = SimpleNamespace(computing_picture=computing_picture)
    start = pacing.announcing_pictures(lambda step: lambda: events.append("step"), device)
    start(SimpleNamespace(chunks=[SimpleNamespace(media=media)]))()
    assert events == (["begin", "step", "end"] if media else ["step"])
