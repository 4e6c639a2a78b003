"""Compares the goodput of automatic roles with that of every fixed split, on simulated H100s.

Usage: python benchmarks/role_switching.py [--load turning|pictures|answers|mixed]
                                           [--utilization 0.8] [--tiny]

simulated_fleet.py has the devices' speeds, and says what is real. Requests come in Poisson
arrivals, the same ones for every fleet. In each phase their rate is a share, the utilization, of
what the best split for that phase could serve. Goodput counts the replies that meet both limits.

By default each fleet gets the highest utilization at which 90% of its replies do, as in the `sweep`
of `epd bench`. With `--utilization` all get that one, however many of their replies are late.

A split's ceiling is the goodput that its speeds allow if it turns away just what it cannot serve.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import simulated_fleet as h100
from simulated_fleet import Fleet, Request, SkippingLoop, now

from epd.errors import Overloaded
from epd.memory import GPU_SEQUENCES, GPU_STEP_TOKENS
from epd.roles import Roles
from epd.tasks import race, task_group

FIRST_TOKEN_LIMIT_S = 2.0
TOKEN_LIMIT_S = 0.05  # as a mean over the answer
SWEEP_SHARE = 0.9

_SWEEP_STEPS = 40
_START_S = 15.0  # before the first request

PICTURES = Request(pictures=4, text_tokens=100, answer_tokens=100)
ANSWERS = Request(pictures=0, text_tokens=400, answer_tokens=1000)
"""The means. Each number is drawn evenly from half of it to one and a half."""

Phase = Sequence[Request]  # each as likely as the others
Split = tuple[int, int, int]

LOADS: dict[str, Sequence[Phase]] = {
    "turning": [[PICTURES], [ANSWERS], [PICTURES]],
    "pictures": [[PICTURES]] * 3,
    "answers": [[ANSWERS]] * 3,
    "mixed": [[PICTURES, ANSWERS]] * 3,
}


def device_seconds(request: Request) -> tuple[float, float, float]:
    """That it takes of an encoder, a prefill and a decode worker whose steps are full."""
    prompt = request.pictures * h100.PICTURE_TOKENS + request.text_tokens
    context = prompt + request.answer_tokens / 2
    streams = min(GPU_SEQUENCES, h100.POOL_TOKENS / context)
    token_s = h100.WEIGHTS_S / streams + h100.TOKEN_S + context * h100.CONTEXT_TOKEN_S
    prefill_s = prompt * (h100.TOKEN_S + h100.WEIGHTS_S / GPU_STEP_TOKENS)
    return request.pictures * h100.PICTURE_S, prefill_s, request.answer_tokens * token_s


def capacity(split: Split, phase: Phase) -> float:
    """In requests a second."""
    costs = [sum(each) / len(phase) for each in zip(*map(device_seconds, phase), strict=True)]
    return min(count / cost for count, cost in zip(split, costs, strict=True) if cost)


@dataclass(frozen=True)
class Load:
    phases: Sequence[Phase]
    rates: Sequence[float]
    phase_s: float
    seed: int

    @property
    def duration_s(self) -> float:
        return len(self.phases) * self.phase_s

    def arrivals(self) -> Iterator[tuple[float, Request]]:
        draw = random.Random(self.seed)
        for number, (phase, rate) in enumerate(zip(self.phases, self.rates, strict=True)):
            at_s = number * self.phase_s
            while (at_s := at_s + draw.expovariate(rate)) < (number + 1) * self.phase_s:
                means = vars(draw.choice(phase)).values()
                yield at_s, Request(*(draw.randint(n // 2, n * 3 // 2) for n in means))

    def ceiling(self, split: Split) -> float:
        capacities = (capacity(split, phase) for phase in self.phases)
        return sum(map(min, self.rates, capacities)) / len(self.phases)


@dataclass
class Outcome:
    sent: int = 0
    good: int = 0
    splits: list[tuple[float, str]] = field(default_factory=list)  # each from that time on

    @property
    def share(self) -> float:
        return self.good / self.sent


async def _client(fleet: Fleet, request: Request, outcome: Outcome) -> None:
    """It leaves once its first token is late, which spares a crowded fleet the rest."""
    outcome.sent += 1
    first_s = 0.0
    with contextlib.suppress(TimeoutError, Overloaded):
        async with asyncio.timeout(FIRST_TOKEN_LIMIT_S) as patience:

            def on_first_token() -> None:
                nonlocal first_s
                first_s = now()
                if not patience.expired():
                    patience.reschedule(None)

            await fleet.answer(request, on_first_token)
        outcome.good += now() - first_s <= TOKEN_LIMIT_S * (request.answer_tokens - h100.GRAIN)


async def _measure(load: Load, layout: Sequence[Roles], switching: bool) -> Outcome:
    fleet, outcome = Fleet(layout, switching=switching), Outcome()

    async def send() -> None:
        async with task_group() as clients:
            for at_s, request in load.arrivals():
                await asyncio.sleep(_START_S + at_s - now())
                clients.create_task(_client(fleet, request, outcome))
                split = "/".join(str(sum(role in a for a in fleet.accepting)) for role in Roles)
                if not outcome.splits or outcome.splits[-1][1] != split:
                    outcome.splits.append((at_s, split))

    await race(fleet.run(), send())
    return outcome


def measure(load: Load, layout: Sequence[Roles], switching: bool = False) -> Outcome:
    random.seed(load.seed)  # for the times at which workers look
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        return runner.run(_measure(load, layout, switching))


def layout_of(split: Split) -> list[Roles]:
    return [role for role, count in zip(Roles, split, strict=True) for _ in range(count)]


def name_of(split: Split) -> str:
    return "/".join(map(str, split))


def compare(load: Load, splits: Sequence[Split], pool: Executor) -> None:
    """At one rate."""
    alike = [Roles.ALL] * sum(splits[0])
    rates = ", ".join(f"{rate:.1f}" for rate in load.rates)
    print(f"Requests a second in phases of {load.phase_s:g} s: {rates}")
    print(f"{'e/p/d':<12}{'goodput':>8}{'in time':>9}{'ceiling':>9}")

    def show(name: str, outcome: Outcome, ceiling: str = "") -> float:
        goodput = outcome.good / load.duration_s
        print(f"{name:<12}{goodput:8.1f}{outcome.share:9.0%}{ceiling:>9}", flush=True)
        return goodput

    auto = pool.submit(measure, load, alike, switching=True)
    unsplit = pool.submit(measure, load, alike)
    fixed = pool.map(partial(measure, load), map(layout_of, splits))
    best = max(
        show(name_of(split), outcome, f"{load.ceiling(split):.1f}")
        for split, outcome in zip(splits, fixed, strict=True)
    )
    show("all in each", unsplit.result())
    ratio = show("automatic", auto.result()) / best
    taken = (f"{split} from {at_s:.0f} s" for at_s, split in auto.result().splits)
    print(f"Its splits: {', '.join(taken)}")
    print(f"Automatic roles reach {ratio:.2f} times the goodput of the best fixed split")


def sweep(load_at: Callable[[float], Load], splits: Sequence[Split], pool: Executor) -> None:
    """Lowers the rate until enough replies are in time, for automatic roles and for any split."""

    def highest(fleets: Callable[[Load], dict[str, list[Roles]]], *, switching: bool) -> float:
        for step in range(_SWEEP_STEPS, 0, -1):
            layouts = fleets(load := load_at(step / _SWEEP_STEPS))
            outcomes = pool.map(partial(measure, load, switching=switching), layouts.values())
            passed = [0.0]
            for name, outcome in zip(layouts, outcomes, strict=True):
                goodput = outcome.good / load.duration_s
                row = f"{name:<12}{step / _SWEEP_STEPS:12.3f}{goodput:9.1f}{outcome.share:9.1%}"
                print(row, flush=True)
                passed += [goodput] * (outcome.share >= SWEEP_SHARE)
            if max(passed):
                return max(passed)
        raise SystemExit("no rate passes")

    def hopeful(load: Load) -> dict[str, list[Roles]]:
        """Queues carry a little over between phases, so a split may pass its ceiling by as much."""
        least = (SWEEP_SHARE - 0.03) * statistics.mean(load.rates)
        return {name_of(s): layout_of(s) for s in splits if load.ceiling(s) >= least}

    print(f"{'e/p/d':<12}{'utilization':>12}{'goodput':>9}{'in time':>9}")
    auto = highest(lambda load: {"automatic": [Roles.ALL] * sum(splits[0])}, switching=True)
    ratio = auto / highest(hopeful, switching=False)
    print(
        f"With {SWEEP_SHARE:.0%} of the replies in time, automatic roles reach {ratio:.2f} times "
        "the goodput of the best fixed split"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", choices=LOADS, default="turning")
    parser.add_argument("--utilization", type=float, help="one rate, in place of the sweep")
    parser.add_argument("--splits", type=int, help="then only this many, by their ceilings")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--phase-s", type=float, default=120.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, help="processes; one for each core by default")
    parser.add_argument("--tiny", action="store_true", help="four workers, and short phases")
    flags = parser.parse_args()
    workers, phase_s = (4, 5.0) if flags.tiny else (flags.workers, flags.phase_s)
    cuts = itertools.combinations(range(1, workers), 2)
    splits = [(first, second - first, workers - second) for first, second in cuts]
    phases = LOADS[flags.load]

    def load_at(utilization: float) -> Load:
        rates = [utilization * max(capacity(s, phase) for s in splits) for phase in phases]
        return Load(phases, rates, phase_s, flags.seed)

    with ProcessPoolExecutor(flags.jobs) as pool:
        if flags.utilization is None:
            sweep(load_at, splits, pool)
        else:
            load = load_at(flags.utilization)
            splits.sort(key=lambda s: (-load.ceiling(s), -min(capacity(s, p) for p in phases)))
            compare(load, splits[: flags.splits], pool)


if __name__ == "__main__":
    main()
