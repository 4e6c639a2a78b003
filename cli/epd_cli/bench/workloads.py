"""The workloads. Each sends one round of requests, and returns its figures."""

import asyncio
import bisect
import itertools
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from epd.tasks import race, task_group
from epd_cli.bench.client import Client, Failure, Message, Part, Reply, user
from epd_cli.bench.content import ROUND_WORDS, Content
from epd_cli.bench.results import Figure, figure
from epd_cli.bench.settings import LoadSettings

_MIX = ("text",) * 5 + ("seen photo",) * 2 + ("new photo",)


@dataclass(frozen=True)
class Round:
    client: Client
    content: Content
    load: LoadSettings

    def story(self, words: int = 16) -> list[Message]:
        """The new words come first, so that no cached prefix helps."""
        return [user(f"{self.content.words(words)}. Tell a long story with these words.")]

    def question(self, media: Part) -> list[Message]:
        return [user(media, f"{self.content.words(6)}: which of these do you see?")]

    async def timed(self, messages: list[Message]) -> Reply:
        reply = await self.client.chat(messages, self.load.output_tokens)
        if reply.output_tokens != self.load.output_tokens:
            raise Failure(
                f"a reply had {reply.output_tokens} tokens of {self.load.output_tokens}: "
                "the server must honour ignore_eos"
            )
        return reply

    async def first_token_s(self, messages: list[Message]) -> float:
        return (await self.client.chat(messages, 1)).first_token_s


async def text(round: Round) -> list[Figure]:
    reply = await round.timed(round.story())
    return [
        figure("One stream: time per token", reply.token_s * 1e3, "ms", headline=True),
        figure("One stream: first token", reply.first_token_s * 1e3, "ms"),
        *_gaps("One stream", reply.gaps_s),
    ]


async def streams(round: Round) -> list[Figure]:
    name, prompts = (
        f"{round.load.streams} streams",
        [round.story() for _ in range(round.load.streams)],
    )
    async with task_group() as group:
        tasks = [group.create_task(round.timed(prompt)) for prompt in prompts]
    replies = [task.result() for task in tasks]
    rate = sum(reply.output_tokens for reply in replies) / _span_s(replies)
    first_s = statistics.median(reply.first_token_s for reply in replies)
    return [
        figure(f"{name}: throughput", rate, "tokens/s", "higher", headline=True),
        figure(f"{name}: median first token", first_s * 1e3, "ms"),
        *_gaps(name, [gap for reply in replies for gap in reply.gaps_s]),
    ]


async def context(round: Round) -> list[Figure]:
    """Only the server knows its tokenizer, so two short prompts measure it."""
    one, three = [await round.client.chat(round.story(n * ROUND_WORDS), 1) for n in (1, 3)]
    if three.prompt_tokens <= one.prompt_tokens:
        raise Failure("usage.prompt_tokens does not grow with the prompt")
    words_per_token = 2 * ROUND_WORDS / (three.prompt_tokens - one.prompt_tokens)
    wanted = round.load.context_tokens - round.load.output_tokens // 2
    words = ROUND_WORDS + int((wanted - one.prompt_tokens) * words_per_token)
    reply = await round.timed(round.story(max(words, 1)))
    name = f"Context of {round.load.context_tokens:,}"
    return [
        figure(f"{name}: time per token", reply.token_s * 1e3, "ms", headline=True),
        figure(f"{name}: first token", reply.first_token_s, "s"),
        figure(f"{name}: prompt", reply.prompt_tokens, "tokens", None),
    ]


async def photo(round: Round) -> list[Figure]:
    picture = round.content.photo()
    opening = round.question(picture)
    cold = await round.client.chat(opening, 16)
    seen_s = statistics.median(
        [await round.first_token_s(round.question(picture)) for _ in range(3)]
    )
    answer = {"role": "assistant", "content": [{"type": "text", "text": cold.text}]}
    turn_s = await round.first_token_s([*opening, answer, user("Why do you say so?")])
    return [
        figure("Unseen photo: first token", cold.first_token_s, "s", headline=True),
        figure("Unseen photo: prompt", cold.prompt_tokens, "tokens", None),
        figure("Seen photo, new question: first token", seen_s * 1e3, "ms", headline=True),
        figure("Seen photo, new question: against cold", cold.first_token_s / seen_s, "x", None),
        figure("Seen photo, next turn: first token", turn_s * 1e3, "ms"),
    ]


async def screenshot(round: Round) -> list[Figure]:
    cold_s, changed_s = [
        await round.first_token_s([user(screen, "What should I click next?")])
        for screen in round.content.screenshots()
    ]
    return [
        figure("Unseen screenshot: first token", cold_s, "s"),
        figure("Changed screenshot: first token", changed_s, "s", headline=True),
        figure("Changed screenshot: against cold", cold_s / changed_s, "x", None),
    ]


