"""Open loops: each request is sent on time, however slow the earlier ones are."""

import asyncio
import itertools
import random
import statistics
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from epd.tasks import task_group
from epd_cli.bench.client import Failure, Message, Part, Reply, Unsupported
from epd_cli.bench.recorded import Recorded
from epd_cli.bench.results import Figure, figure
from epd_cli.bench.round import Round
from epd_cli.bench.settings import LoadSettings
from epd_cli.bench.timings import gap_figures, p99, span_s
from epd_cli.console import say

_MIX = ("text",) * 5 + ("seen photo",) * 2 + ("new photo",)

Arrival = tuple[float, Callable[[], Awaitable[Reply]]]
"""Seconds from the start, and what sends the request."""


@dataclass(frozen=True)
class Outcome:
    replies: Sequence[Reply]
    failures: Sequence[Failure] = ()

    def good(self, load: LoadSettings) -> int:
        """How many replies met both limits."""
        return sum(
            reply.first_token_s <= load.first_token_limit_s
            and reply.token_s * 1e3 <= load.token_limit_ms
            for reply in self.replies
        )

    def good_share(self, load: LoadSettings) -> float:
        return self.good(load) / (len(self.replies) + len(self.failures))


async def mix(round: Round) -> list[Figure]:
    load = round.load
    outcome = await send(mixed(round, load.mix_requests, load.mix_rate))
    if outcome.failures:
        raise outcome.failures[0]
    return figures("Mix", outcome, load)


async def replay(round: Round) -> list[Figure]:
    outcome = await send(recorded(round, len(round.recorded), round.load.mix_rate))
    if not outcome.replies:
        raise outcome.failures[0]
    if outcome.failures:
        say(f"{len(outcome.failures)} failed, and the first was {outcome.failures[0]}")
    failed = figure("Replay: failed", len(outcome.failures), "requests")
    return [*figures("Replay", outcome, round.load), failed]


def mix_arrivals(round: Round, count: int, rate: float) -> list[tuple[float, list[Message]]]:
    """Seconds from the start, and requests. Of eight, one brings a photo and two ask about one."""
    chance = random.Random(round.load.seed)
    kinds = itertools.chain.from_iterable(chance.sample(_MIX, len(_MIX)) for _ in itertools.count())
    photos: list[Part] = []
    arrivals, at_s = [], 0.0
    for kind in itertools.islice(kinds, count):
        if kind == "new photo":
            photos.append(round.content.photo())
            arrivals.append((at_s, round.question(photos[-1])))
        elif kind == "seen photo" and photos:
            arrivals.append((at_s, round.question(chance.choice(photos))))
        else:
            arrivals.append((at_s, round.story(chance.randint(8, 128))))
        at_s += chance.expovariate(rate)
    return arrivals


def mixed(round: Round, count: int, rate: float) -> list[Arrival]:
    return [(at_s, partial(round.timed, chat)) for at_s, chat in mix_arrivals(round, count, rate)]


def recorded(round: Round, count: int, rate: float) -> list[Arrival]:
    """The file's requests in order, from its start again if `count` needs more."""

    async def ask(request: Recorded, salt: str) -> Reply:
        try:
            return await round.client.stream(request.route, request.salted(salt))
        except Failure as failure:  # a refusal too, since it is of this one request
            raise Failure(f"{request.name!r}: {failure}") from None

    salts = (round.content.salt() for _ in itertools.count())
    asks = (partial(ask, request, salt) for salt in salts for request in round.recorded)
    chance = random.Random(round.load.seed)
    waits_s = (chance.expovariate(rate) for _ in range(count - 1))
    return list(zip(itertools.accumulate(waits_s, initial=0.0), asks, strict=False))


async def send(arrivals: Sequence[Arrival]) -> Outcome:
    """A request that fails is counted, unless the server does not serve its kind at all."""
    replies: list[Reply] = []
    failures: list[Failure] = []

    async def arrive(at_s: float, ask: Callable[[], Awaitable[Reply]]) -> None:
        await asyncio.sleep(at_s)
        try:
            replies.append(await ask())
        except Unsupported:
            raise
        except Failure as failure:
            failures.append(failure)

    async with task_group() as group:
        for arrival in arrivals:
            group.create_task(arrive(*arrival))
    return Outcome(replies, failures)


def limits(load: LoadSettings) -> str:
    return f"{load.first_token_limit_s:g} s, {load.token_limit_ms:g} ms a token"


def figures(name: str, outcome: Outcome, load: LoadSettings) -> list[Figure]:
    replies = outcome.replies
    took_s, firsts_s = span_s(replies), [reply.first_token_s for reply in replies]
    goodput, percent = outcome.good(load) / took_s, 100 * outcome.good_share(load)
    tokens = sum(reply.output_tokens for reply in replies)
    # Replies of one token each, as a classifier's are, have no gap.
    gaps_s = [gap for reply in replies for gap in reply.gaps_s]
    has_gaps = any(reply.output_tokens > 1 for reply in replies)
    return [
        figure(f"{name}: goodput ({limits(load)})", goodput, "requests/s", "higher", headline=True),
        figure(f"{name}: requests within those limits", percent, "%", "higher"),
        figure(f"{name}: throughput", tokens / took_s, "tokens/s", "higher"),
        figure(f"{name}: median first token", statistics.median(firsts_s), "s"),
        figure(f"{name}: p99 first token", p99(firsts_s), "s"),
        *(gap_figures(name, gaps_s) if has_gaps else ()),
    ]
