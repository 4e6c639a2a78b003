"""Finds the highest arrival rate at which enough replies meet the latency limits."""

import math
from collections.abc import Awaitable, Callable

from epd_cli.bench import traffic
from epd_cli.bench.client import Failure
from epd_cli.bench.results import Figure, figure
from epd_cli.bench.round import Round
from epd_cli.console import say

_HALVINGS = 3
"""Each makes a step last twice as long, and a server that is still late is late when idle."""
_PRECISION = 1.1
"""The search ends when a rate that failed is within this factor of one that passed."""


async def sweep(round: Round) -> list[Figure]:
    load = round.load
    arrivals = traffic.recorded if round.recorded else traffic.mixed

    async def passes(rate: float) -> bool:
        # A short burst would pass at any rate, since its queue has no time to grow.
        count = max(math.ceil(rate * load.sweep_step_s), load.mix_requests)
        outcome = await traffic.send(arrivals(round, count, rate))
        if not outcome.replies:
            raise outcome.failures[0]
        failed = outcome.failures and f", {len(outcome.failures)} failed ({outcome.failures[0]})"
        say(f"  {rate:.3g} requests/s: {outcome.good(load)} of {count} in time{failed or ''}")
        return outcome.good_share(load) >= load.sweep_share

    rate = await highest_passing(passes, load.mix_rate, load.sweep_max_rate)
    if rate == load.sweep_max_rate:
        say("  That is --sweep-max-rate, so the server may take more.")
    name = f"Sweep: highest rate with {100 * load.sweep_share:g}% in time ({traffic.limits(load)})"
    return [figure(name, rate, "requests/s", "higher", headline=True)]


async def highest_passing(
    passes: Callable[[float], Awaitable[bool]], first: float, most: float
) -> float:
    """Doubles or halves `first` until the outcome changes, and then bisects."""
    passed, failed, rate = 0.0, math.inf, min(first, most)
    least = rate / 2**_HALVINGS
    while passed < most and failed > passed * _PRECISION:
        if await passes(rate):
            passed = rate
        elif rate <= least:
            raise Failure(
                f"too few replies were in time even at {rate:.3g} requests a second: lower "
                "--mix-rate, or raise --first-token-limit-s or --token-limit-ms"
            )
        else:
            failed = rate
        if failed == math.inf:
            rate = min(2 * passed, most)
        else:
            rate = math.sqrt(passed * failed) if passed else failed / 2
    return passed