async def pause(round: Round) -> list[Figure]:
    """Two streams run from before an unseen photo is sent until after its first token."""
    question = round.question(round.content.photo())
    lanes: list[list[float]] = [[], []]
    replies: list[Reply] = []

    async def keep_streaming(lane: list[float]) -> None:
        while True:
            await round.client.chat(round.story(), round.load.context_tokens // 2, lane.append)

    async def until_all_stream(tokens: int) -> None:
        now = time.perf_counter()
        while any(len(lane) - bisect.bisect(lane, now) < tokens for lane in lanes):
            await asyncio.sleep(0.01)

    async def interrupt() -> None:
        await until_all_stream(8)
        replies.append(await round.client.chat(question, 1))
        await until_all_stream(1)

    await race(interrupt(), *map(keep_streaming, lanes))
    (reply,) = replies
    gaps_s = [
        after - before
        for lane in lanes
        for before, after in itertools.pairwise(lane)
        if after > reply.sent and before < reply.arrivals[0]
    ]
    name = "Streams beside a photo"
    return [
        *_gaps(name, gaps_s, headline=True),
        figure("Photo beside streams: first token", reply.first_token_s, "s"),
    ]


async def video(round: Round) -> list[Figure]:
    clip = round.content.video()
    cold_s, seen_s = [await round.first_token_s(round.question(clip)) for _ in range(2)]
    return [
        figure("Unseen video: first token", cold_s, "s"),
        figure("Seen video, new question: first token", seen_s * 1e3, "ms"),
    ]


def mix_arrivals(round: Round) -> list[tuple[float, list[Message]]]:
    """Seconds from the start, and requests. Of eight, one brings a photo and two ask about one."""
    chance = random.Random(round.load.seed)
    kinds = itertools.chain.from_iterable(chance.sample(_MIX, len(_MIX)) for _ in itertools.count())
    photos: list[Part] = []
    arrivals, at_s = [], 0.0
    for kind in itertools.islice(kinds, round.load.mix_requests):
        if kind == "new photo":
            photos.append(round.content.photo())
            arrivals.append((at_s, round.question(photos[-1])))
        elif kind == "seen photo" and photos:
            arrivals.append((at_s, round.question(chance.choice(photos))))
        else:
            arrivals.append((at_s, round.story(chance.randint(8, 128))))
        at_s += chance.expovariate(round.load.mix_rate)
    return arrivals


async def mix(round: Round) -> list[Figure]:
    """An open loop: a request is sent on time however slow the earlier ones are."""

    async def send(at_s: float, messages: list[Message]) -> Reply:
        await asyncio.sleep(at_s)
        return await round.timed(messages)

    async with task_group() as group:
        tasks = [group.create_task(send(*arrival)) for arrival in mix_arrivals(round)]
    return mix_figures([task.result() for task in tasks], round.load)


def mix_figures(replies: Sequence[Reply], load: LoadSettings) -> list[Figure]:
    good = sum(
        reply.first_token_s <= load.first_token_limit_s
        and reply.token_s * 1e3 <= load.token_limit_ms
        for reply in replies
    )
    limits = f"{load.first_token_limit_s:g} s, {load.token_limit_ms:g} ms a token"
    span_s, firsts_s = _span_s(replies), [reply.first_token_s for reply in replies]
    tokens = sum(reply.output_tokens for reply in replies)
    return [
        figure(f"Mix: goodput ({limits})", good / span_s, "requests/s", "higher", headline=True),
        figure("Mix: requests within those limits", 100 * good / len(replies), "%", "higher"),
        figure("Mix: throughput", tokens / span_s, "tokens/s", "higher"),
        figure("Mix: median first token", statistics.median(firsts_s), "s"),
        figure("Mix: p99 first token", _p99(firsts_s), "s"),
        *_gaps("Mix", [gap for reply in replies for gap in reply.gaps_s]),
    ]


def _span_s(replies: Sequence[Reply]) -> float:
    return max(reply.arrivals[-1] for reply in replies) - min(reply.sent for reply in replies)


def _p99(values: Sequence[float]) -> float:
    return float(np.percentile(values, 99, method="inverted_cdf"))


def _gaps(name: str, gaps_s: Sequence[float], *, headline: bool = False) -> list[Figure]:
    if not gaps_s:
        raise Failure("the server sent its tokens in one chunk")
    return [
        figure(f"{name}: median gap", statistics.median(gaps_s) * 1e3, "ms"),
        figure(f"{name}: p99 gap", _p99(gaps_s) * 1e3, "ms"),
        figure(f"{name}: longest gap", max(gaps_s) * 1e3, "ms", headline=headline),
    ]


WORKLOADS: dict[str, Callable[[Round], Awaitable[list[Figure]]]] = {
    workload.__name__: workload
    for workload in (text, streams, context, photo, screenshot, pause, video, mix)
}
